"""Gathers each policy's experience until it is enough for an update."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from harness.data import trajectories
from harness.data.messages import Rollout
from harness.data.plan import Plan
from harness.data.trajectories import Fragment, TrainBatch
from harness.errors import RunError
from harness.metrics.run_state import RunState


class BatchAccumulator:
    """Holds a worker's fragments by policy. They stay on-policy until they are taken."""

    def __init__(self, plan: Plan, run_state: RunState, saved: Mapping[str, Any]) -> None:
        """`saved` is a result of `save`, or several that `Experience` has joined, or empty."""
        self._plan = plan
        self._run_state = run_state
        self._fragments: dict[str, list[Fragment]] = defaultdict(list)
        self._critic_only: dict[str, list[Fragment]] = defaultdict(list)
        # Those that are waiting on all workers together.
        self._agent_steps: Counter[str] = Counter(saved.get("agent_steps", {}))
        tables = itertools.cycle([self._fragments, self._critic_only])
        for table, stored in zip(tables, saved.get("fragments", ()), strict=False):
            for name, fragments in stored.items():
                table[name] += map(Fragment.from_data, fragments)

    def save(self) -> dict[str, Any]:
        """Return the experience that is waiting, as plain data."""
        tables = [
            {name: [each.to_data() for each in own] for name, own in table.items()}
            for table in (self._fragments, self._critic_only)
        ]
        return {"fragments": tables, "agent_steps": dict(self._agent_steps)}

    def env_steps_per_round(self) -> int:
        """Return the env steps to sample in one round.

        If updates are sized in agent steps, this is only a cap, so that a game whose agents rarely
        act still reports progress.
        """
        spec = self._plan.spec
        algorithms = [spec.algorithm, *map(spec.algorithm_for, self._run_state.policies)]
        sizes = [algorithm.agent_steps_per_update or 0 for algorithm in algorithms]
        return spec.algorithm.env_steps_per_update or max(*sizes, spec.resources.env_count)

    def quotas(self) -> dict[str, int]:
        """Return the agent steps that each policy still needs for its next update.

        With asynchronous sampling, ask for a full batch, since what is waiting here will have
        changed when the rollout arrives.
        """
        is_asynchronous = self._plan.spec.algorithm.max_lag > 0
        return self._shortfalls(Counter() if is_asynchronous else self._agent_steps)

    def take_ready(
        self, rollouts: Sequence[Rollout], played: Counter[str], is_last: bool
    ) -> TrainBatch:
        """Add a round of rollouts, and return the experience of the policies that are to learn now.

        `played` has the round's agent steps on all workers, which therefore agree. The run's
        counters must not include the round yet. With `is_last`, every policy learns.
        """
        shortfalls = self._shortfalls(self._agent_steps)
        for rollout in rollouts:
            for name, fragment in rollout.fragments.items():
                self._fragments[name].append(fragment)
            for name, fragments in rollout.critic_only.items():
                self._critic_only[name].extend(fragments)
        self._agent_steps += played

        batch = TrainBatch({})
        for name in self._ready_policies(played, shortfalls, is_last):
            parts = self._fragments.pop(name, [])
            del self._agent_steps[name]
            learns = not (self._plan.is_frozen(name) or self._run_state.budget_exhausted(name))
            if learns and any(part.agent_steps for part in parts):
                batch.fragments[name] = _checked(name, trajectories.join(parts))
                parts = []
            if self._needs_teams(name):
                batch.critic_only[name] = [*parts, *self._critic_only.pop(name, [])]
        return batch

    def _ready_policies(
        self, played: Counter[str], shortfalls: dict[str, int], is_last: bool
    ) -> list[str]:
        """Return the policies whose waiting experience is to be taken, in the run's order."""
        policies = self._run_state.policies
        if is_last or self._plan.spec.algorithm.agent_steps_per_update is None:
            return list(policies)
        ready = {name for name in policies if played[name] >= shortfalls.get(name, math.inf)}
        # Policies that learn from whole teams need each other's rows, so they learn together.
        together = set(filter(self._needs_teams, policies))
        if ready & together or not together & shortfalls.keys():
            ready |= together
        ready |= set(filter(self._run_state.budget_exhausted, policies)) - together
        return [name for name in policies if name in ready]

    def _needs_teams(self, policy: str) -> bool:
        return self._plan.spec.shares_rows(policy)

    def _shortfalls(self, waiting: Counter[str]) -> dict[str, int]:
        """Return the agent steps that each policy lacks for an update or for its budget's end."""
        spec = self._plan.spec
        shortfalls = {}
        for name in self._run_state.policies:
            limits = []
            if size := spec.algorithm_for(name).agent_steps_per_update:
                limits.append(size - waiting[name])
            if budget := spec.stop.budget_of(name):
                limits.append(budget - self._run_state.counters.policy_agent_steps.get(name, 0))
            if limits and not self._run_state.budget_exhausted(name):
                shortfalls[name] = min(limits)
        return shortfalls


def _checked(policy: str, fragment: Fragment) -> Fragment:
    """Return the fragment, or raise if an observation in it is not finite."""
    for key, column in fragment.inputs.items():
        if isinstance(column, Tensor):
            is_finite = not column.is_floating_point() or bool(column.isfinite().all())
        else:
            is_finite = column.dtype.kind != "f" or bool(np.isfinite(column).all())
        if not is_finite:
            raise RunError(
                f"The environment gave policy {policy} NaN or infinity in its {key}, "
                "so its loss would not be finite. Mend the environment and resume."
            )
    return fragment
