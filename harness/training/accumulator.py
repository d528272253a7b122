"""Each policy's experience since it last learned, and when that is enough for an update."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.data import trajectories
from harness.data.messages import Rollout
from harness.data.plan import Plan
from harness.data.trajectories import Fragment
from harness.errors import RunError
from harness.metrics.run_state import RunState


@dataclass(frozen=True)
class TrainBatch:
    fragments: dict[str, Fragment]
    # Not to be trained on, but seen by a group's critic.
    bystanders: dict[str, list[Fragment]]


class BatchAccumulator:
    """What waits here stays on-policy, as its policy's weights change only when it is taken."""

    def __init__(self, plan: Plan, progress: RunState) -> None:
        self._plan = plan
        self._progress = progress
        self._fragments: dict[str, list[Fragment]] = {}
        self._bystanders: dict[str, list[Fragment]] = {}
        self._agent_steps: Counter[str] = Counter()

    def env_steps_per_round(self) -> int:
        """With updates in agent steps, it only keeps a game with few decisions reporting."""
        spec = self._plan.spec
        sizes = [spec.algorithm_for(p).agent_steps_per_update or 0 for p in self._progress.policies]
        size = spec.algorithm.agent_steps_per_update or 0
        return spec.algorithm.env_steps_per_update or max(size, *sizes, spec.resources.env_count)

    def quotas(self) -> dict[str, int]:
        """For runners. Those that sample ahead cannot know what will be waiting here by then."""
        return self._shortfalls(
            Counter() if self._plan.spec.algorithm.max_lag else self._agent_steps
        )

    def take_ready(self, rollouts: Sequence[Rollout], is_last: bool) -> TrainBatch:
        """Takes in a round, which the counters do not hold yet. Gives what is to be learned now."""
        spec, policies = self._plan.spec, self._progress.policies
        shortfalls, played = self._shortfalls(self._agent_steps), Counter[str]()
        for rollout in rollouts:
            played.update(rollout.agent_steps)
            for name, each in rollout.fragments.items():
                self._fragments.setdefault(name, []).append(each)
            for name, guests in rollout.bystanders.items():
                self._bystanders.setdefault(name, []).extend(guests)
        self._agent_steps += played
        takes_all = is_last or spec.algorithm.agent_steps_per_update is None
        ready = {n for n in policies if takes_all or played[n] >= shortfalls.get(n, math.inf)}
        # A group's critic needs all its members' rows, so such policies learn together.
        together = {name for name in policies if spec.algorithm_for(name).name == "mappo"}
        waiting = together & shortfalls.keys()
        ready |= together if ready & together or not waiting else set()
        ready |= set(filter(self._progress.budget_exhausted, policies)) - together
        due = TrainBatch({}, {})
        for name in [name for name in policies if name in ready]:
            parts, _ = self._fragments.pop(name, []), self._agent_steps.pop(name, 0)
            learns = not (self._plan.is_frozen(name) or self._progress.budget_exhausted(name))
            if learns and any(part.agent_steps for part in parts):
                due.fragments[name], parts = _finite(name, trajectories.join(parts)), []
            if name in together:
                due.bystanders[name] = [*parts, *self._bystanders.pop(name, [])]
        return due

    def _shortfalls(self, waiting: Counter[str]) -> dict[str, int]:
        """The agent steps that each policy lacks for an update, or for the end of its budget."""
        shortfalls = {}
        for name in self._progress.policies:
            size = self._plan.spec.algorithm_for(name).agent_steps_per_update
            limits = [size - waiting[name]] if size else []
            limits += [left] if (left := self._budget_left(name)) is not None else []
            if limits and not self._progress.budget_exhausted(name):
                shortfalls[name] = min(limits)
        return shortfalls

    def _budget_left(self, name: str) -> int | None:
        budget = self._plan.spec.stop.budget_of(name)
        return budget and budget - self._progress.counters.policy_agent_steps.get(name, 0)


def _finite(policy: str, whole: Fragment) -> Fragment:
    for key, column in whole.inputs.items():
        if column.dtype.kind == "f" and not np.isfinite(column).all():
            raise RunError(
                f"The environment gave policy {policy} NaN or infinity in its {key}, "
                "so its loss would not be finite. Mend the environment and resume."
            )
    return whole
