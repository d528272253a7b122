"""Draws who plays in each of an episode's slots: a learner, one of its snapshots, or a guest."""

import dataclasses
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from envs.description import AgentId
from envs.seeding import derive_seed
from harness.data.messages import OpponentPool
from harness.data.plan import Plan
from harness.errors import RunError
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork, arrays_of
from harness.policy.saved import network_with
from harness.policy.scripted import ScriptedActor, UserScriptActor
from harness.rollout.buffer import RolloutBuffer
from harness.spec.blocks.partners import BACKGROUND, IDLE, LEARNER, RANDOM, past_of
from harness.store.formats import Arrays

# A guest's name, a snapshot's `taken_at`, or None for the current weights as an opponent.
Player = str | int | None
# Takes a description, a network, a seed, and the name of the policy that the actor trains, if any.
ActorFactory = Callable[[PolicyDescription, PolicyNetwork, int, str | None], Actor]


@dataclass(frozen=True, slots=True)
class Slot:
    """An agent's place in a game, with the policy that the spec gives it."""

    # The agent's id, or in Unity its behaviour's name.
    name: str
    policy: str
    # Its team in self-play.
    team: str


@dataclass(frozen=True, slots=True)
class SlotAssignment:
    """Who fills a slot in one episode, and the buffer that acts for it."""

    # The name that its statistics go under: a policy's, a guest's, or a policy's past.
    player: str
    buffer: RolloutBuffer
    is_guest: bool
    # The agent whose id the network is shown, if it is not this slot's.
    plays_as: str | None = None
    # The bot that plays. The game computes its actions, which replace the buffer's idle ones.
    bot: str | None = None


@dataclass(frozen=True)
class Matchup:
    """One draw of self-play: the team that learns, and who plays against it."""

    # The `OpponentPool.turn` that it was drawn in.
    turn: int
    learning_team: str
    # For each policy on another team: the snapshot that plays, or None for the current weights.
    opponents: dict[str, int | None]


