"""Stops the trials that lag, by Tune's ASHA scheduler (Li et al., 2020)."""

import contextlib
import types
from collections.abc import Iterable, Mapping
from typing import Any

from harness.data.trial_result import SCHEDULER, RunOutcome
from harness.errors import HarnessError
from harness.metrics.episodes import value_of
from harness.runs.sweep.state import SweepRun, SweepState, present_phase, stage_of
from harness.spec.quantities import LARGEST_COUNT
from harness.store.run_folder import METRICS


class Asha:
    """Judges a trial once at each rung, against those that were in the same phase and lesson.

    Tune's scheduler knows a trial by its folder's name, also after resuming.
    """

    def __init__(self, state: SweepState) -> None:
        sweep = state.spec.sweep
        assert sweep and sweep.scheduler and sweep.scheduler.reduction
        self._state = state
        self._sweep = sweep
        self._first_rung = sweep.scheduler.env_steps
        self._reduction = sweep.scheduler.reduction
        self._rungs_passed: dict[str, int] = {}
        # By stage: Tune's scheduler, and the trials that it knows.
        self._schedulers: dict[str, tuple[Any, set[str]]] = {}

    def replay(self, runs: Iterable[SweepRun]) -> None:
        """Show the scheduler the rungs that the runs passed in earlier attempts."""
        for run in runs:
            folder = self._state.folder(run)
            scores = self._state.rung_scores.get(run.name, {})
            earlier = 0
            phases = folder.phases()
            for number, phase in enumerate(phases or [folder], start=bool(phases)):
                for line in phase.records(METRICS):
                    if self._is_at_rung(run, env_steps := earlier + line["env_steps"]):
                        score = scores.get(str(env_steps), self._score(line))
                        self._stops(run, stage_of(number, line), env_steps, score)
                earlier += phase.summary().get("env_steps", 0)

    def early_stop(
        self, run: SweepRun, line: Mapping[str, Any], final: Mapping[str, Any]
    ) -> RunOutcome | None:
        """Rank a trial after the update of this line, and return its outcome if it is to stop.

        `final` has the means over its final window. A trial without a score is neither ranked
        nor stopped.
        """
        folder = self._state.folder(run)
        env_steps = present_phase(folder)[1] + line["env_steps"]
        if not self._is_at_rung(run, env_steps):
            return None
        score = self._score({**line, **final})
        # The log has only the curves' means, so `replay` needs a record of any other score.
        if score != self._score(line):
            self._state.rung_scores.setdefault(run.name, {})[str(env_steps)] = score
            with contextlib.suppress(HarnessError):  # A full disk is left for the run to report.
                self._state.save()
        if not self._stops(run, stage_of(len(folder.phases()), line), env_steps, score):
            return None
        return RunOutcome(
            "finished",
            f"stopped by the scheduler: at {env_steps:,} env steps, its "
            f"{self._sweep.metric} of {score:.4g} was not among the best",
            SCHEDULER,
        )

    def next_rung(self, run: SweepRun) -> float:
        """Return the env steps of the first rung at which a run has not been judged."""
        return float(self._first_rung * self._reduction ** self._rungs_passed.get(run.name, 0))

    def _score(self, statistics: Mapping[str, Any]) -> float | None:
        return value_of(statistics, self._sweep.metric, self._sweep.policy)

    def _is_at_rung(self, run: SweepRun, env_steps: int) -> bool:
        return env_steps >= self.next_rung(run)

    def _stops(self, run: SweepRun, stage: str, env_steps: int, score: float | None) -> bool:
        """Give a run's score at a rung to its stage's scheduler, and return the verdict."""
        if score is None:
            return False
        while self._is_at_rung(run, env_steps):
            self._rungs_passed[run.name] = self._rungs_passed.get(run.name, 0) + 1
        if stage not in self._schedulers:
            self._schedulers[stage] = self._new_scheduler(), set()
        scheduler, known = self._schedulers[stage]
        trial = types.SimpleNamespace(trial_id=run.name)
        if run.name not in known:
            known.add(run.name)
            scheduler.on_trial_add(None, trial)
        result = {"env_steps": env_steps, "score": score}
        return bool(scheduler.on_trial_result(None, trial, result) == scheduler.STOP)

    def _new_scheduler(self) -> Any:
        from ray.tune.schedulers import ASHAScheduler

        return ASHAScheduler(
            time_attr="env_steps",
            metric="score",
            mode=self._sweep.goal,
            max_t=LARGEST_COUNT,
            grace_period=self._first_rung,
            reduction_factor=self._reduction,
            # A trial that has passed a rung is not judged by the rungs below it.
            stop_last_trials=False,
        )
