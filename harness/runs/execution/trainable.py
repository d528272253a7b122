"""The `tune.Trainable` that Tune runs in the trainer's process, and `--local` in the driver's."""

import functools
import logging
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from ray import tune

from envs.errors import describe_exception
from harness.cluster import ray_private
from harness.data.job import Job, LearnerLostError, Update
from harness.data.trial_result import ResultPayload, RunOutcome, TrialResult
from harness.errors import HarnessError, StopRequestedError
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import MetricsLine, RecentStatistics, RunStatistics
from harness.training.stall import StallDetector

if TYPE_CHECKING:  # The driver, which only starts Tune, is spared the import of torch and RLlib.
    from harness.evaluation.periodic import PeriodicEvaluation, PeriodicResult
    from harness.training.rllib.algorithm import ArrayAlgorithm


class Trial(ray_private.WithoutLogFolder, tune.Trainable):
    """Trains one job, and returns a `TrialResult` from each step. It writes no file.

    The first step builds the algorithm. In a Unity run the second waits for the game, once the user
    has been told that it may connect. Each later step is an update, except that the notice of a
    long evaluation takes one of its own. A failure is a result like any other, so that its cause
    reaches the user in plain words.
    """

    def setup(self, config: dict[str, Any]) -> None:
        """Take `job` and `stop_requested` from `config`, or by their keys from Ray's store."""
        if "job_key" in config:
            config = {
                "job": pickle.loads(ray_private.pop_value(config["job_key"])),
                "stop_requested": functools.partial(ray_private.has_value, config["stop_key"]),
            }
        self._job: Job = config["job"]
        self._stop_requested: Callable[[], bool] = config["stop_requested"]
        self._algorithm: ArrayAlgorithm | None = None
        self._evaluation: PeriodicEvaluation | None = None
        self._must_connect = self._job.plan.has_late_spaces
        self._stall_detector = StallDetector(self._job.plan)
        # Of the last update, while its result waits for an evaluation that has been announced.
        self._outcome: RunOutcome | None = None
        self._due: EnvSettings | None = None

    def step(self) -> dict[str, Any]:
        """Return the run's numeric statistics for Tune, and the `TrialResult` as `report`."""
        evaluated = None
        try:
            if self._due is None:
                algorithm = self._advance()
                self._outcome = self._check_for_end(algorithm)
                self._due = self._evaluation_due(algorithm)
                if self._due and self._evaluation and (notice := self._evaluation.notice()):
                    return {"done": False, "report": ResultPayload(TrialResult(notes=[notice]))}
            evaluated = self._evaluate()
            outcome = self._outcome
        except StopRequestedError:
            print("Asked to stop.", file=sys.stderr)
            outcome = RunOutcome("interrupted", "interrupted")
        except HarnessError as error:
            traceback.print_exc()
            if isinstance(error, LearnerLostError):
                raise  # A trial that dies is started again.
            outcome = RunOutcome("failed", str(error))
        except Exception as error:
            traceback.print_exc()
            outcome = RunOutcome("failed", f"Training raised {describe_exception(error)}.")
        sys.stderr.flush()
        result = self._take_result(outcome, evaluated)
        numeric = {k: v for k, v in (result.statistics or {}).items() if isinstance(v, int | float)}
        return {**numeric, "done": outcome is not None, "report": ResultPayload(result)}

    def cleanup(self) -> None:
        """Stop the evaluation's workers, the runners and the learners."""
        algorithm, self._algorithm = self._algorithm, None
        if self._evaluation is not None:
            self._evaluation.close()
        if algorithm is not None:
            algorithm.stop()

    def _advance(self) -> "ArrayAlgorithm":
        """Build the algorithm, connect to the game or run an update, whichever is next."""
        if self._algorithm is None:
            return self._build()
        if self._must_connect:
            self._must_connect = False
            self._algorithm.trainer.connect()
        else:
            self._algorithm.train()
        return self._algorithm

    def _build(self) -> "ArrayAlgorithm":
        from harness.training.rllib.algorithm import ArrayAlgorithm

        logging.getLogger("ray.rllib").setLevel(self._job.log_level)
        self._algorithm = ArrayAlgorithm(self._job, self._stop_requested)
        if self._job.plan.spec.evaluation:
            from harness.evaluation.periodic import PeriodicEvaluation

            self._evaluation = PeriodicEvaluation(self._job, self._stop_requested)
        return self._algorithm

    def _check_for_end(self, algorithm: "ArrayAlgorithm") -> RunOutcome | None:
        """Return the outcome if a stop criterion is met. Raise if the run stalls or must stop."""
        run_state = algorithm.trainer.run_state
        stop = run_state.stop()
        if algorithm.update is not None and algorithm.update.env_steps:
            self._stall_detector.check(algorithm.update, run_state, is_last=stop is not None)
        if stop is not None:
            return RunOutcome("finished", stop.reason, stop.criterion)
        if self._stop_requested():
            raise StopRequestedError
        return None

    def _evaluation_due(self, algorithm: "ArrayAlgorithm") -> EnvSettings | None:
        """Return the settings to evaluate with, if an evaluation is due."""
        update = algorithm.update
        state = algorithm.trainer.saved_state
        if not (self._evaluation and state):
            return None
        if self._job.unevaluated:
            return algorithm.trainer.env_settings()
        if not (update and update.env_steps):
            return None
        is_due = self._evaluation.is_due(state.env_steps, is_last=self._outcome is not None)
        return update.env_settings if is_due else None

    def _evaluate(self) -> "PeriodicResult | None":
        """Play the evaluation that is due, if any. Its time does not count as training."""
        settings, self._due = self._due, None
        if not (settings and self._evaluation and self._algorithm):
            return None
        trainer = self._algorithm.trainer
        assert trainer.saved_state is not None
        evaluated = self._evaluation.evaluate(trainer.saved_state, settings)
        trainer.start_clock()
        return evaluated

    def _take_result(
        self, outcome: RunOutcome | None, evaluated: "PeriodicResult | None"
    ) -> TrialResult:
        """Return all that has happened since the last result."""
        algorithm = self._algorithm
        if algorithm is None:
            return TrialResult(outcome=outcome)
        update, algorithm.update = algorithm.update, None
        state = algorithm.trainer.saved_state
        notes = algorithm.trainer.take_notes()
        statistics = algorithm.trainer.run_state.statistics()
        episodes, experience = [], None
        if self._job.unevaluated and evaluated:
            metrics = self._job.unevaluated
        elif update is None or not update.env_steps:
            return TrialResult(state, statistics, notes=notes, outcome=outcome)
        else:
            metrics = _metrics_line(statistics, update)
            episodes, experience = update.episodes, update.experience
        if algorithm.custom_metrics:
            metrics["custom"] = algorithm.custom_metrics
        videos = {}
        if evaluated is not None:
            metrics |= {"evaluation": evaluated.entries, "evaluation_seconds": evaluated.seconds}
            notes += evaluated.notes
            videos = evaluated.videos
        return TrialResult(state, statistics, metrics, episodes, notes, outcome, videos, experience)


def _metrics_line(statistics: RunStatistics, update: Update) -> MetricsLine:
    """Return the line of metrics.jsonl for an update. `statistics` are the run's after it."""
    policies = {
        name: cast(RecentStatistics, {**recent, **update.learning.get(name, {})})
        for name, recent in statistics["policies"].items()
    }
    line: MetricsLine = {
        **statistics,
        "policies": policies,
        "env_steps_per_second": update.env_steps / update.seconds,
        "agent_steps_per_second": update.agent_steps / update.seconds,
        "update_seconds": {"total": update.seconds, **update.times},
        "shaping": update.env_settings.shaping.weights(),
    }
    if update.pipeline:
        line["pipeline"] = update.pipeline
    if update.game:
        line["game"] = update.game
    return line