class Matchmaker:
    """Fills the slots of one runner's episodes, and holds each player's `RolloutBuffer`.

    A guest has one buffer for each policy whose slots it has filled.
    """

    def __init__(self, plan: Plan, seed: int, make_actor: ActorFactory | None = None) -> None:
        self.learners: dict[str, RolloutBuffer] = {}
        self.guests: dict[tuple[str, Player], RolloutBuffer] = {}
        # The policies of each team, among those in self-play.
        self.teams: dict[str, set[str]] = {}
        self._plan = plan
        self._seed = seed
        self._actor_for: ActorFactory = make_actor or (lambda *given: Actor(*given[:3]))
        self._rng = random.Random(derive_seed(seed, "seating"))
        self.opponent_pool: OpponentPool | None = None
        self._bot_slots = {str(agent): bots for agent, bots in plan.bot_slots.items()}
        for agent in plan.assignment:
            if agent not in plan.bot_slots:
                self.register(self.slot_of(agent))

    def slot_of(self, agent: AgentId) -> Slot:
        """Return an agent's slot. An agent without a team is a team of one."""
        policy = self._plan.policy_for(agent)
        return Slot(str(agent), policy, str(self._plan.teams.get(agent, agent)))

    def draw_slots(self, agents: Iterable[AgentId]) -> dict[AgentId, Slot]:
        """Return these agents' slots for one episode, with a member of any pool as their policy.

        A member is drawn a second time only after all the others have been.
        """
        slots = {agent: self.slot_of(agent) for agent in agents}
        undrawn: dict[tuple[str, ...], list[str]] = {}
        for agent, slot in slots.items():
            if (pool := self._plan.pools.get(slot.policy)) and slot.name not in self._bot_slots:
                undrawn[pool] = undrawn.get(pool) or self._rng.sample(pool, len(pool))
                slots[agent] = dataclasses.replace(slot, policy=undrawn[pool].pop())
        return slots

    def register(self, slot: Slot) -> None:
        """Note that the game has this slot, so that its team takes part in self-play."""
        if self._plan.spec.plays_itself(slot.policy):
            self.teams.setdefault(slot.team, set()).add(slot.policy)

    def add_learner(self, policy: str, actor: Actor) -> None:
        """Add the actor that holds a policy's current weights."""
        self.learners[policy] = self._make_buffer(policy, actor)

    def is_current(self, matchup: Matchup) -> bool:
        """Return whether a matchup is of this turn, and its snapshots are still in the pool."""
        assert self.opponent_pool is not None
        chances = self.opponent_pool.chances
        in_pool = all(pick in chances[policy] for policy, pick in matchup.opponents.items())
        return in_pool and matchup.turn == self.opponent_pool.turn

    def draw_matchup(self) -> Matchup | None:
        """Draw opponents for the team whose turn it is. Return None unless two teams are known."""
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
        """Return who fills each of these slots, which are filled together.

        Bots keep their slots. The matchup decides for the teams that do not learn, and the
        population's mix for the other slots that it covers. The mix's guests then give way until
        there are `min_learners`.
        """
        players: dict[int, Player] = {}
        population = self._plan.spec.population
        # The slots that the population gave to a guest, which `min_learners` may take back.
        drawn = []
        for index, slot in enumerate(slots):
            if slot.name in self._bot_slots:
                players[index] = BACKGROUND
            elif (
                matchup and slot.team != matchup.learning_team and slot.policy in matchup.opponents
            ):
                players[index] = matchup.opponents[slot.policy]
            elif population and population.draws_for(slot.name):
                (player,) = self._rng.choices(list(population.mix), list(population.mix.values()))
                if player != LEARNER:
                    players[index] = player
                    drawn.append(index)
        lacking = min(len(drawn), min_learners - (len(slots) - len(players)))
        for index in self._rng.sample(drawn, max(0, lacking)):
            del players[index]
        return [
            self._assign_guest(slot, players[index])
            if index in players
            else SlotAssignment(slot.policy, self.learners[slot.policy], is_guest=False)
            for index, slot in enumerate(slots)
        ]

    def forget_old_snapshots(self, in_use: Iterable[RolloutBuffer]) -> None:
        """Drop the buffers of snapshots that have left the pool, except those `in_use`."""
        playing = set(in_use)
        chances = self.opponent_pool.chances if self.opponent_pool else {}
        self.guests = {
            (policy, player): buffer
            for (policy, player), buffer in self.guests.items()
            if not isinstance(player, int) or player in chances[policy] or buffer in playing
        }

    def describe(self, assignment: SlotAssignment) -> tuple[Any, ...]:
        """Return an assignment as plain data, for `assignment_of`."""
        own = self.guests if assignment.is_guest else self.learners
        key = next(key for key, buffer in own.items() if buffer is assignment.buffer)
        return assignment.player, key, assignment.is_guest, assignment.plays_as, assignment.bot

    def assignment_of(self, described: tuple[Any, ...]) -> SlotAssignment:
        """Return the assignment that `describe` gave this for."""
        player, key, is_guest, *others = described
        buffer = self.guests[key] if is_guest else self.learners[key]
        return SlotAssignment(player, buffer, is_guest, *others)

    def save(self) -> dict[str, Any]:
        """Return its generator and its buffers at a rollout's end.

        A snapshot's weights are included if the next request may lack them: the pool drops its
        oldest.
        """
        pools = self.opponent_pool.weights if self.opponent_pool else {}
        weights = {
            (policy, player): arrays_of(buffer.actor.network)
            for (policy, player), buffer in self.guests.items()
            if isinstance(player, int)
            and isinstance(buffer.actor, Actor)
            and player <= min(pools[policy])
        }
        return {
            "generator": self._rng.getstate(),
            "teams": {team: set(policies) for team, policies in self.teams.items()},
            "learners": {name: buffer.save() for name, buffer in self.learners.items()},
            "guests": {key: buffer.save() for key, buffer in self.guests.items()},
            "weights": weights,
        }

    def add_saved_guests(self, saved: dict[str, Any]) -> None:
        """Create the guests' buffers of a result of `save`."""
        for policy, player in saved["guests"]:
            actor = self._make_actor(policy, player, saved["weights"].get((policy, player)))
            self.guests[policy, player] = self._make_buffer(policy, actor)

    def restore(self, saved: dict[str, Any]) -> None:
        """Go on from a result of `save`, whose guests have been added."""
        self._rng.setstate(saved["generator"])
        self.teams = saved["teams"]
        for name, state in saved["learners"].items():
            self.learners[name].restore(state)
        for key, state in saved["guests"].items():
            self.guests[key].restore(state)

    def _assign_guest(self, slot: Slot, player: Player) -> SlotAssignment:
        policy = slot.policy
        population = self._plan.spec.population
        bot = population.bots.get(str(player)) if population else None
        if slot.name in self._bot_slots:
            bot = self._rng.choice(self._bot_slots[slot.name])
        if isinstance(player, int) and (policy, player) not in self.guests:
            assert self.opponent_pool is not None
            # An agent can join a match whose snapshot has since left the pool.
            player = player if player in self.opponent_pool.weights[policy] else None
        if (policy, player) not in self.guests:
            self.guests[policy, player] = self._make_buffer(
                policy, self._make_actor(policy, player)
            )
        name = player if isinstance(player, str) else past_of(policy)
        return SlotAssignment(name, self.guests[policy, player], is_guest=True, bot=bot)

    def _make_actor(
        self, policy: str, player: Player, weights: Arrays | None = None
    ) -> Actor | ScriptedActor:
        """Return a guest's actor. `weights` are those of a snapshot that has left the pool."""
        population = self._plan.spec.population
        if player == BACKGROUND or (population and player in population.bots):
            player = IDLE
        learner = self.learners[policy].actor
        seed = derive_seed(self._seed, policy, player)
        assert isinstance(learner, Actor)
        if player is None:
            return self._actor_for(learner.description, learner.network, seed, None)
        if isinstance(player, int):
            assert self.opponent_pool is not None
            weights = weights or self.opponent_pool.weights[policy][player]
            network = network_with(learner.description, weights)
            return self._actor_for(learner.description, network, seed, None)
        if player in (RANDOM, IDLE):
            return ScriptedActor(learner.description, player == IDLE, seed)
        if population and (scripted := population.scripts.get(player)):
            return UserScriptActor(
                learner.description, str(scripted.script), scripted.args or {}, seed
            )
        guest = self._plan.guests[player]
        if problem := guest.mismatch(player, policy, learner.description):
            raise RunError(problem)
        network = network_with(guest.description, guest.weights)
        return self._actor_for(guest.description, network, seed, None)

    def _make_buffer(self, policy: str, actor: Actor | ScriptedActor) -> RolloutBuffer:
        spec = self._plan.spec
        has_state = self._plan.global_state_shape is not None
        greedy = spec.inference == "greedy"
        return RolloutBuffer(actor, greedy, spec.shares_rows(policy), has_state)
