"""How predators eat other avatars, and how a group of prey fends them off."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import add_reward, avatar_argument, freeze, respawn
from envs.meltingpot.compiled.components.stamina import RED, band_of, spend_stamina
from envs.meltingpot.compiled.config import ComponentConfig, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.queries import FOUND, MAX_RADIUS, put_in_order_of_growth, query_disc
from envs.meltingpot.compiled.rules import (
    emit,
    fire,
    is_pressed,
    items,
    player_of,
    prefab_of,
    set_state,
)
from envs.meltingpot.compiled.world import FLAG, NONE, NUMBER, Piece, Settings, World, indices

PREY_CONSUMED = declare_event(
    "prey_consumed", predator_player_index="player", prey_player_index="player"
)
PREDATOR_CONSUMED = declare_event(
    "predator_consumed", eater_player_index="player", eaten_player_index="player"
)

# The places in a player's `countdowns`: of its raised arms, and of the acorn that it eats.
ARMS, MEAL = range(2)
_STAMINA_TO_EAT_A_PREDATOR = 4.0


class Role(Component):
    """Says whether an avatar is a predator or prey."""

    settings = {"is_predator": Argument("isPredator", "flag")}


@compiled
def is_predator(world: World, avatar: Piece) -> bool:
    """Return whether an avatar is a predator."""
    return prefab_of(world, avatar).role.is_predator


class PredatorInteractBeam(Component):
    """Bites into the next cell. After a catch, it goes on biting for some frames."""

    settings = indices("hit", "control")
    player_fields = {"bites_left": NUMBER}
    ignored = ("cooldownTime",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.bite, 140)
        look = sprites.from_text(config["shapes"][0], config["palettes"][0], rotates=False)
        hit = config.add_beam("predator", "predator", "predator", look, is_touch=True)
        return {"hit": hit, "control": config.control("interact")}

    @staticmethod
    def bite(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.bites_left > 0 or is_pressed(world, avatar, settings.control):
            fire(world, avatar, settings.hit, 1, 0)
        player.bites_left -= 1


class AvatarEdible(Component):
    """Is eaten when it is bitten, unless it is prey and more prey than predators stand around."""

    settings = {
        "radius": Argument("groupRadius", "whole", 2),
        "frames_to_eat": Argument("framesToDisplayBeingEaten", default=5),
        "reward": Argument("predatorRewardForEating", default=1),
    }
    scene_fields = {"bystanders": FOUND}
    player_fields = {"is_eaten": FLAG, "is_eating": FLAG, "countdowns": (NUMBER, 2)}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        check_limit(config.get("groupRadius", 2), MAX_RADIUS, "cells as the radius of a group")

    @staticmethod
    def on_hit(world: World, avatar: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        eater = player_of(world, hitter)
        if is_predator(world, avatar):
            spend_stamina(eater, _STAMINA_TO_EAT_A_PREDATOR)
            emit(world, PREDATOR_CONSUMED, hitter.player, avatar.player, 0)
        elif _is_defended(world, avatar, settings.radius):
            return False
        else:
            eater.bites_left = settings.frames_to_eat - 1
            freeze(eater, settings.frames_to_eat)
            add_reward(world, hitter, settings.reward)
            emit(world, PREY_CONSUMED, hitter.player, avatar.player, 0)
        set_state(world, avatar, prefab_of(world, avatar).avatar.waiting)
        player_of(world, avatar).is_eaten = True
        return False


@compiled
def _is_defended(world: World, prey: Piece, radius: int) -> bool:
    """Return whether the prey around one outnumber the predators. If so, they raise their arms."""
    bystanders = world.scene.bystanders
    query_disc(world, bystanders, prey.layer, prey.x, prey.y, radius)
    lead = 0
    for each in items(bystanders):
        if _takes_part(world, world.pieces[each]):
            lead += -1 if is_predator(world, world.pieces[each]) else 1
    if lead <= 0:
        return False
    for each in items(bystanders):
        other = world.pieces[each]
        if _takes_part(world, other) and not is_predator(world, other):
            arms = prefab_of(world, other).avatar_animation
            begin_countdown(world, other, ARMS, arms.raised, arms.frames)
    return True


@compiled
def _takes_part(world: World, piece: Piece) -> bool:
    """Return whether a piece is an avatar that is neither exhausted nor busy with an acorn."""
    if piece.player == NONE or band_of(world, piece) == RED:
        return False
    return not player_of(world, piece).is_eating


@compiled
def take_pose(world: World, avatar: Piece, state: int, reward: float) -> bool:
    """Put an avatar in a state and reward it, unless it has been eaten. Return whether it was."""
    if player_of(world, avatar).is_eaten:
        return False
    set_state(world, avatar, state)
    add_reward(world, avatar, reward)
    return True


@compiled
def begin_countdown(world: World, avatar: Piece, which: int, state: int, frames: float) -> None:
    """Start the animation of an avatar's `ARMS` or of its `MEAL`, with this state."""
    if take_pose(world, avatar, state, 0.0):
        player_of(world, avatar).countdowns[which] = frames


class AvatarAnimation(Component):
    """Lowers the arms of prey some frames after it has raised them."""

    settings = {
        "frames": Argument("framesToRaiseArms", default=5),
        "raised": Argument("upState", "name"),
        "lowered": Argument("downState", "name"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(cls.lower_arms, 295)

    @staticmethod
    def lower_arms(world: World, avatar: Piece, settings: Settings) -> None:
        countdowns = player_of(world, avatar).countdowns
        if countdowns[ARMS] == 1:
            take_pose(world, avatar, settings.lowered, 0.0)
        countdowns[ARMS] -= 1


class AvatarRespawn(Component):
    """Brings an avatar back some frames after it was eaten."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        waiting, delay = avatar_argument(config, "waitState"), config["framesTillRespawn"]
        config.add_updater(cls.come_back, 135, state=waiting, start_frame=delay)

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        # At the edge of the map, the order in which its bars come back decides where they end up.
        if world.steps == 1:
            put_in_order_of_growth(world, world.scene.bystanders, player_of(world, avatar).attached)

    @staticmethod
    def come_back(world: World, avatar: Piece, settings: Settings) -> None:
        respawn(world, avatar)
        player_of(world, avatar).is_eaten = False


HUNTING = (Role, PredatorInteractBeam, AvatarEdible, AvatarAnimation, AvatarRespawn)
