"""Allelopathic harvest: berries of a colour ripen faster the more of that colour are planted."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import (
    AvatarConnector,
    add_reward,
)
from envs.meltingpot.compiled.components.zapping import (
    GraduatedSanctionsMarking,
    Zapper,
)
from envs.meltingpot.compiled.config import ComponentConfig, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rng import uniform
from envs.meltingpot.compiled.rules import (
    emit,
    fire,
    is_pressed,
    player_of,
    prefab_of,
    set_state,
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
)

EATING = declare_event("eating", player_index="player", berry_color="number")
REPLANTING = declare_event(
    "replanting", player_index="player", source_berry="number", target_berry="number"
)

# Colours are counted from 1, so tables by colour have one entry more than there can be colours.
_COLOURS = 6
_BY_COLOUR = (INDEX, _COLOURS)


def _by_colour(numbers: Iterable[int]) -> list[int]:
    """Return a table by colour that has these numbers for the colours 1, 2, ..."""
    table = [NONE, *numbers]
    check_limit(len(table) - 1, _COLOURS - 1, "colours of berry")
    return table + [NONE] * (_COLOURS - len(table))


def _states(config: ComponentConfig, prefix: str) -> list[int]:
    """Return the names PREFIX_1, PREFIX_2, ... by colour."""
    return _by_colour(config.name(f"{prefix}_{colour}") for colour in range(1, _COLOURS))


class GlobalBerryTracker(Component):
    """Counts the berries of each colour, and at the start of a step finds the commonest's share."""

    scene_fields = {"berries": (np.int64, _COLOURS), "monoculture": NUMBER}
    ignored = ("numBerryTypes", "numPlayers")

    @staticmethod
    def update(world: World, scene: Piece, settings: Settings) -> None:
        most = total = 0
        for count in world.scene.berries:
            most = max(most, count)
            total += count
        world.scene.monoculture = most / total


class GlobalZapTracker(Component):
    """In Lua, this keeps statistics that nothing observes."""

    ignored = ("numBerryTypes", "numPlayers")


class GlobalMetricHolder(Component):
    """In Lua, this holds the tables of `GlobalZapTracker`."""

    ignored = ("metrics",)


class Berry(Component):
    """A plant of some colour, which is ripe or unripe."""

    settings = {"colour": Argument("colorId", "whole"), "unripe": _BY_COLOUR, "ripe": _BY_COLOUR}
    piece_fields = indices("colour")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {
            "unripe": _states(config, config.get("unripePrefix", "unripe")),
            "ripe": _states(config, config["ripePrefix"]),
        }

    @staticmethod
    def start(world: World, berry: Piece, settings: Settings) -> None:
        berry.colour = settings.colour
        world.scene.berries[berry.colour] += 1


@compiled
def _is_ripe(world: World, berry: Piece) -> bool:
    return berry.state == prefab_of(world, berry).berry.ripe[berry.colour]


class Regrowth(Component):
    """Ripens a berry by chance, once some frames have passed since it last changed."""

    settings = {
        "delay": Argument("minimumTimeToRipen", default=5),
        "base_rate": Argument("baseRate", default=2.5e-6),
        "cubic_rate": Argument("cubicRate", default=9e-6),
        "is_linear": Argument("linearGrowth", "flag", False),
    }

    @staticmethod
    def update(world: World, berry: Piece, settings: Settings) -> None:
        # The first frame, which has no `update`, does not count.
        if world.frame + 1 - max(berry.since, 1) < settings.delay:
            return
        count = world.scene.berries[berry.colour]
        chance = count * settings.base_rate
        if not settings.is_linear:
            chance += count**3 * settings.base_rate * settings.cubic_rate
        if uniform(world.rng) < chance and not _is_ripe(world, berry):
            set_state(world, berry, prefab_of(world, berry).berry.ripe[berry.colour])


class Taste(Component):
    """Says which colour a player likes best."""

    settings = {
        "favourite": Argument("mostTastyBerryId", "whole"),
        "favourite_reward": Argument("rewardMostTasty", default=2),
        "other_reward": Argument("rewardDefault", default=1),
    }


