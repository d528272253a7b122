"""Clean up: apples grow only while the river is clean, and cleaning it earns nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import (
    add_reward,
)
from envs.meltingpot.compiled.components.scenery import EDIBLE_CONSUMED, Animation
from envs.meltingpot.compiled.components.zapping import (
    BEAM_SETTINGS,
    Zapper,
    fire_if_cool,
)
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rng import below, uniform
from envs.meltingpot.compiled.rules import (
    append,
    at_most,
    emit,
    player_of,
    prefab_of,
    set_state,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    MAX_GROUP_SIZE,
    MAX_PLAYERS,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
    list_of,
)

PLAYER_CLEANED = declare_event("player_cleaned", player_index="player")

_FREE, _CLEANER, _CONSUMER = range(3)


class RiverMonitor(Component):
    """Keeps track of which parts of the river are clean."""

    scene_fields = {
        # The pieces that can be dirt, in the map's order, and whether each is clean.
        "river": list_of(INDEX, MAX_GROUP_SIZE),
        "is_clean": (FLAG, MAX_GROUP_SIZE),
        "clean_count": np.int64,
    }


class DirtTracker(Component):
    """Reports one part of the river to the monitor."""

    settings = {
        "dirty": Argument("activeState", "name", "dirt"),
        "clean": Argument("inactiveState", "name", "dirtWait"),
    }
    piece_fields = indices("river_index")

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        # Lua's other components have these names built in.
        config.require("activeState", "dirt")
        config.require("inactiveState", "dirtWait")

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        check_limit(len(placed), MAX_GROUP_SIZE, "cells of river")

    @staticmethod
    def start(world: World, dirt: Piece, settings: Settings) -> None:
        dirt.river_index = world.scene.river.size
        append(world.scene.river, dirt.id)
        _monitor(world, dirt, settings)

    @staticmethod
    def on_state_change(world: World, dirt: Piece, settings: Settings, old_state: int) -> None:
        _monitor(world, dirt, settings)


@compiled
def _monitor(world: World, dirt: Piece, tracker: Settings) -> None:
    scene = world.scene
    scene.clean_count -= scene.is_clean[dirt.river_index]
    scene.is_clean[dirt.river_index] = dirt.state == tracker.clean
    scene.clean_count += scene.is_clean[dirt.river_index]


class DirtSpawner(Component):
    """After a delay, dirties a random clean part of the river with a fixed chance in each step."""

    settings = {
        "probability": Argument("dirtSpawnProbability"),
        "delay": Argument("delayStartOfDirtSpawning", default=0),
    }

    @staticmethod
    def update(world: World, _: Piece, settings: Settings) -> None:
        scene = world.scene
        if world.steps <= settings.delay or uniform(world.rng) >= settings.probability:
            return
        if scene.clean_count:
            to_pass = below(world.rng, scene.clean_count)
            index = 0
            while to_pass or not scene.is_clean[index]:
                to_pass -= scene.is_clean[index]
                index += 1
            dirt = world.pieces[scene.river.items[index]]
            # Under an avatar the request waits, and further ones would only fill the queue.
            if not dirt.pending:
                set_state(world, dirt, prefab_of(world, dirt).dirt_tracker.dirty)


class AppleGrow(Component):
    """Grows an apple, with a chance that falls to zero as the share of dirt reaches a threshold."""

    settings = {
        "max_rate": Argument("maxAppleGrowthRate"),
        "depletion": Argument("thresholdDepletion"),
        "restoration": Argument("thresholdRestoration"),
        **indices("grown"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"grown": config.name("apple")}

    @staticmethod
    def update(world: World, apple: Piece, settings: Settings) -> None:
        chance = uniform(world.rng)
        if chance < settings.max_rate:  # Most draws are settled without the divisions.
            size = world.scene.river.size
            dirtiness = (size - world.scene.clean_count) / size
            health = (dirtiness - settings.depletion) / (settings.restoration - settings.depletion)
            if chance < settings.max_rate * at_most(health, 1.0):
                set_state(world, apple, settings.grown)


class Taste(Component):
    """Says what a player is rewarded for: eating, or in the role "cleaner" only cleaning."""

    settings = {"reward": Argument("rewardAmount", default=1), **indices("role")}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(None, 400)
        return {"role": ("free", "cleaner", "consumer").index(config.get("role", "free"))}


class Edible(Component):
    """Rewards the avatar that steps on the apple, according to its `Taste`."""

    settings = {
        "live": Argument("liveState", "name"),
        "eaten": Argument("waitState", "name"),
        "reward": Argument("rewardForEating"),
    }

    @staticmethod
    def on_enter(world: World, apple: Piece, settings: Settings, avatar: Piece) -> None:
        if apple.state == settings.live:
            taste = prefab_of(world, avatar).taste
            if taste.role != _CLEANER:
                add_reward(world, avatar, settings.reward if taste.role == _FREE else taste.reward)
            emit(world, EDIBLE_CONSUMED, avatar.player, 0, 0)
            set_state(world, apple, settings.eaten)


class Cleaner(Component):
    """Fires the cleaning beam."""

    settings = BEAM_SETTINGS
    player_fields = {"clean_timer": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.clean, 140)
        config.add_updater(None, 400)
        look = sprites.filled((99, 223, 242, 175))
        hit = config.add_beam("cleanHit", "beamClean", "BeamClean", look)
        return {"hit": hit, "control": config.control("fireClean")}

    @staticmethod
    def clean(world: World, avatar: Piece, settings: Settings) -> None:
        if avatar.state == prefab_of(world, avatar).avatar.alive:
            player = player_of(world, avatar)
            player.clean_timer = fire_if_cool(world, avatar, settings, player.clean_timer)


class DirtCleaning(Component):
    """Lets the cleaning beam remove the dirt, which stops the beam."""

    settings = indices("hit")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        if config.prefab.arguments_of("DirtTracker") is None:
            raise NotCompilableError("it has dirt without a DirtTracker")
        return {"hit": config.vocabulary.hits["cleanHit"]}

    @staticmethod
    def on_hit(world: World, dirt: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        tracker = prefab_of(world, dirt).dirt_tracker
        if hit != settings.hit or dirt.state != tracker.dirty:
            return False
        set_state(world, dirt, tracker.clean)
        taste = prefab_of(world, hitter).taste
        if taste.role == _CLEANER:
            add_reward(world, hitter, taste.reward)
        world.scene.has_cleaned[hitter.player] = True
        emit(world, PLAYER_CLEANED, hitter.player, 0, 0)
        return True


class GlobalData(Component):
    """Remembers who has cleaned, until the next frame's updaters have counted them."""

    scene_fields = {"has_cleaned": (FLAG, MAX_PLAYERS)}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(cls.forget, 2)

    @staticmethod
    def forget(world: World, scene: Piece, settings: Settings) -> None:
        for player in range(world.level.player_count):
            world.scene.has_cleaned[player] = False


class AllNonselfCumulants(Component):
    """Counts the other players who cleaned in the frame before. Bots' puppeteers observe this."""

    player_fields = {"others_cleaning": NUMBER}
    reports = {"num_others_who_cleaned_this_step": "others_cleaning"}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(cls.count, 4, is_unordered=True)
        config.add_updater(None, 400)

    @staticmethod
    def count(world: World, avatar: Piece, settings: Settings) -> None:
        others = 0
        for player in range(world.level.player_count):
            others += player != avatar.player and world.scene.has_cleaned[player]
        player_of(world, avatar).others_cleaning = others


LEVEL = Level(
    [
        *(*COMMON, Zapper, Animation),
        *(RiverMonitor, DirtTracker, DirtSpawner, AppleGrow, Taste, Edible),
        *(Cleaner, DirtCleaning, GlobalData, AllNonselfCumulants),
    ]
)
