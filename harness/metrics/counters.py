"""How far a run has come, and how much of each budget that is."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self, cast

from harness.metrics.records import CountersData, RunStateData
from harness.spec.blocks.criteria import POLICY_BUDGET, StopSpec
from harness.spec.blocks.running import CheckpointsSpec
from harness.spec.patterns import matches


@dataclass
class Counters:
    """A run's totals, over all its attempts. The field names are stored keys."""

    env_steps: int = 0
    agent_steps: int = 0
    episodes: int = 0
    iterations: int = 0
    # The time spent training. Start-up does not count.
    seconds: float = 0.0
    restarts: int = 0
    dropped_episodes: int = 0
    # For each policy that has played.
    policy_agent_steps: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_data(cls, data: CountersData) -> Self:
        """Read the counters from a record that has them among its keys, such as a metrics line."""
        kept = {key: value for key, value in data.items() if key in CountersData.__annotations__}
        return cls(**cast(CountersData, copy.deepcopy(kept)))

    @classmethod
    def from_progress(cls, progress: RunStateData | None) -> Self:
        """Return a copy of a stored state's counters. A warm start's state may have none."""
        return cls.from_data(progress["counters"]) if progress and "counters" in progress else cls()

    def to_data(self) -> CountersData:
        """Return a copy of the fields, as JSON stores them."""
        return cast(CountersData, dataclasses.asdict(self))

    def add_update(
        self,
        env_steps: int,
        player_steps: Mapping[str, int],
        policies: Collection[str],
        seconds: float,
    ) -> None:
        """Count one round of play. `player_steps` are the agent steps of policies and guests."""
        self.env_steps += env_steps
        self.agent_steps += sum(player_steps.values())
        self.iterations += env_steps > 0
        self.seconds += seconds
        for name in filter(player_steps.__contains__, policies):
            self.policy_agent_steps[name] = (
                self.policy_agent_steps.get(name, 0) + player_steps[name]
            )

    def position_of(self, policy: str) -> tuple[int, int]:
        """Return where a policy's schedules stand: the run's env steps, and its agent steps."""
        return self.env_steps, self.policy_agent_steps.get(policy, 0)

    def used(self, budget: str) -> float:
        """Return how much has been used of the budget with this name."""
        return float(getattr(self, "seconds" if budget == "time" else budget))


def passes_multiple(every: int | None, before: int, after: int) -> bool:
    """Return whether a count has reached another multiple of `every`, if that is set."""
    return every is not None and after // every > before // every


def passes_milestone(rule: CheckpointsSpec, before: Counters, after: Counters) -> bool:
    """Return whether a checkpoint that is asked for by step falls between these counters."""
    return passes_multiple(
        rule.every_env_steps, before.env_steps, after.env_steps
    ) or passes_multiple(rule.every_agent_steps, before.agent_steps, after.agent_steps)


def policy_shares(stop: StopSpec, counters: Counters, pattern: str = "*") -> dict[str, float]:
    """Return the used share of each policy's budget, if it has one and has played."""
    return {
        name: steps / budget
        for name, steps in counters.policy_agent_steps.items()
        if (budget := stop.budget_of(name)) and matches(pattern, name)
    }


def budget_shares(stop: StopSpec, counters: Counters) -> dict[str, float]:
    """Return the used share of each of the run's budgets. The run ends when any reaches 1."""
    shares = {name: counters.used(name) / limit for name, limit in stop.budgets().items()}
    if stop.policy_agent_steps:
        shares[POLICY_BUDGET] = min(policy_shares(stop, counters).values(), default=0.0)
    return shares


def budget_used(stop: StopSpec, counters: Counters) -> float:
    """Return the used share of the budget that is nearest to its end, at most 1."""
    return min(1.0, max(budget_shares(stop, counters).values()))
