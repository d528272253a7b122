"""Who plays in each slot of a match."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from envs.seeding import derive_seed
from harness.errors import RunError
from harness.evaluation.tasks import EpisodeJob, PolicySet
from harness.policy.actor import Actor, PolicyOutput
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.policy.scripted import ScriptedActor
from harness.rollout.adapters.kind import kind_of
from harness.rollout.buffer import AgentTrajectory, RolloutBuffer
from harness.rollout.matchmaking import Matchmaker, Matchup, Slot, SlotAssignment
from harness.spec.partners import IDLE, RANDOM


class _Forgetful(RolloutBuffer):
    def compute_actions(
        self,
        trajectories: Sequence[AgentTrajectory],
        observations: Sequence[Any],
        ticks: Sequence[int],
    ) -> PolicyOutput:
        states = [trajectory.state for trajectory in trajectories]
        return self.actor.compute_actions(
            self.actor.inputs(observations, states), states, self.is_greedy
        )

    def close(self, *arguments: Any, **options: Any) -> None:
        pass


class EvalMatchmaker(Matchmaker):
    """The second entrant's agents, like a scenario's bots, count as guests."""

    def __init__(
        self,
        match: EpisodeJob,
        policy_sets: Sequence[PolicySet],
        network_of: Callable[[PolicySet, str], PolicyNetwork],
    ) -> None:
        self._match = match
        self._policy_sets = policy_sets
        self._team_ids: set[str] = set()
        self._dealt = itertools.count(match.number)
        self._names: dict[RolloutBuffer, str] = {}
        self._buffers: list[dict[str, RolloutBuffer]] = [{} for _ in policy_sets]
        super().__init__(policy_sets[0].plan, match.seed)
        self.learners = self._buffers[0]
        for side, policy_set in enumerate(policy_sets):
            for name, saved in (policy_set.policies or {}).items():
                actor = Actor(
                    saved.description, network_of(policy_set, name), self._seed_of(side, name)
                )
                self._add(side, name, name, actor)
        if policy_sets[0].policies is None:
            for name, description in self._plan.policies.items():
                self.stand_in(name, description)

    def stand_in(self, policy: str, description: PolicyDescription) -> str | None:
        """For a policy that has no weights. Gives a note, unless uniform play was asked for."""
        is_idle = self._policy_sets[0].policies is not None
        actor = ScriptedActor(description, is_idle, self._seed_of(0, policy))
        self._add(0, policy, IDLE if is_idle else RANDOM, actor)
        return f"The run has no policy {policy}, so its agents stay idle." if is_idle else None

    def slot_of(self, agent: object) -> Slot:
        if self._match.task.scenario:  # It may have more players than training had.
            return Slot(str(agent), "", str(agent))
        return super().slot_of(agent)

    def register(self, slot: Slot) -> None:
        self._team_ids.add(slot.team)

    def assign(
        self, slots: Sequence[Slot], matchup: Matchup | None, min_learners: int = 0
    ) -> list[SlotAssignment]:
        if self._match.task.scenario:
            return [self._draw_focal(slot) for slot in slots]
        return [
            self._assignment(side, slot)
            for side, slot in zip(self._sides(slots), slots, strict=True)
        ]

    def _draw_focal(self, slot: Slot) -> SlotAssignment:
        """Any of the trained agents that had this role, with replacement."""
        scenario, plan = self._match.task.scenario, self._plan
        assert scenario is not None
        role = scenario.roles[int(slot.name.rpartition("_")[2])]
        agent = self._rng.choice([agent for agent, own in plan.roles.items() if own == role])
        buffer = self.learners[plan.assignment[agent]]
        return SlotAssignment(self._names[buffer], buffer, is_guest=False, plays_as=str(agent))

    def _sides(self, slots: Sequence[Slot]) -> list[int]:
        """Each entrant takes whole teams if the game has them, and else half of the slots."""
        if len(self._policy_sets) == 1:
            return [0] * len(slots)
        if (self._plan.teams or self._plan.has_late_spaces) and len(self._team_ids) > 1:
            ranks = sorted(self._team_ids | {slot.team for slot in slots})
            return [(ranks.index(slot.team) + self._match.number) % 2 for slot in slots]
        sides = [next(self._dealt) % 2 for _ in slots]
        if len(slots) > 2:
            self._rng.shuffle(sides)
        return sides

    def _assignment(self, side: int, slot: Slot) -> SlotAssignment:
        plan, policy = self._policy_sets[side].plan, slot.policy
        if side:
            policy = str(kind_of(plan.spec.env).policy_for_slot(plan, slot.name, slot.team))
        if (buffer := self._buffers[side].get(policy)) is None:
            raise RunError(f"One of the runs has no policy for {slot.name}. Leave that run out.")
        return SlotAssignment(self._names[buffer], buffer, is_guest=bool(side))

    def _add(self, side: int, policy: str, label: str, actor: Actor | ScriptedActor) -> None:
        buffer = self._buffers[side][policy] = _Forgetful(actor, self._match.task.greedy)
        self._names[buffer] = label

    def _seed_of(self, side: int, policy: str) -> int:
        return derive_seed(self._match.seed, side, policy)
