"""Externality mushrooms: a mushroom's colour decides who is rewarded, and what grows next."""

import math
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled.binomial import binomial
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import add_reward, freeze
from envs.meltingpot.compiled.components.zapping import GraduatedSanctionsMarking, Zapper
from envs.meltingpot.compiled.config import ComponentConfig, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rng import below, sample, uniform
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    items,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    sleep,
    state_of,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    NONE,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
    record,
)

EATING = declare_event("eating_mushroom", player_index="player", mushroom_type="name")

# The states of red, green, blue and orange mushrooms.
_KINDS = (
    *("fullInternalityZeroExternality", "halfInternalityHalfExternality"),
    *("zeroInternalityFullExternality", "negativeInternalityNegativeExternality"),
)
_RED, _, _BLUE, _ = range(len(_KINDS))
_GONE = "wait"
# Each spore can queue a change for every kind.
_MAX_SPORES = 16
# What eating one kind does. `destroys` is a group.
_MEAL = record(
    indices("kind", "spores", "destroys"),
    dict.fromkeys(["own_reward", "others_reward", "digestion", "share_destroyed"], NUMBER),
)


def _gone(config: ComponentConfig) -> dict[str, Any]:
    """Return the setting for the state of an empty cell, whose name Lua takes for granted."""
    config.require("waitState", _GONE)
    return {"gone": config.name(_GONE)}


class MushroomRegrowth(Component):
    """Lets the spores of an eaten mushroom grow in empty cells, which are called its beds here."""

    settings = {
        "fewest_beds": Argument("minPotentialMushrooms", default=10),
        # By the kind that was eaten, and the kind that may grow.
        "chances": (NUMBER, (len(_KINDS), len(_KINDS))),
        "states": (INDEX, len(_KINDS)),
        **indices("avatar_layer"),
    }
    # Lua counts beds by their changes, and so takes one off for each mushroom at the start.
    scene_fields = {"beds": np.int64, "counted_beds": np.int64}
    piece_fields = {"is_bed": FLAG}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        chances = np.full((len(_KINDS), len(_KINDS)), np.nan)
        for eaten, row in config["mushroomsToProbabilities"].items():
            for grown, chance in row.items():
                chances[_KINDS.index(eaten), _KINDS.index(grown)] = chance
        return {
            "chances": chances,
            "states": [config.name(kind) for kind in _KINDS],
            "avatar_layer": config.vocabulary.layers["upperPhysical"],
        }


@compiled
def _release_spore(world: World, eaten: int) -> None:
    scene = world.scene
    settings = prefab_of(world, world.pieces[0]).mushroom_regrowth
    if scene.counted_beds < settings.fewest_beds:
        return
    for kind in items(world.key_order):
        chance = settings.chances[eaten, kind]
        # NaN stands for a kind that the config leaves out, for which nothing is drawn.
        if not math.isnan(chance) and uniform(world.rng) < chance and scene.beds:
            to_pass = below(world.rng, scene.beds)
            index = 0
            while to_pass or not world.pieces[index].is_bed:
                to_pass -= world.pieces[index].is_bed
                index += 1
            bed = world.pieces[index]
            if piece_at(world, bed.x, bed.y, settings.avatar_layer) == NONE:
                set_state(world, bed, settings.states[kind])


class MushroomGrowable(Component):
    """Makes a mushroom's cell a bed in the frame after it has gone, and ends that once it grows."""

    settings = indices("gone")
    piece_fields = {"has_gone": FLAG, "has_changed": FLAG}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        # Lua reports changes here, before any other rule of the frame. So `update` can do it.
        config.add_updater(None, 500)
        return _gone(config)

    @staticmethod
    def start(world: World, mushroom: Piece, settings: Settings) -> None:
        _note_change(mushroom, settings)
        _report_change(world, mushroom)

    @staticmethod
    def on_state_change(world: World, mushroom: Piece, settings: Settings, old_state: int) -> None:
        _note_change(mushroom, settings)

    @staticmethod
    def update(world: World, mushroom: Piece, settings: Settings) -> None:
        if mushroom.has_changed:
            _report_change(world, mushroom)
        sleep(world, mushroom)


@compiled
def _note_change(mushroom: Piece, settings: Settings) -> None:
    mushroom.has_changed = True
    mushroom.has_gone |= mushroom.state == settings.gone


