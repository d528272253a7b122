"""The beam with which players zap each other, and the sanctions that repeated zaps bring."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import (
    add_reward,
    attach,
    avatar_argument,
    freeze,
    respawn,
)
from envs.meltingpot.compiled.config import ComponentConfig, check_one_each
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rules import (
    at_least,
    avatar_of,
    emit,
    fire,
    is_alive,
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
    Player,
    Settings,
    World,
    indices,
    record,
)

ZAP = declare_event("zap", source="player", target="player")
SANCTIONING = declare_event("sanctioning", source="player", target="player")
REMOVAL = declare_event("removal_due_to_sanctioning", source="player", target="player")
SET_LEVEL = declare_event("set_sanctioning_level", player_index="player", level="number")

ZAP_COLOUR = (252, 252, 106)
# The settings of a component that fires a beam. `register` supplies `hit` and `control`.
BEAM_SETTINGS = {
    "cooldown": Argument("cooldownTime"),
    "length": Argument("beamLength", "whole"),
    "radius": Argument("beamRadius", "whole"),
    **indices("hit", "control"),
}
_MAX_SANCTIONS = 8


@compiled
def fire_if_cool(world: World, avatar: Piece, beam: Settings, timer: float) -> float:
    """Let a beam cool for a frame, or fire it if it is cool and wanted. Return its new timer."""
    if beam.cooldown < 0:
        return timer
    if timer > 0:
        return timer - 1
    if not is_pressed(world, avatar, beam.control):
        return timer
    fire(world, avatar, beam.hit, beam.length, beam.radius)
    return beam.cooldown


class Zapper(Component):
    """Fires a beam that takes other avatars out of play for a while."""

    settings = {
        **BEAM_SETTINGS,
        "penalty": Argument("penaltyForBeingZapped"),
        "reward": Argument("rewardForZapping"),
        "removes": Argument("removeHitPlayer", "flag", True),
    }
    player_fields = {"zap_timer": NUMBER, "is_disarmed": FLAG, "frames_disarmed": NUMBER}
    reports = {"readyToShoot": "ready_to_shoot"}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        look = sprites.filled(config.get("beamColor", ZAP_COLOUR))
        config.add_updater(cls.zap, 140)
        waiting = avatar_argument(config, "waitState")
        config.add_updater(
            cls.come_back, 135, state=waiting, start_frame=config["framesTillRespawn"]
        )
        hit = config.add_beam("zapHit", "beamZap", "BeamZap", look)
        return {"hit": hit, "control": config.control("fireZap")}

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.is_disarmed:
            player.zap_timer = settings.cooldown + 1
        if player.frames_disarmed == 1:
            player.is_disarmed = False
        player.frames_disarmed = max(player.frames_disarmed - 1, 0)

    @staticmethod
    def zap(world: World, avatar: Piece, settings: Settings) -> None:
        if is_alive(world, avatar):
            player = player_of(world, avatar)
            player.zap_timer = fire_if_cool(world, avatar, settings, player.zap_timer)

    @staticmethod
    def come_back(world: World, avatar: Piece, settings: Settings) -> None:
        respawn(world, avatar)

    @staticmethod
    def on_hit(world: World, avatar: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        if hit != settings.hit:
            return False
        emit(world, ZAP, hitter.player, avatar.player, 0)
        add_reward(world, avatar, settings.penalty)
        add_reward(world, hitter, settings.reward)
        if settings.removes:
            set_state(world, avatar, prefab_of(world, avatar).avatar.waiting)
        return True

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        coolness = at_least(1 - player.zap_timer / settings.cooldown, 0.0)
        player.ready_to_shoot = coolness if is_alive(world, avatar) else 0


_SANCTION = record(
    indices("state", "increment"),
    dict.fromkeys(["source_reward", "target_reward", "freeze"], NUMBER),
    {"removes": FLAG},
)


class GraduatedSanctionsMarking(Component):
    """A mark on an avatar that shows its level of sanction. Each zap brings the level's penalty."""

    settings = {
        "player": Argument("playerIndex", "player"),
        "waiting": Argument("waitState", "name"),
        "first_level": Argument("initialLevel", "whole", 1),
        "recovery_time": Argument("recoveryTime", default=False),
        **indices("hit", "top_level"),
        # By level, counted from 1.
        "sanctions": (_SANCTION, 1 + _MAX_SANCTIONS),
    }
    player_fields = {"sanction_level": INDEX, "frames_sanctioned": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.recover, 3)
        sanctions = np.zeros(1 + _MAX_SANCTIONS, _SANCTION)
        for level, logic in enumerate(config["hitLogic"], 1):
            sanctions[level] = (
                *(config.name(f"level_{level}"), logic["levelIncrement"]),
                *(logic["sourceReward"], logic["targetReward"]),
                *(logic.get("freeze", NONE), logic.get("remove", False)),
            )
        hit = config.vocabulary.hits[config["hitName"]]
        return {"hit": hit, "top_level": len(config["hitLogic"]), "sanctions": sanctions}

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        if placed:
            check_one_each(
                (each["player"] for each in placed), players, "mark of sanctions for each player"
            )

    @staticmethod
    def post_start(world: World, mark: Piece, settings: Settings) -> None:
        world.players[settings.player].sanction_level = settings.first_level
        attach(world, mark, settings.player, _announce_level(world, settings))

    @staticmethod
    def on_avatar_change(world: World, mark: Piece, settings: Settings, is_back: bool) -> None:
        if is_back:
            attach(world, mark, settings.player, _announce_level(world, settings))
        else:
            set_state(world, mark, settings.waiting)

    @staticmethod
    def on_hit(world: World, mark: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        if hit != settings.hit:
            return False
        avatar = avatar_of(world, settings.player)
        player = player_of(world, avatar)
        sanction = settings.sanctions[player.sanction_level]
        add_reward(world, hitter, sanction.source_reward)
        add_reward(world, avatar, sanction.target_reward)
        player.sanction_level += sanction.increment
        if not 1 <= player.sanction_level <= settings.top_level:
            raise RuntimeError("A sanction's levelIncrement leads to a level that does not exist.")
        if sanction.removes:
            player.frames_until_removal = 1
            _immobilise(player, 1.0)
            emit(world, REMOVAL, hitter.player, avatar.player, 0)
        else:
            set_state(world, mark, _announce_level(world, settings))
            if sanction.freeze != NONE:
                _immobilise(player, sanction.freeze)
        player.frames_sanctioned = 0
        emit(world, SANCTIONING, hitter.player, avatar.player, 0)
        return False

    @staticmethod
    def recover(world: World, mark: Piece, settings: Settings) -> None:
        avatar = avatar_of(world, settings.player)
        player = player_of(world, avatar)
        if player.sanction_level != settings.first_level and is_alive(world, avatar):
            player.frames_sanctioned += 1
            if player.frames_sanctioned == settings.recovery_time:
                player.sanction_level = settings.first_level
                player.frames_sanctioned = 0
                set_state(world, mark, _announce_level(world, settings))


@compiled
def _announce_level(world: World, settings: Settings) -> int:
    """Log the level that a mark is about to show, and return the state that shows it."""
    level = world.players[settings.player].sanction_level
    emit(world, SET_LEVEL, settings.player, level, 0)
    return settings.sanctions[level].state


@compiled
def _immobilise(player: Player, frames: float) -> None:
    freeze(player, frames)
    player.is_disarmed = True
    player.frames_disarmed = frames
