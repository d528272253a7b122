"""Cuts the trials that lag, by Tune's own ASHA (Li et al., 2020)."""

import types
from collections.abc import Iterable, Mapping
from typing import Any

from harness.data.trial_result import RunOutcome
from harness.metrics.episodes import value_of
from harness.spec.model import Spec
from harness.spec.quantities import LARGEST_COUNT
from harness.store.run_folder import METRICS, RunFolder

SCHEDULER = "scheduler"


class Asha:
    """It knows a trial by its folder's name, so that a resumed trial is the same one."""

    def __init__(self, spec: Spec) -> None:
        from ray.tune.schedulers import ASHAScheduler

        assert spec.sweep and spec.sweep.scheduler
        self._sweep, rule = spec.sweep, spec.sweep.scheduler
        self._known: set[str] = set()
        self._scheduler = ASHAScheduler(
            time_attr="env_steps",
            metric="score",
            mode=self._sweep.goal,
            max_t=LARGEST_COUNT,
            grace_period=rule.env_steps,
            reduction_factor=rule.reduction,
            # A trial that has passed a rung is not judged by the rungs below it.
            stop_last_trials=False,
        )

    def recall(self, runs: Iterable[RunFolder]) -> None:
        for run in runs:
            for metrics in run.records(METRICS):
                self.judge(run.path.name, metrics)

    def judge(self, name: str, metrics: Mapping[str, Any]) -> RunOutcome | None:
        """A trial without a score is neither ranked nor cut."""
        sweep, trial = self._sweep, types.SimpleNamespace(trial_id=name)
        if (score := value_of(metrics, sweep.metric, sweep.policy)) is None:
            return None
        if name not in self._known:
            self._known.add(name)
            self._scheduler.on_trial_add(None, trial)
        result = {"env_steps": metrics["env_steps"], "score": score}
        if self._scheduler.on_trial_result(None, trial, result) != self._scheduler.STOP:
            return None
        return RunOutcome(
            "finished",
            f"stopped by the scheduler: at {metrics['env_steps']:,} env steps, its "
            f"{sweep.metric} of {score:.4g} was not among the best",
            SCHEDULER,
        )
