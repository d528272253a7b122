"""Chooses who plays in each slot of an evaluation's episodes."""

import itertools
from collections.abc import Callable, Sequence

from envs.description import AgentId
from envs.meltingpot.scenarios import Scenario
from envs.seeding import derive_seed
from harness.errors import RunError
from harness.evaluation.tasks import EpisodeJob, PolicySet
from harness.policy.actor import Actor, PolicyOutput
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.policy.scripted import ScriptedActor
from harness.policy.spaces import Observation
from harness.rollout.adapters.kind import kind_of
from harness.rollout.buffer import AgentTrajectory, RolloutBuffer
from harness.rollout.matchmaking import Matchmaker, Matchup, Slot, SlotAssignment
from harness.spec.blocks.partners import IDLE, RANDOM


class _NonRecordingBuffer(RolloutBuffer):
    """Acts without keeping rows, since nothing is learned from an evaluation."""

    def compute_actions(
        self,
        trajectories: Sequence[AgentTrajectory],
        observations: Sequence[Observation],
        ticks: Sequence[int],
    ) -> PolicyOutput:
        """Return an action for each observation."""
        states = [trajectory.state for trajectory in trajectories]
        return self.actor.compute_actions(
            self.actor.inputs(observations, states), states, self.is_greedy
        )

    def close(self, *arguments: object, **options: object) -> None:
        """Do nothing, as there are no rows."""


class EvalMatchmaker(Matchmaker):
    """Fills one job's slots from one policy set, or in cross-play from two.

    The second set's agents count as guests, as a scenario's bots do.
    """

    def __init__(
        self,
        job: EpisodeJob,
        policy_sets: Sequence[PolicySet],
        network_of: Callable[[PolicySet, str], PolicyNetwork],
    ) -> None:
        self._job = job
        self._policy_sets = policy_sets
        self._team_ids: set[str] = set()
        self._slot_counter = itertools.count(job.number)
        self._player_names: dict[RolloutBuffer, str] = {}
        # For each policy set: its buffers by policy.
        self._buffers: list[dict[str, RolloutBuffer]] = [{} for _ in policy_sets]
        super().__init__(policy_sets[0].plan, job.seed)
        self.learners = self._buffers[0]
        for side, policy_set in enumerate(policy_sets):
            for name, saved in (policy_set.policies or {}).items():
                actor = Actor(
                    saved.description, network_of(policy_set, name), self._seed_of(side, name)
                )
                self._add(side, name, name, actor)
        if policy_sets[0].policies is None:
            for name, description in self._plan.policies.items():
                self.add_scripted(name, description)

    def add_scripted(self, policy: str, description: PolicyDescription) -> str | None:
        """Add a player for a policy that has no weights.

        It plays at random if uniform play was asked for. Otherwise it stays idle, and the result is
        a note that says so.
        """
        is_idle = self._policy_sets[0].policies is not None
        actor = ScriptedActor(description, is_idle, self._seed_of(0, policy))
        self._add(0, policy, IDLE if is_idle else RANDOM, actor)
        return f"The run has no policy {policy}, so its agents stay idle." if is_idle else None

    def slot_of(self, agent: AgentId) -> Slot:
        """Return an agent's slot. In a scenario it has no policy, since `assign` draws one."""
        if self._job.task.scenario:  # It may have more players than training had.
            return Slot(str(agent), "", str(agent))
        return super().slot_of(agent)

    def register(self, slot: Slot) -> None:
        """Note the slot's team, for dividing the teams between two policy sets."""
        self._team_ids.add(slot.team)

    def assign(
        self, slots: Sequence[Slot], matchup: Matchup | None, min_learners: int = 0
    ) -> list[SlotAssignment]:
        """Return who fills each slot. There is no self-play and no population here."""
        if scenario := self._job.task.scenario:
            return [self._draw_focal(scenario, slot) for slot in slots]
        return [
            self._assignment(side, slot)
            for side, slot in zip(self._sides(slots), slots, strict=True)
        ]

    def _draw_focal(self, scenario: Scenario, slot: Slot) -> SlotAssignment:
        """Fill a focal slot with any trained agent that had its role, drawn with replacement."""
        plan = self._plan
        role = kind_of(plan.spec.env).role_in_scenario(scenario, slot.name)
        agent = self._rng.choice([agent for agent in plan.roles if plan.roles[agent] == role])
        buffer = self.learners[plan.assignment[agent]]
        return SlotAssignment(
            self._player_names[buffer], buffer, is_guest=False, plays_as=str(agent)
        )

    def _sides(self, slots: Sequence[Slot]) -> list[int]:
        """Return the index of each slot's policy set: by team if there are teams, or half each."""
        if len(self._policy_sets) == 1:
            return [0] * len(slots)
        if (self._plan.teams or self._plan.has_late_spaces) and len(self._team_ids) > 1:
            ranks = sorted(self._team_ids | {slot.team for slot in slots})
            return [(ranks.index(slot.team) + self._job.number) % 2 for slot in slots]
        sides = [next(self._slot_counter) % 2 for _ in slots]
        if len(slots) > 2:
            self._rng.shuffle(sides)
        return sides

    def _assignment(self, side: int, slot: Slot) -> SlotAssignment:
        policy = slot.policy
        if side:
            plan = self._policy_sets[side].plan
            policy = str(kind_of(plan.spec.env).policy_for_slot(plan, slot.name, slot.team))
        if (buffer := self._buffers[side].get(policy)) is None:
            raise RunError(f"One of the runs has no policy for {slot.name}. Leave that run out.")
        return SlotAssignment(self._player_names[buffer], buffer, is_guest=bool(side))

    def _add(self, side: int, policy: str, label: str, actor: Actor | ScriptedActor) -> None:
        buffer = self._buffers[side][policy] = _NonRecordingBuffer(actor, self._job.task.greedy)
        self._player_names[buffer] = label

    def _seed_of(self, side: int, policy: str) -> int:
        return derive_seed(self._job.seed, side, policy)
