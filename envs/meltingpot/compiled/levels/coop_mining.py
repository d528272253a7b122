"""Cooperative mining: one player can mine iron, but gold needs two within a few frames."""

import struct
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import add_reward, avatar_argument
from envs.meltingpot.compiled.components.zapping import BEAM_SETTINGS
from envs.meltingpot.compiled.config import ComponentConfig, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    fire,
    is_pressed,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    sleep,
    wake,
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

MINING = declare_event("mining", player="player", ore_type="number")
EXTRACTION = declare_event("extraction", player="player", ore_type="number")
PAIR = declare_event("extraction_pair", player_a="player", player_b="player", ore_type="number")

_BEAM_COLOUR = (255, 202, 202)
_MAX_KINDS = 4
_MAX_MINERS = 2
# `miners` is how many it needs, which is also its type in events and rewards.
_KIND = record(indices("raw", "partial", "waiting", "miners"), {"window": NUMBER})


class FixedRateRegrow(Component):
    """Lets each kind of ore appear by chance, unless an avatar stands there."""

    settings = {"live": (INDEX, _MAX_KINDS), **indices("avatar_layer")}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        live = np.zeros(_MAX_KINDS, INDEX)
        for kind, rate in enumerate(config["liveRates"]):
            live[kind] = config.name(config["liveStates"][kind])
            config.add_updater(
                cls.regrow, 200, state=config["waitState"], probability=rate, argument=kind
            )
        return {"live": live, "avatar_layer": config.vocabulary.layers["upperPhysical"]}

    @staticmethod
    def regrow(world: World, ore: Piece, settings: Settings) -> None:
        if piece_at(world, ore.x, ore.y, settings.avatar_layer) == NONE:
            set_state(world, ore, settings.live[world.argument])


class Ore(Component):
    """Pays its miners once enough have hit it in time. An object has one for each kind of ore."""

    is_repeatable = True
    settings = {"kinds": (_KIND, _MAX_KINDS), **indices("count")}
    # By kind: the frames that remain for mining, and 1 + the player who has begun, or 0.
    piece_fields = {"countdown": (NUMBER, _MAX_KINDS), "first_miner": (INDEX, _MAX_KINDS)}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        check_limit(config["minNumMiners"], _MAX_MINERS, "miners for one ore")
        empty = {"kinds": np.zeros(_MAX_KINDS, _KIND), "count": 0}
        earlier = config.prefab.settings.get(cls, empty)
        states = [config.name(config[key]) for key in ("rawState", "partialState", "waitState")]
        earlier["kinds"][earlier["count"]] = *states, config["minNumMiners"], config["miningWindow"]
        return earlier | {"count": earlier["count"] + 1}

    @staticmethod
    def update(world: World, ore: Piece, settings: Settings) -> None:
        is_being_mined = False
        for index in range(settings.count):
            ore.countdown[index] -= 1
            is_being_mined |= ore.countdown[index] > 0
            if ore.countdown[index] == 0:
                _abandon(world, ore, settings, index)
        if not is_being_mined:
            sleep(world, ore)

    @staticmethod
    def on_hit(world: World, ore: Piece, settings: Settings, miner: Piece, hit: int) -> bool:
        is_blocked = False
        for index in range(settings.count):
            kind = settings.kinds[index]
            if ore.state == kind.raw or ore.state == kind.partial:
                _mine(world, ore, settings, index, miner)
                is_blocked = True
        return is_blocked


@compiled
def _abandon(world: World, ore: Piece, settings: Settings, index: int) -> None:
    ore.first_miner[index] = ore.countdown[index] = 0
    if ore.state != settings.kinds[index].waiting:
        set_state(world, ore, settings.kinds[index].raw)


@compiled
def _mine(world: World, ore: Piece, settings: Settings, index: int, miner: Piece) -> None:
    kind = settings.kinds[index]
    ore.countdown[index] = kind.window
    wake(world, ore)
    set_state(world, ore, kind.partial)
    add_reward(world, miner, prefab_of(world, miner).mine_beam.for_mining[kind.miners - 1])
    emit(world, MINING, miner.player, kind.miners, 0)
    if kind.miners == 1:
        _extract(world, miner, 1)
    elif ore.first_miner[index] == 0 or ore.first_miner[index] == 1 + miner.player:
        ore.first_miner[index] = 1 + miner.player
        return
    else:
        first = avatar_of(world, ore.first_miner[index] - 1)
        if first.player > 1:
            is_swapped = prefab_of(world, first).mine_beam.is_listed_second
        else:
            is_swapped = miner.player < first.player
        one, other = (miner, first) if is_swapped else (first, miner)
        _extract(world, one, 2)
        emit(world, PAIR, one.player, other.player, 2)
        _extract(world, other, 2)
        emit(world, PAIR, other.player, one.player, 2)
    _abandon(world, ore, settings, index)
    set_state(world, ore, kind.waiting)


@compiled
def _extract(world: World, miner: Piece, ore_type: int) -> None:
    add_reward(world, miner, prefab_of(world, miner).mine_beam.for_extracting[ore_type - 1])
    emit(world, EXTRACTION, miner.player, ore_type, 0)


class MineBeam(Component):
    """Fires the mining beam, and says what mining pays its player."""

    settings = {
        **BEAM_SETTINGS,
        **dict.fromkeys(["for_mining", "for_extracting"], (NUMBER, _MAX_MINERS)),
        "is_listed_second": FLAG,
    }
    player_fields = {"mine_timer": NUMBER}
    reports = {"readyToShoot": "ready_to_shoot"}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        role = config["agentRole"]
        return {
            "hit": config.add_beam("mine", "beamMine", "beamMine", sprites.filled(_BEAM_COLOUR)),
            "control": config.control("mine"),
            "for_mining": config["roleRewardForMining"][role],
            "for_extracting": config["roleRewardForExtracting"][role],
            "is_listed_second": _luajit_hash(avatar_argument(config, "index")) & 1,
        }

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.mine_timer > 0:
            player.mine_timer -= 1
        if (
            is_pressed(world, avatar, settings.control)
            and player.mine_timer / settings.cooldown <= 0
        ):
            player.mine_timer = settings.cooldown
            fire(world, avatar, settings.hit, settings.length, settings.radius)

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.ready_to_shoot = 1 - player.mine_timer / settings.cooldown


def _luajit_hash(number: int) -> int:
    """Return the hash with which LuaJIT on x86 places a whole number in a table.

    It decides the order of two miners' events, unless the first of them is player 1 or 2.
    """

    def rotated(bits: int, count: int) -> int:
        bits %= 2**32
        return (bits << count | bits >> (32 - count)) % 2**32

    doubled = 2 * int.from_bytes(struct.pack(">d", number)[:4])
    mixed = doubled - rotated(doubled, 14)
    return ((rotated(doubled, 19) ^ mixed) - rotated(mixed, 13)) % 2**32


class MiningTracker(Component):
    """Keeps counts for debugging, which no observation shows."""

    ignored = ("numPlayers", "numOreTypes")


LEVEL = Level([*COMMON, FixedRateRegrow, Ore, MineBeam, MiningTracker])
