"""Draws who plays in each of training's slots: a learner, one of its snapshots, or a guest."""

import dataclasses
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from envs.seeding import derive_seed
from harness.data.messages import OpponentPool, Orders
from harness.data.plan import STAGGERED_GAMES, FrozenPolicy, Plan
from harness.errors import RunError
from harness.policy.actor import Actor, BaseActor
from harness.policy.description import PolicyDescription
from harness.policy.ensemble import EnsembleActor
from harness.policy.network import PolicyNetwork, arrays_of
from harness.policy.saved import actor_with, network_with
from harness.policy.scripted import ScriptedActor, UserScriptActor
from harness.rollout.acting import make_actor, make_ensemble
from harness.rollout.casting import Casting
from harness.rollout.columns import Index
from harness.rollout.episode import Episode, Matchup, Player, Slot
from harness.rollout.game import Game
from harness.rollout.stage import slot_of
from harness.spec.blocks.partners import BACKGROUND, IDLE, LEARNER, NOISY, PAST, RANDOM, past_of
from harness.store.formats import Arrays

# A guest's name, a snapshot's `taken_at`, or None for the current weights as an opponent. Where a
# guest's members differ in shape, the later shapes are `<name>/1`, `<name>/2` and so on.
Guest = str | int | None


class Matchmaker(Casting):
    """Fills the slots of one runner's episodes, and holds each player's actor.

    A guest has one actor for each policy whose slots it has filled, which all of its members of one
    shape share.
    """

    def __init__(self, plan: Plan, game: Game, seed: int, runner_index: int) -> None:
        count = plan.spec.resources.envs_per_runner
        super().__init__([derive_seed(seed, index) for index in range(count)])
        self.learners: dict[str, Actor] = {}
        self.guests: dict[tuple[str, Guest], BaseActor] = {}
        # The policies that a game has asked for, and that are not among the learners.
        self.missing_policies: dict[str, PolicyDescription] = {}
        # The policies of each team, among those in self-play.
        self.teams: dict[str, set[str]] = {}
        self.opponent_pool: OpponentPool | None = None
        self._mixed_share = 1.0
        # By guest: each member's name, with its shape. Then by shape: its members and its network.
        self._members: dict[Guest, list[tuple[str, str]]] = {}
        self._shapes: dict[str, dict[str, FrozenPolicy]] = {}
        self._ensembles: dict[str, EnsembleActor] = {}
        for name, members in plan.guests.items():
            shapes = _by_shape(name, members)
            self._members[name] = [(each, shape) for shape, own in shapes.items() for each in own]
            self._shapes |= shapes
        self._plan = plan
        self._game = game
        self._seed = seed
        self._runner_index = runner_index
        self._rng = random.Random(derive_seed(seed, "seating"))
        self._bot_slots = {str(agent): bots for agent, bots in plan.bot_slots.items()}
        # By game: its matchup, the learners' agent steps since that was drawn, and whether its
        # next episode is cut off.
        self._matchups: list[Matchup | None] = [None] * count
        self._steps_in_matchup = np.zeros(count, np.int64)
        self.stagger()
        for agent in plan.assignment:
            if agent not in plan.bot_slots:
                self._register(slot_of(game, agent))

    @property
    def has_policies(self) -> bool:
        return bool(self.learners)

    def add_learner(self, policy: str, network: PolicyNetwork) -> None:
        """Add the actor for a policy's current weights."""
        with_values = self._plan.acts_with_values(policy, network.description)
        self.learners[policy] = self._actor(network, derive_seed(self._seed, policy), with_values)

    def follow(self, orders: Orders) -> None:
        """Take over the orders' exploration, snapshots and share of mixed episodes."""
        for name, actor in self.learners.items():
            actor.exploration = orders.exploration.get(name, 0.0)
        self.opponent_pool = orders.opponent_pool
        self._mixed_share = orders.env_settings.mixed_share

    def refresh(self) -> None:
        """Take note that the learners' weights have changed."""
        networks = [each.network for each in self.learners.values()]
        for actor in [*self.learners.values(), *self.guests.values()]:
            if isinstance(actor, Actor) and actor.network in networks:
                actor.forward.refresh()

    def stagger(self) -> None:
        """Let each game but one first play part of an episode, which is not logged.

        Many games that step together would otherwise all be in the same part of an episode.
        """
        is_many = self._plan.spec.resources.env_count >= STAGGERED_GAMES
        can_cut = self._game.is_arrays and not self._game.is_batch  # A batch ends its own games.
        self._is_fresh = [is_many and can_cut] * len(self.seeds)

    def new_episode(self, game: int) -> Episode:
        """Return a game's next episode, which in self-play has a current matchup."""
        episode = super().new_episode(game)
        assert episode is not None
        if self_play := self._plan.spec.self_play:
            matchup = self._matchups[game]
            # Episodes that begin together share a draw, as they may be the two sides of a match.
            is_due = self._steps_in_matchup[game] >= max(1, self_play.swap_every)
            if matchup is None or is_due or not self._is_current(matchup):
                self._matchups[game], self._steps_in_matchup[game] = self._draw_matchup(), 0
        episode.matchup = self._matchups[game]
        if self._is_fresh[game]:
            self._is_fresh[game] = False
            resources = self._plan.spec.resources
            place = game * resources.runner_count + self._runner_index - 1
            episode.max_length = self._plan.episode_length * place // resources.env_count or None
        return episode

    def count_steps(self, games: Index, decisions: np.ndarray) -> None:
        """Count the learners' decisions in these games towards their matchups."""
        self._steps_in_matchup[games] += decisions

    def meet(self, slot: Slot, description: PolicyDescription) -> PolicyDescription | None:
        if slot.policy not in self.learners:
            self.missing_policies.setdefault(slot.policy, description)
            return None
        self._register(slot)
        return self.learners[slot.policy].description

    def cast(self, episode: Episode, slots: Sequence[Slot], is_start: bool) -> list[Player]:
        """Return who fills each of these slots, which are filled together.

        Bots keep their slots. The matchup decides for the teams that do not learn, and the
        population's mix for the other slots that it covers, in its share of the episodes. At a
        start, the mix's guests then give way until there are `min_learners`.
        """
        slots, matchup = self._with_pool_members(slots), episode.matchup
        guests: dict[int, Guest] = {}
        population = self._plan.spec.population
        # Agents may join later, so the episode's seed decides.
        if population and random.Random(episode.seed).random() >= self._mixed_share:
            population = None
        # The slots that the population gave to a guest, which `min_learners` may take back.
        drawn = []
        for index, slot in enumerate(slots):
            if slot.name in self._bot_slots:
                guests[index] = BACKGROUND
            elif (
                matchup and slot.team != matchup.learning_team and slot.policy in matchup.opponents
            ):
                guests[index] = matchup.opponents[slot.policy]
            elif population and population.draws_for(slot.name):
                (guest,) = self._rng.choices(list(population.mix), list(population.mix.values()))
                if guest != LEARNER:
                    guests[index] = guest
                    drawn.append(index)
        lacking = min(len(drawn), self._plan.min_learners - (len(slots) - len(guests)))
        if is_start and lacking > 0:
            for index in self._rng.sample(drawn, lacking):
                del guests[index]
        return [
            self._guest_in(slot, guests[index])
            if index in guests
            else Player(slot.policy, self.learners[slot.policy], slot)
            for index, slot in enumerate(slots)
        ]

    def forget_old_snapshots(self, episodes: Iterable[Episode]) -> None:
        """Drop the actors of snapshots that have left the pool, and play in none of these."""
        if self.opponent_pool:
            playing = {player.actor for each in episodes for player in each.players.values()}
            chances = self.opponent_pool.chances
            self.guests = {
                (policy, guest): actor
                for (policy, guest), actor in self.guests.items()
                if not isinstance(guest, int) or guest in chances[policy] or actor in playing
            }

    def describe(self, player: Player) -> tuple[Any, ...]:
        """Return a player as plain data, for `player_of`."""
        slot = player.slot
        key: object = slot.policy
        if player.is_guest:
            key = next(key for key, actor in self.guests.items() if actor is player.actor)
        others = player.name, key, player.is_guest, player.plays_as, player.bot, player.member
        return (slot.name, slot.policy, slot.team), others

    def player_of(self, described: tuple[Any, ...]) -> Player:
        """Return the player that `describe` gave this for."""
        slot, (name, key, is_guest, *others) = described
        actor = self.guests[key] if is_guest else self.learners[key]
        return Player(name, actor, Slot(*slot), is_guest, *others)

    def save(self) -> dict[str, Any]:
        """Return how far each game's series of episodes has come, and all generators.

        A snapshot's weights are included if the next orders may lack them: the pool drops its
        oldest.
        """
        pools = self.opponent_pool.weights if self.opponent_pool else {}
        weights = {
            (policy, guest): arrays_of(actor.network)
            for (policy, guest), actor in self.guests.items()
            if isinstance(guest, int) and isinstance(actor, Actor) and guest <= min(pools[policy])
        }
        matchups = [each and dataclasses.astuple(each) for each in self._matchups]
        return {
            "series": list(
                zip(self.counts, self._steps_in_matchup.tolist(), matchups, strict=True)
            ),
            "is_fresh": list(self._is_fresh),
            "generator": self._rng.getstate(),
            "teams": {team: set(policies) for team, policies in self.teams.items()},
            "learners": {
                name: each.rng.bit_generator.state for name, each in self.learners.items()
            },
            "guests": {key: each.rng.bit_generator.state for key, each in self.guests.items()},
            "weights": weights,
        }

    def restore_series(self, saved: dict[str, Any]) -> None:
        """Go on with the games' series in a result of `save`, and create its guests' actors."""
        for game, (count, steps, matchup) in zip(
            range(len(self.seeds)), saved["series"], strict=True
        ):
            self.counts[game], self._steps_in_matchup[game] = count, steps
            self._matchups[game] = matchup and Matchup(*matchup)
        self._is_fresh = [a and b for a, b in zip(self._is_fresh, saved["is_fresh"], strict=True)]
        for policy, guest in saved["guests"]:
            weights = saved["weights"].get((policy, guest))
            self.guests[policy, guest] = self._guest_actor(policy, guest, weights)

    def restore_generators(self, saved: dict[str, Any]) -> None:
        """Go on with the rest of a result of `save`, once the games have been restored."""
        self._rng.setstate(saved["generator"])
        self.teams = saved["teams"]
        for name, state in saved["learners"].items():
            self.learners[name].rng.bit_generator.state = state
        for key, state in saved["guests"].items():
            if state:  # An idle guest needs none.
                self.guests[key].rng.bit_generator.state = state

    def _register(self, slot: Slot) -> None:
        """Note that the game has this slot, so that its team takes part in self-play."""
        if self._plan.spec.plays_itself(slot.policy):
            self.teams.setdefault(slot.team, set()).add(slot.policy)

    def _is_current(self, matchup: Matchup) -> bool:
        """Return whether a matchup is of this turn, and its snapshots are still in the pool."""
        assert self.opponent_pool is not None
        chances = self.opponent_pool.chances
        in_pool = all(pick in chances[policy] for policy, pick in matchup.opponents.items())
        return in_pool and matchup.turn == self.opponent_pool.turn

    def _draw_matchup(self) -> Matchup | None:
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

    def _with_pool_members(self, slots: Sequence[Slot]) -> list[Slot]:
        """Return the slots with a member of any pool as their policy.

        A member is drawn a second time only after all the others have been.
        """
        slots = list(slots)
        undrawn: dict[tuple[str, ...], list[str]] = {}
        for index, slot in enumerate(slots):
            if (pool := self._plan.pools.get(slot.policy)) and slot.name not in self._bot_slots:
                undrawn[pool] = undrawn.get(pool) or self._rng.sample(pool, len(pool))
                slots[index] = dataclasses.replace(slot, policy=undrawn[pool].pop())
        return slots

    def _guest_in(self, slot: Slot, guest: Guest) -> Player:
        policy = slot.policy
        population = self._plan.spec.population
        bot = population.bots.get(str(guest)) if population else None
        if slot.name in self._bot_slots:
            bot = self._rng.choice(self._bot_slots[slot.name])
        name = guest if isinstance(guest, str) else past_of(policy)
        member = None
        if len(members := self._members.get(guest, ())) > 1:
            member, guest = self._rng.choice(members)
        if guest == PAST and population and population.has(PAST):
            assert self.opponent_pool is not None
            guest = self._rng.choice(list(self.opponent_pool.weights[policy]))
        if isinstance(guest, int) and (policy, guest) not in self.guests:
            assert self.opponent_pool is not None
            # An agent can join a match whose snapshot has since left the pool.
            guest = guest if guest in self.opponent_pool.weights[policy] else None
        if (policy, guest) not in self.guests:
            self.guests[policy, guest] = self._guest_actor(policy, guest)
        return Player(name, self.guests[policy, guest], slot, is_guest=True, bot=bot, member=member)

    def _guest_actor(self, policy: str, guest: Guest, weights: Arrays | None = None) -> BaseActor:
        """Return a guest's actor. `weights` are those of a snapshot that has left the pool."""
        population = self._plan.spec.population
        if guest == BACKGROUND or (population and guest in population.bots):
            guest = IDLE
        learner = self.learners[policy]
        description, seed = learner.description, derive_seed(self._seed, policy, guest)
        device = next(learner.network.parameters()).device
        if guest is None:
            return self._actor(learner.network, seed)
        if guest == NOISY and population and NOISY not in population.guests:
            noisy = make_actor(learner.network, seed, self._game)
            noisy.exploration = population.settings_of(NOISY)["noise"]
            return noisy
        if isinstance(guest, int):
            assert self.opponent_pool is not None
            weights = weights or self.opponent_pool.weights[policy][guest]
        elif guest in (RANDOM, IDLE):
            return ScriptedActor(description, guest == IDLE, seed)
        elif population and (scripted := population.scripts.get(guest)):
            return UserScriptActor(description, str(scripted.script), scripted.args or {}, seed)
        else:
            return self._frozen_actor(policy, guest, seed, device)
        return self._actor(network_with(description, weights).to(device), seed)

    def _frozen_actor(self, policy: str, shape: str, seed: int, device: torch.device) -> BaseActor:
        """Return an actor for a guest's members of one shape."""
        first, *others = (members := self._shapes[shape]).values()
        if problem := first.mismatch(shape, policy, self.learners[policy].description):
            raise RunError(problem)
        if first.description.traits.stock:
            is_greedy = self._plan.spec.inference == "greedy"
            return actor_with(first.description, first.weights, seed, is_greedy)
        if not others:
            return self._actor(network_with(first.description, first.weights).to(device), seed)
        if shape not in self._ensembles:
            weights = {name: each.weights for name, each in members.items()}
            is_greedy = self._plan.spec.inference == "greedy"
            on = device if self._plan.path.device_games or device.type != "cpu" else None
            made = make_ensemble(first.description, weights, self._game, on, is_greedy)
            self._ensembles[shape] = made
        return self._ensembles[shape].seeded(seed)

    def _actor(self, network: PolicyNetwork, seed: int, with_values: bool = False) -> Actor:
        is_greedy = self._plan.spec.inference == "greedy"
        return make_actor(network, seed, self._game, is_greedy, with_values)


def _by_shape(
    guest: str, members: Mapping[str, FrozenPolicy]
) -> dict[str, dict[str, FrozenPolicy]]:
    """Return a guest's members in groups that can act as one. A user's network acts alone."""
    shapes: dict[str, dict[str, FrozenPolicy]] = {}
    for name, member in members.items():
        is_alone = member.description.network.users_class
        shapes.setdefault(name if is_alone else member.description.model_dump_json(), {})[name] = (
            member
        )
    return {f"{guest}/{n}" if n else guest: own for n, own in enumerate(shapes.values())}
