"""Chooses who plays in each slot of a match's episodes."""

import functools
import itertools
import random
from collections.abc import Callable, Sequence

import numpy as np

from envs.seeding import derive_seed
from harness.data.plan import FrozenPolicy, TrainedAgent
from harness.errors import RunError
from harness.evaluation.records import Match
from harness.policy.actor import BaseActor
from harness.policy.description import PolicyDescription
from harness.policy.saved import actor_with, network_with
from harness.policy.scripted import ScriptedActor, UserScriptActor
from harness.rollout.acting import make_actor
from harness.rollout.adapters.kind import kind_of
from harness.rollout.casting import Casting
from harness.rollout.episode import Episode, Player, Slot
from harness.rollout.game import Game
from harness.rollout.stage import slot_of
from harness.spec.blocks.partners import IDLE, RANDOM
from harness.spec.section import is_reference


class MatchCasting(Casting):
    """Fills the slots from a match's sides and its scenario's bots. Call `begin` for each batch.

    Each game plays one of the batch's episodes. Only a scene with late spaces plays them all.
    """

    def __init__(
        self, match: Match, game: Game, note: Callable[[str], None], device: str = "cpu"
    ) -> None:
        super().__init__([])
        self._match = match
        self._note = note
        plan = match.plan
        self._agents = {str(agent): agent for agent in plan.assignment}
        self._teams = {slot_of(game, a).team for a in plan.assignment if a not in plan.bot_slots}
        self._spaces = dict(plan.policies)
        # By side and policy. A script has an actor for each policy whose slots it fills.
        self._actors: dict[tuple[int, str], BaseActor] = {
            (index, name): _actor_for(policy, game, match.rules.greedy, device)
            for index, side in enumerate(match.sides)
            for name, policy in (side.policies or {}).items()
        }
        self._idle = functools.cache(lambda name: ScriptedActor(self._spaces[name], True, None))
        self._candidates = functools.cache(lambda side, agent: side.candidates(agent, plan))

    def begin(self, batch: range) -> None:
        """Make the next episodes those of this batch. No earlier one has any bearing on them."""
        self._batch = batch
        self.seeds = [self._match.seed_of(number) for number in batch]
        self.counts = [0] * len(batch)
        for key, actor in self._actors.items():
            actor.rng = np.random.default_rng(derive_seed(self.seeds[0], *key))

    def new_episode(self, game: int) -> Episode | None:
        if not self.counts[game]:
            self._number = self._batch[game]
            self._turns = itertools.count(self._number)
            self._rng = random.Random(derive_seed(self.seeds[game], "seating"))
        elif not self._match.plan.has_late_spaces:
            return None
        episode = super().new_episode(game)
        assert episode is not None
        episode.max_length = self._match.rules.max_length
        return episode

    def meet(self, slot: Slot, description: PolicyDescription) -> PolicyDescription:
        self._teams.add(slot.team)
        trained = self._match.sides[0].policies or {}
        if trained and slot.policy not in trained:
            self._note(f"The run has no policy {slot.policy}, so its agents stay idle.")
        known = trained[slot.policy].description if slot.policy in trained else description
        return self._spaces.setdefault(slot.policy, known)

    def cast(self, episode: Episode, slots: Sequence[Slot], is_start: bool) -> list[Player]:
        drawn: set[tuple[int, str]] = set()
        pairs = zip(self._sides(slots), slots, strict=True)
        return [self._player(side, slot, drawn) for side, slot in pairs]

    def _sides(self, slots: Sequence[Slot]) -> list[int]:
        """Return the index of each slot's side: as the match says, by team, or half each."""
        match = self._match
        if len(match.sides) == 1:
            return [0] * len(slots)
        if match.players is not None:
            chosen = self._rng.sample(range(len(slots)), min(match.players, len(slots)))
            return [int(index not in chosen) for index in range(len(slots))]
        if (match.plan.teams or match.plan.has_late_spaces) and len(self._teams) > 1:
            ranks = sorted(self._teams | {slot.team for slot in slots})
            return [(ranks.index(slot.team) + self._number) % 2 for slot in slots]
        sides = [next(self._turns) % 2 for _ in slots]
        if len(slots) > 2:
            self._rng.shuffle(sides)
        return sides

    def _player(self, index: int, slot: Slot, drawn: set[tuple[int, str]]) -> Player:
        """Return who fills a slot. `drawn` has the (side, policy) of the earlier slots."""
        side, is_guest = self._match.sides[index], bool(index)
        if bots := self._match.plan.bot_slots.get(self._agents.get(slot.name, slot.name)):
            bot = self._rng.choice(bots)
            return Player(bot, self._idle(slot.policy), slot, is_guest=True, bot=bot)
        if side.policies is None:
            return Player(side.label, self._script(index, slot), slot, is_guest, bot=side.bot)
        policy, plays_as = slot.policy, None
        if slot.name in self._agents:
            trained = self._draw(index, slot, drawn)
            policy, plays_as = trained.policy, str(trained.agent)
        elif is_guest:
            kind = kind_of(side.plan.spec.env)
            policy = str(kind.policy_for_slot(side.plan, slot.name, slot.team))
        if policy in side.policies:
            return Player(policy, self._actors[index, policy], slot, is_guest, plays_as)
        if is_guest or not self._match.plan.has_late_spaces:
            raise RunError(f"One of the runs has no policy for {slot.name}. Leave that run out.")
        return Player(IDLE, self._idle(slot.policy), slot)

    def _draw(self, index: int, slot: Slot, drawn: set[tuple[int, str]]) -> TrainedAgent:
        """Draw the trained agent for a slot.

        A scenario draws by role and with replacement, as Melting Pot does. Elsewhere a policy plays
        a second slot only if no other can, as in training.
        """
        side, agent = self._match.sides[index], self._agents[slot.name]
        if self._match.scenario:
            role = self._match.plan.roles[agent]
            return self._rng.choice([each for each in side.cast or () if each.role == role])
        every: list[TrainedAgent] = self._candidates(side, agent)
        trained = self._rng.choice([e for e in every if (index, e.policy) not in drawn] or every)
        drawn.add((index, trained.policy))
        return trained

    def _script(self, index: int, slot: Slot) -> BaseActor:
        """Return the actor of a side that is a script. A bot's is idle."""
        if (key := (index, slot.policy)) not in self._actors:
            script, spaces = self._match.sides[index].label, self._spaces[slot.policy]
            seed = derive_seed(self.seeds[0], *key)
            self._actors[key] = (
                UserScriptActor(spaces, script, {}, seed)
                if is_reference(script)
                else ScriptedActor(spaces, script != RANDOM, seed)
            )
        return self._actors[key]


def _actor_for(policy: FrozenPolicy, game: Game, is_greedy: bool, device: str) -> BaseActor:
    if policy.description.traits.stock:
        return actor_with(policy.description, policy.weights, 0, is_greedy)
    network = network_with(policy.description, policy.weights).to(device)
    return make_actor(network, 0, game, is_greedy)
