"""Who plays in each slot of a match."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from envs.seeding import derive_seed
from harness.errors import RunError
from harness.evaluation.tasks import Entrant, Match
from harness.policy.actor import Actor, Decisions
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.policy.scripted import ScriptedActor
from harness.rollout.buffer import Recorder, Track
from harness.rollout.matchmaking import Matchup, Seat, Seating, Slot
from harness.spec.partners import IDLE, RANDOM


class _Forgetful(Recorder):
    def decide(
        self, tracks: Sequence[Track], observations: Sequence[Any], ticks: Sequence[int]
    ) -> Decisions:
        minds = [track.mind for track in tracks]
        return self.actor.decide(self.actor.inputs(observations, minds), minds, self.is_greedy)

    def close(self, *arguments: Any, **options: Any) -> None:
        pass


class Lineup(Seating):
    """The second entrant's agents, like a scenario's bots, count as guests."""

    def __init__(
        self,
        match: Match,
        entrants: Sequence[Entrant],
        network_of: Callable[[Entrant, str], PolicyNetwork],
    ) -> None:
        self._match = match
        self._entrants = entrants
        self._team_ids: set[str] = set()
        self._dealt = itertools.count(match.number)
        self._agents = {str(agent): agent for agent in entrants[0].plan.assignment}
        self._names: dict[Recorder, str] = {}
        self._recorders: list[dict[str, Recorder]] = [{} for _ in entrants]
        super().__init__(entrants[0].plan, match.seed)
        self.learners = self._recorders[0]
        for side, entrant in enumerate(entrants):
            for name, saved in (entrant.policies or {}).items():
                actor = Actor(
                    saved.description, network_of(entrant, name), self._seed_of(side, name)
                )
                self._add(side, name, name, actor)
        if entrants[0].policies is None:
            for name, description in self._plan.policies.items():
                self.stand_in(name, description)

    def stand_in(self, policy: str, description: PolicyDescription) -> str | None:
        """For a policy that has no weights. Gives a note, unless uniform play was asked for."""
        is_idle = self._entrants[0].policies is not None
        actor = ScriptedActor(description, is_idle, self._seed_of(0, policy))
        self._add(0, policy, IDLE if is_idle else RANDOM, actor)
        return f"The run has no policy {policy}, so its agents stay idle." if is_idle else None

    def slot_of(self, agent: object) -> Slot:
        if self._match.fixture.scenario:  # It may have more players than training had.
            return Slot(str(agent), "", str(agent))
        return super().slot_of(agent)

    def register(self, slot: Slot) -> None:
        self._team_ids.add(slot.team)

    def seat(
        self, slots: Sequence[Slot], matchup: Matchup | None, min_learners: int = 0
    ) -> list[Seat]:
        if self._match.fixture.scenario:
            return [self._draw_focal(slot) for slot in slots]
        return [
            self._seat(side, slot) for side, slot in zip(self._sides(slots), slots, strict=True)
        ]

    def _draw_focal(self, slot: Slot) -> Seat:
        """Any of the trained agents that had this role, with replacement."""
        scenario, plan = self._match.fixture.scenario, self._plan
        assert scenario is not None
        role = scenario.roles[int(slot.name.rpartition("_")[2])]
        agent = self._rng.choice([agent for agent, own in plan.roles.items() if own == role])
        recorder = self.learners[plan.assignment[agent]]
        return Seat(self._names[recorder], recorder, is_guest=False, plays_as=str(agent))

    def _sides(self, slots: Sequence[Slot]) -> list[int]:
        """Each entrant takes whole teams if the game has them, and else half of the slots."""
        if len(self._entrants) == 1:
            return [0] * len(slots)
        if (self._plan.teams or self._plan.discovers_policies) and len(self._team_ids) > 1:
            ranks = sorted(self._team_ids | {slot.team for slot in slots})
            return [(ranks.index(slot.team) + self._match.number) % 2 for slot in slots]
        sides = [next(self._dealt) % 2 for _ in slots]
        if len(slots) > 2:
            self._rng.shuffle(sides)
        return sides

    def _seat(self, side: int, slot: Slot) -> Seat:
        plan, policy = self._entrants[side].plan, slot.policy
        if side and plan.discovers_policies:
            policy = str(plan.policy_for_behaviour(slot.name, int(slot.team)))
        elif side:
            policy = plan.policy_for(self._agents.get(slot.name, slot.name))
        if (recorder := self._recorders[side].get(policy)) is None:
            raise RunError(f"One of the runs has no policy for {slot.name}. Leave that run out.")
        return Seat(self._names[recorder], recorder, is_guest=bool(side))

    def _add(self, side: int, policy: str, label: str, actor: Actor | ScriptedActor) -> None:
        recorder = self._recorders[side][policy] = _Forgetful(actor, self._match.fixture.greedy)
        self._names[recorder] = label

    def _seed_of(self, side: int, policy: str) -> int:
        return derive_seed(self._match.seed, side, policy)
