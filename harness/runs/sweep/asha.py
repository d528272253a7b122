"""Stops the trials that lag, by Tune's ASHA scheduler (Li et al., 2020)."""

import types
from collections.abc import Iterable, Mapping
from typing import Any

from harness.data.trial_result import SCHEDULER, RunOutcome
from harness.metrics.episodes import value_of
from harness.spec.model import Spec
from harness.spec.quantities import LARGEST_COUNT
from harness.store.run_folder import METRICS, RunFolder


class Asha:
    """Tune's scheduler, which knows a trial by its folder's name, also after resuming."""

    def __init__(self, spec: Spec) -> None:
        from ray.tune.schedulers import ASHAScheduler

        assert spec.sweep and spec.sweep.scheduler
        self._sweep = spec.sweep
        rule = spec.sweep.scheduler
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

    def replay(self, runs: Iterable[RunFolder]) -> None:
        """Show the scheduler the lines of metrics that earlier attempts logged."""
        for run in runs:
            earlier = 0
            for phase in run.phases() or [run]:
                for metrics in phase.records(METRICS):
                    self.early_stop(run.path.name, metrics, earlier)
                earlier += phase.summary().get("env_steps", 0)

    def early_stop(
        self, name: str, metrics: Mapping[str, Any], earlier: int = 0
    ) -> RunOutcome | None:
        """Rank a trial by a line of metrics, and return its outcome if it is to stop.

        `earlier` are the env steps of its earlier phases. A trial without a score is neither
        ranked nor stopped.
        """
        sweep = self._sweep
        trial = types.SimpleNamespace(trial_id=name)
        if (score := value_of(metrics, sweep.metric, sweep.policy)) is None:
            return None
        if name not in self._known:
            self._known.add(name)
            self._scheduler.on_trial_add(None, trial)
        env_steps = earlier + metrics["env_steps"]
        result = {"env_steps": env_steps, "score": score}
        if self._scheduler.on_trial_result(None, trial, result) != self._scheduler.STOP:
            return None
        return RunOutcome(
            "finished",
            f"stopped by the scheduler: at {env_steps:,} env steps, its "
            f"{sweep.metric} of {score:.4g} was not among the best",
            SCHEDULER,
        )
