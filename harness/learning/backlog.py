"""Each policy's experience since it last learned, and when that is enough for an update."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from harness.errors import RunError
from harness.learning import fragment
from harness.learning.fragment import Fragment
from harness.learning.messages import Rollout
from harness.learning.plan import Plan
from harness.metrics.progress import Progress


class Backlog:
    """What waits here stays on-policy, as its policy's weights change only when it is taken."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan = plan
        self._progress = progress
        self._fragments: dict[str, list[Fragment]] = {}
        self._agent_steps: Counter[str] = Counter()

    def env_steps_per_round(self) -> int:
        """With updates in agent steps, it only keeps a game with few decisions reporting."""
        spec = self._plan.spec
        sizes = [spec.algorithm_for(p).agent_steps_per_update or 0 for p in self._progress.policies]
        size = spec.algorithm.agent_steps_per_update or 0
        return spec.algorithm.env_steps_per_update or max(size, *sizes, spec.resources.env_count)

    def shortfalls(self) -> dict[str, int]:
        """The agent steps that each policy lacks for an update, or for the end of its budget."""
        shortfalls = {}
        for name in self._progress.policies:
            size = self._plan.spec.algorithm_for(name).agent_steps_per_update
            limits = [size - self._agent_steps[name]] if size else []
            limits += [left] if (left := self._budget_left(name)) is not None else []
            if limits and not self._progress.is_spent(name):
                shortfalls[name] = min(limits)
        return shortfalls

    def take_due(self, rollouts: Sequence[Rollout], is_last: bool) -> dict[str, Fragment]:
        """Takes in a round, which the counters do not hold yet. Gives what is to be learned now."""
        shortfalls, due = self.shortfalls(), {}
        for name in self._progress.policies:
            if self._progress.is_spent(name):
                continue
            played = sum(rollout.agent_steps.get(name, 0) for rollout in rollouts)
            self._agent_steps[name] += played
            waiting = self._fragments.setdefault(name, [])
            waiting += [each.fragments[name] for each in rollouts if name in each.fragments]
            is_paced = self._plan.spec.algorithm.agent_steps_per_update is not None
            if not is_paced or is_last or played >= shortfalls[name]:
                del self._fragments[name], self._agent_steps[name]
                if waiting and not self._plan.is_frozen(name):
                    due[name] = _finite(name, fragment.join(waiting))
        return due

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
