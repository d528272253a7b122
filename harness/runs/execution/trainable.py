"""The `tune.Trainable` that Tune runs in the trial's process, and `--local` in the driver's."""

import contextlib
import dataclasses
import logging
import pickle
import sys
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from ray import tune

from harness.cluster import ray_private
from harness.data.job import DriverLink, Job, LearnerLostError, Update
from harness.data.trial_result import ResultPayload, TrialResult, outcome_of

if TYPE_CHECKING:  # The driver, which only starts Tune, is spared the import of torch and RLlib.
    from harness.evaluation.periodic import PeriodicEvaluation
    from harness.training.rllib.algorithm import ArrayAlgorithm
    from harness.training.rllib.stock.trainer import StockTraining


class Trial(ray_private.WithoutLogFolder, tune.Trainable):
    """Trains one job, and returns a `TrialResult` from each step. It writes no file.

    The first step starts the workers. In a Unity run the second waits for the game, once the user
    has been told that it may connect. Each later step has the updates of a second or two, except
    that the notice of a long evaluation takes one of its own. A failure is a result like any other,
    so that its cause reaches the user in plain words.
    """

    def setup(self, config: dict[str, Any]) -> None:
        """Take `job` and `link` from `config`, or from under its `key` in Ray's store."""
        if "key" in config:
            config = pickle.loads(ray_private.pop_value(config["key"]))
        self._job: Job = config["job"]
        self._link: DriverLink = config["link"]
        self._algorithm: ArrayAlgorithm | StockTraining | None = None
        self._evaluation: PeriodicEvaluation | None = None
        self._must_connect = self._job.plan.has_late_spaces
        # A result that waits for an evaluation that has been announced.
        self._held: TrialResult | None = None
        # Between its steps it waits for the driver, which may be busy with other trials.
        self._idling = contextlib.ExitStack()

    def step(self) -> dict[str, Any]:
        """Return the run's numeric statistics for Tune, and the `TrialResult` as `report`."""
        self._idling.close()
        result, self._held = self._held, None
        try:
            if result is None:
                result = self._advance()
                if result.evaluation and self._evaluation and (notice := self._evaluation.notice()):
                    self._held, result = result, TrialResult(notes=[notice])
            result = self._evaluated(result)
        except LearnerLostError:
            raise  # A trial that dies is started again.
        except Exception as error:
            result = dataclasses.replace(result or TrialResult(), outcome=outcome_of(error))
        sys.stderr.flush()
        if result.outcome is None:
            self._idling.enter_context(self._link.excused())
        numeric = {k: v for k, v in (result.statistics or {}).items() if isinstance(v, int | float)}
        return {**numeric, "done": result.outcome is not None, "report": ResultPayload(result)}

    def cleanup(self) -> None:
        """Stop the evaluation's processes and the workers."""
        algorithm, self._algorithm = self._algorithm, None
        if self._evaluation is not None:
            self._evaluation.close()
        if algorithm is not None:
            algorithm.stop()

    def _advance(self) -> TrialResult:
        """Start the workers, connect to the game or train, whichever is next."""
        if self._algorithm is None:
            return self._start()
        if self._must_connect:
            self._must_connect = False
            return self._algorithm.connect()
        return self._algorithm.train_to_report(self._link.judged_at())

    def _start(self) -> TrialResult:
        from harness.training.rllib.algorithm import ArrayAlgorithm

        logging.getLogger("ray.rllib").setLevel(self._job.log_level)
        if self._job.plan.spec.algorithm.is_stock:
            from harness.training.rllib.stock.trainer import StockTraining

            self._algorithm = StockTraining(self._job, self._link)
        else:
            self._algorithm = ArrayAlgorithm(self._job, self._link)
        if self._job.plan.spec.evaluation:
            from harness.evaluation.periodic import PeriodicEvaluation

            self._evaluation = PeriodicEvaluation(self._job, self._link.stop_requested)
        return self._algorithm.start()

    def _evaluated(self, result: TrialResult) -> TrialResult:
        """Return the result with the evaluation that is due, if any, in its last line."""
        if not (result.evaluation and result.snapshot and self._evaluation and self._algorithm):
            return result
        with self._link.excused():  # It watches its own processes.
            self._algorithm.fire("on_evaluate_start")
            played = self._evaluation.evaluate(result.snapshot, result.evaluation)
            self._algorithm.fire("on_evaluate_end", evaluation_metrics=deepcopy(played.entries))
        updates = result.updates or [Update(True, True, metrics=self._job.unevaluated)]
        assert updates[-1].metrics is not None
        updates[-1].metrics |= {"evaluation": played.entries, "evaluation_seconds": played.seconds}
        self._algorithm.add_logged(updates[-1].metrics, result.snapshot)
        notes = [*result.notes, *played.notes]
        return dataclasses.replace(result, updates=updates, notes=notes, videos=played.videos)
