"""Who plays in each of an episode's slots: a learner, one of its snapshots, or a guest."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from envs.seeding import derive_seed
from harness.data.messages import OpponentPool
from harness.data.plan import Plan
from harness.errors import RunError
from harness.policy.actor import Actor
from harness.policy.saved import actor_with
from harness.policy.scripted import ScriptedActor
from harness.rollout.buffer import RolloutBuffer
from harness.spec.partners import IDLE, LEARNER, RANDOM, past_of

# A guest's name, a snapshot's `taken_at`, or None for the current weights as an opponent.
Player = str | int | None


@dataclass(frozen=True, slots=True)
class Slot:
    # The agent's id, or in Unity its behaviour's name.
    name: str
    policy: str
    # Its side in self-play.
    team: str


@dataclass(frozen=True, slots=True)
class SlotAssignment:
    # Under which its statistics go.
    player: str
    buffer: RolloutBuffer
    is_guest: bool
    # The agent whose id the network is shown, if it is not this slot's.
    plays_as: str | None = None


@dataclass(frozen=True)
class Matchup:
    turn: int
    learning_team: str
    # For each policy on another team: which of its snapshots plays.
    opponents: dict[str, int | None]


class Matchmaker:
    """One runner's recorders. A guest has one for each policy whose slots it has filled."""

    def __init__(self, plan: Plan, seed: int) -> None:
        self.learners: dict[str, RolloutBuffer] = {}
        self.guests: dict[tuple[str, Player], RolloutBuffer] = {}
        # The policies of each team, among those in self-play.
        self.teams: dict[str, set[str]] = {}
        self._plan = plan
        self._seed = seed
        self._rng = random.Random(derive_seed(seed, "seating"))
        self.opponent_pool: OpponentPool | None = None
        for agent in plan.assignment:
            self.register(self.slot_of(agent))

    def slot_of(self, agent: object) -> Slot:
        """Without teams, each agent is a side of its own."""
        policy = self._plan.policy_for(agent)
        return Slot(str(agent), policy, str(self._plan.teams.get(agent, agent)))

    def register(self, slot: Slot) -> None:
        if self._plan.spec.plays_itself(slot.policy):
            self.teams.setdefault(slot.team, set()).add(slot.policy)

    def add_learner(self, policy: str, actor: Actor) -> None:
        self.learners[policy] = self._buffer(policy, actor)

    def is_current(self, matchup: Matchup) -> bool:
        assert self.opponent_pool is not None
        chances, turn = self.opponent_pool.chances, self.opponent_pool.turn
        in_pool = all(pick in chances[policy] for policy, pick in matchup.opponents.items())
        return in_pool and matchup.turn == turn

    def draw_matchup(self) -> Matchup | None:
        if self.opponent_pool is None or len(self.teams) < 2:
            return None
        learning_team = sorted(self.teams)[self.opponent_pool.turn % len(self.teams)]
        others = {
            p for team, policies in self.teams.items() if team != learning_team for p in policies
        }
        opponents = {}
        for policy in sorted(others):
            chances = self.opponent_pool.chances[policy]
            (opponents[policy],) = self._rng.choices(list(chances), list(chances.values()))
        return Matchup(self.opponent_pool.turn, learning_team, opponents)

    def assign(
        self, slots: Sequence[Slot], matchup: Matchup | None, min_learners: int = 0
    ) -> list[SlotAssignment]:
        """For slots that are filled together."""
        players: dict[int, Player] = {}
        population, drawn = self._plan.spec.population, []
        for index, slot in enumerate(slots):
            if matchup and slot.team != matchup.learning_team and slot.policy in matchup.opponents:
                players[index] = matchup.opponents[slot.policy]
            elif population and population.draws_for(slot.name):
                (player,) = self._rng.choices(list(population.mix), list(population.mix.values()))
                if player != LEARNER:
                    players[index] = player
                    drawn.append(index)
        lacking = min(len(drawn), min_learners - (len(slots) - len(players)))
        for index in self._rng.sample(drawn, lacking) if lacking > 0 else ():
            del players[index]
        return [
            self._guest(slot.policy, players[index])
            if index in players
            else SlotAssignment(slot.policy, self.learners[slot.policy], is_guest=False)
            for index, slot in enumerate(slots)
        ]

    def forget_old_snapshots(self, in_use: Iterable[RolloutBuffer]) -> None:
        playing, chances = set(in_use), self.opponent_pool.chances if self.opponent_pool else {}
        self.guests = {
            (policy, player): buffer
            for (policy, player), buffer in self.guests.items()
            if not isinstance(player, int) or player in chances[policy] or buffer in playing
        }

    def _guest(self, policy: str, player: Player) -> SlotAssignment:
        if isinstance(player, int) and (policy, player) not in self.guests:
            assert self.opponent_pool is not None
            # An agent can join a match whose snapshot has since left the pool.
            player = player if player in self.opponent_pool.weights[policy] else None
        if (policy, player) not in self.guests:
            self.guests[policy, player] = self._buffer(policy, self._actor(policy, player))
        name = player if isinstance(player, str) else past_of(policy)
        return SlotAssignment(name, self.guests[policy, player], is_guest=True)

    def _actor(self, policy: str, player: Player) -> Actor | ScriptedActor:
        own, seed = self.learners[policy].actor, derive_seed(self._seed, policy, player)
        assert isinstance(own, Actor)
        if player is None:
            return Actor(own.description, own.network, seed)
        if isinstance(player, int):
            assert self.opponent_pool is not None
            return actor_with(own.description, self.opponent_pool.weights[policy][player], seed)
        if player in (RANDOM, IDLE):
            return ScriptedActor(own.description, player == IDLE, seed)
        guest = self._plan.guests[player]
        if problem := guest.mismatch(player, policy, own.description):
            raise RunError(problem)
        return actor_with(guest.description, guest.weights, seed)

    def _buffer(self, policy: str, actor: Actor | ScriptedActor) -> RolloutBuffer:
        spec = self._plan.spec
        needs = spec.algorithm_for(policy).needs
        greedy = spec.inference == "greedy"
        return RolloutBuffer(actor, greedy, needs.team_batches, needs.global_state)