@compiled
def _report_change(world: World, mushroom: Piece) -> None:
    world.scene.counted_beds += 1 if mushroom.has_gone else -1
    world.scene.beds -= mushroom.is_bed
    mushroom.is_bed = mushroom.has_gone
    world.scene.beds += mushroom.is_bed
    mushroom.has_changed = mushroom.has_gone = False


class MushroomEating(Component):
    """Rewards players when one steps on the mushroom, who then stands still to digest it."""

    settings = {**indices("gone"), "meals": (_MEAL, 1 + len(_KINDS))}
    # The place of its meal, or 0.
    state_fields = indices("meal")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        players = config.vocabulary.player_count
        meals = np.zeros(1 + len(_KINDS), _MEAL)
        keys = "totalReward", "numSporesReleasedWhenEaten", "digestionTimes", "destroyOnEating"
        rewards, spores, digestions, harms = (config[key] for key in keys)
        for state in set(config["liveStates"]) - {_GONE}:
            kind = _KINDS.index(state)
            config.prefab.states[state]["meal"] = 1 + kind
            meal = meals[1 + kind]
            check_limit(spores[state], _MAX_SPORES, "spores in a mushroom")
            meal["kind"], meal["spores"] = kind, max(int(spores[state]), 0)
            meal["digestion"] = digestions[state]
            sharers = {_RED: 1, _BLUE: max(players - 1, 1)}.get(kind, players)
            meal["own_reward"] = 0 if kind == _BLUE else rewards[state] / sharers
            meal["others_reward"] = 0 if kind == _RED else rewards[state] / sharers
            if state in harms:
                meal["destroys"] = config.vocabulary.groups[harms[state]["typeToDestroy"]]
                meal["share_destroyed"] = harms[state]["percentToDestroy"]
        return {**_gone(config), "meals": meals}

    @staticmethod
    def on_enter(world: World, mushroom: Piece, settings: Settings, eater: Piece) -> None:
        if not state_of(world, mushroom).meal:
            return
        meal = settings.meals[state_of(world, mushroom).meal]
        emit(world, EATING, eater.player, mushroom.state, 0)
        for player in range(world.level.player_count):
            reward = meal.own_reward if player == eater.player else meal.others_reward
            add_reward(world, avatar_of(world, player), reward)
        for _ in range(meal.spores):
            _release_spore(world, meal.kind)
        if meal.share_destroyed > 0:
            victims = items(world.groups[meal.destroys])
            count = len(victims)
            if meal.share_destroyed < 1:
                count = binomial(world.rng, count, meal.share_destroyed)
            sample(world.rng, victims, count)
            for victim in victims[:count]:
                set_state(world, world.pieces[victim], settings.gone)
        freeze(player_of(world, eater), meal.digestion)
        set_state(world, mushroom, settings.gone)


class Destroyable(Component):
    """Lets enough zaps destroy a mushroom. Until then it stops the beam."""

    settings = {"health": Argument("initialHealth"), **indices("gone")}
    piece_fields = {"damage": np.int32}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return _gone(config)

    @staticmethod
    def on_hit(world: World, mushroom: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        mushroom.damage += 1
        if mushroom.damage != settings.health:
            return True
        mushroom.damage = 0
        set_state(world, mushroom, settings.gone)
        return False


class Perishable(Component):
    """Removes a mushroom when it has reached its kind's age."""

    settings = indices("gone")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        delays = config["delayPerState"]
        states = tuple(sorted(delays))
        for state in states:
            config.add_updater(
                cls.perish,
                3,
                state=state,
                start_frame=delays[state],
                is_unordered=True,
                among=states,
            )
        return _gone(config)

    @staticmethod
    def perish(world: World, mushroom: Piece, settings: Settings) -> None:
        set_state(world, mushroom, settings.gone)


class Cumulants(Component):
    """Notes what a player has eaten or destroyed, which only Melting Pot's debug mode shows."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(None, 900)


LEVEL = Level(
    [
        *COMMON,
        *(Zapper, GraduatedSanctionsMarking, Cumulants, MushroomRegrowth),
        *(MushroomEating, MushroomGrowable, Destroyable, Perishable),
    ],
    keys=_KINDS,
)
