"""The Trainable that Tune runs, and that `--local` drives in-process. It writes no file."""

import dataclasses
import functools
import logging
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any, cast

from ray import tune
from ray.experimental import internal_kv

from envs.errors import describe_exception
from harness.data.job import Job, LearnerLostError, Update
from harness.data.trial_result import ResultPayload, RunOutcome, TrialResult
from harness.errors import HarnessError, StopRequestedError
from harness.metrics.records import MetricsLine, RecentStatistics, RunStatistics
from harness.training.stall import StallDetector


class Trial(tune.Trainable):
    """Its first step builds the algorithm. Each later one is an update, but for the second in a
    Unity run, which waits for the game once the user has been told that it may connect.

    A failure is a result like any other, so that its cause reaches the user in plain words.
    """

    def setup(self, config: dict[str, Any]) -> None:
        if "job_key" in config:
            job = pickle.loads(internal_kv._internal_kv_get(config["job_key"]))
            internal_kv._internal_kv_del(config["job_key"])
            polled = functools.partial(internal_kv._internal_kv_exists, config["stop_key"])
            config = {"job": job, "stop_requested": polled}
        self._job: Job = config["job"]
        self._stop_requested: Callable[[], bool] = config["stop_requested"]
        self._evaluation: Any = None
        self._evaluated: Any = None
        self._algorithm: Any = None
        self._must_connect = self._job.plan.has_late_spaces
        self._stall_detector = StallDetector(self._job.plan)

    def step(self) -> dict[str, Any]:
        outcome = None
        try:
            if self._algorithm is None:
                self._build()
            elif self._must_connect:
                self._must_connect = False
                self._algorithm.connect()
            else:
                self._algorithm.train()
            outcome = self._judge()
            self._evaluate(is_last=outcome is not None)
        except StopRequestedError:
            print("Asked to stop.", file=sys.stderr)
            outcome = outcome or RunOutcome("interrupted", "interrupted")
        except HarnessError as error:
            traceback.print_exc()
            if isinstance(error, LearnerLostError) and self._job.plan.on_cluster:
                raise  # A trial that dies is started again.
            outcome = RunOutcome("failed", str(error))
        except Exception as error:
            traceback.print_exc()
            outcome = RunOutcome("failed", f"Training raised {describe_exception(error)}.")
        sys.stderr.flush()
        report = self._report(outcome)
        numeric = {k: v for k, v in (report.statistics or {}).items() if isinstance(v, int | float)}
        return {**numeric, "done": outcome is not None, "report": ResultPayload(report)}

    def cleanup(self) -> None:
        algorithm, self._algorithm = self._algorithm, None
        if self._evaluation is not None:
            self._evaluation.close()
        if algorithm is not None:
            algorithm.stop()

    def _setup_logdir(self) -> None:
        """Outside Tune, the base class would make a folder in `~/ray_results`."""

    def _build(self) -> None:
        # Imported here, as the process that only starts Tune needs neither torch nor RLlib.
        from harness.training.rllib.algorithm import ArrayAlgorithm

        logging.getLogger("ray.rllib").setLevel(self._job.log_level)
        self._algorithm = ArrayAlgorithm(self._job, self._stop_requested)
        if self._job.plan.spec.evaluation:
            from harness.evaluation.periodic import PeriodicEvaluation

            self._evaluation = PeriodicEvaluation(self._job, self._stop_requested)

    def _evaluate(self, is_last: bool) -> None:
        algorithm, update = self._algorithm, self._algorithm.update
        if not (self._evaluation and update and update.env_steps and algorithm.snapshot):
            return
        if self._evaluation.is_due(algorithm.snapshot.env_steps, is_last):
            parameters = update.env_settings.parameters
            self._evaluated = self._evaluation.evaluate(algorithm.snapshot, parameters)
            algorithm.start_clock()

    def _judge(self) -> RunOutcome | None:
        update: Update | None = self._algorithm.update
        stop = self._algorithm.progress.stop()
        if update is not None and update.env_steps:
            self._stall_detector.check(update, self._algorithm.progress, is_last=stop is not None)
        if stop is not None:
            return RunOutcome("finished", stop.reason, stop.criterion)
        if self._stop_requested():
            raise StopRequestedError
        return None

    def _report(self, outcome: RunOutcome | None) -> TrialResult:
        algorithm = self._algorithm
        if algorithm is None:
            return TrialResult(outcome=outcome)
        update, algorithm.update = algorithm.update, None
        notes = algorithm.sampler.take_notes()
        statistics = algorithm.progress.statistics()
        if update is None or not update.env_steps:
            return TrialResult(algorithm.snapshot, statistics, notes=notes, outcome=outcome)
        metrics = _metrics_line(statistics, update)
        if algorithm.custom_metrics:
            metrics["custom"] = algorithm.custom_metrics
        report = TrialResult(
            algorithm.snapshot, statistics, metrics, update.episodes, notes, outcome
        )
        evaluated, self._evaluated = self._evaluated, None
        if evaluated is None:
            return report
        metrics |= {"evaluation": evaluated.entries, "evaluation_seconds": evaluated.seconds}
        return dataclasses.replace(report, notes=notes + evaluated.notes, videos=evaluated.videos)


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