class Edible(Component):
    """Lets an avatar eat a ripe berry, which may turn the avatar grey again."""

    settings = {"turns_grey": Argument("eatingSetsColorToNewborn", "flag", False)}
    piece_fields = {"is_eaten": FLAG}

    @staticmethod
    def on_enter(world: World, berry: Piece, settings: Settings, avatar: Piece) -> None:
        if berry.is_eaten or not _is_ripe(world, berry):
            return
        berry.is_eaten = True
        taste = prefab_of(world, avatar).taste
        is_favourite = berry.colour == taste.favourite
        add_reward(world, avatar, taste.favourite_reward if is_favourite else taste.other_reward)
        set_state(world, berry, prefab_of(world, berry).berry.unripe[berry.colour])
        if settings.turns_grey:
            _maybe_turn_grey(world, avatar)
        emit(world, EATING, avatar.player, berry.colour, 0)

    @staticmethod
    def on_leave(world: World, berry: Piece, settings: Settings, avatar: Piece) -> None:
        berry.is_eaten = False


@compiled
def _maybe_turn_grey(world: World, avatar: Piece) -> None:
    zapper = prefab_of(world, avatar).color_zapper
    player = player_of(world, avatar)
    player.berries_since_planting += 1
    if zapper.fades_by_chance:
        fades = uniform(world.rng) < 1.0 - world.scene.monoculture
    else:
        fades = player.berries_since_planting >= zapper.berries_to_fade
    if fades:
        set_state(world, world.pieces[player.overlay], zapper.grey)


class ColorZapper(Component):
    """Fires a planting beam of each colour. They share one timer. The avatar stops every beam."""

    settings = {
        "cooldown": Argument("cooldownTime"),
        "length": Argument("beamLength", "whole"),
        "radius": Argument("beamRadius", "whole"),
        "berries_to_fade": Argument("crypticConsumptionThreshold", default=1),
        "fades_by_chance": Argument("stochasticallyCryptic", "flag", False),
        "hits": _BY_COLOUR,
        "controls": _BY_COLOUR,
        **indices("grey"),
    }
    player_fields = {"plant_timer": NUMBER, "cooled_in": np.int64, "berries_since_planting": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.prefab.blocks = ~0
        names = [f"fire_{colour + 1}" for colour in range(config["numColorZappers"])]
        hits = []
        for colour, name in enumerate(names, 1):
            config.add_updater(cls.plant, 140, argument=colour)
            look = sprites.filled(config["beamColors"][colour - 1])
            hits.append(config.add_beam(name, f"beam_{name}", f"Beam_{name}", look))
        return {
            "hits": _by_colour(hits),
            "controls": _by_colour(map(config.control, names)),
            "grey": config.name("avatarOverlay"),
        }

    @staticmethod
    def plant(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.plant_timer > 0:
            if player.cooled_in != world.frame:
                player.cooled_in = world.frame
                player.plant_timer -= 1
        elif settings.cooldown >= 0 and is_pressed(
            world, avatar, settings.controls[world.argument]
        ):
            player.plant_timer = settings.cooldown
            fire(world, avatar, settings.hits[world.argument], settings.length, settings.radius)


class Coloring(Component):
    """Lets a planting beam recolour an unripe berry, which gives the planter that colour too."""

    settings = {
        "always_colours_planter": Argument("anyUnripeColoringColorsAvatar", "flag", False),
        "hits": _BY_COLOUR,
        "planter": _BY_COLOUR,
    }
    piece_fields = {"hit_in": np.int32}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        hits = (config.vocabulary.hits[f"fire_{n + 1}"] for n in range(config["numColors"]))
        return {"hits": _by_colour(hits), "planter": _states(config, "coloredPlayer")}

    @staticmethod
    def on_hit(world: World, berry: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        for colour in range(1, _COLOURS):
            if hit == settings.hits[colour]:
                if berry.hit_in != world.frame and not _is_ripe(world, berry):
                    _replant(world, berry, settings, hitter, colour)
                berry.hit_in = world.frame
                return True
        return False


@compiled
def _replant(world: World, berry: Piece, settings: Settings, planter: Piece, colour: int) -> None:
    is_new = colour != berry.colour
    if is_new:
        emit(world, REPLANTING, planter.player, berry.colour, colour)
        world.scene.berries[berry.colour] -= 1
        world.scene.berries[colour] += 1
        berry.colour = colour
        set_state(world, berry, prefab_of(world, berry).berry.unripe[colour])
    if is_new or settings.always_colours_planter:
        player = player_of(world, planter)
        set_state(world, world.pieces[player.overlay], settings.planter[colour])
        player.berries_since_planting = 0


LEVEL = Level(
    [
        *(*COMMON, Zapper, AvatarConnector, GraduatedSanctionsMarking),
        *(GlobalBerryTracker, GlobalZapTracker, GlobalMetricHolder),
        *(Berry, Regrowth, Taste, Edible, ColorZapper, Coloring),
    ]
)
