"""Commons harvest: apples regrow faster among other apples, and a bare patch never recovers."""

import math
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import (
    add_reward,
)
from envs.meltingpot.compiled.components.scenery import Edible
from envs.meltingpot.compiled.components.zapping import (
    Zapper,
)
from envs.meltingpot.compiled.config import ComponentConfig, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rules import (
    emit,
    piece_at,
    prefab_of,
    set_state,
    show_state,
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
)

_MAX_NEIGHBOURS = 31
_MAX_ROLES = 4


class Neighborhoods(Component):
    """In Lua, this holds the counts that each `DensityRegrow` here keeps for itself."""


class DensityRegrow(Component):
    """Regrows an eaten apple, with a chance that depends on the apples within a radius.

    An eaten apple has a state for each number of neighbours, and each has an updater.
    """

    settings = {
        "live": Argument("liveState", "name"),
        "radius": Argument("radius", "whole"),
        "grows_under_avatars": Argument("canRegrowIfOccupied", "flag", True),
        "waiting": (INDEX, _MAX_NEIGHBOURS),
        **indices("eaten_layer", "live_layer", "avatar_layer", "ground_layer", "grass", "bare"),
    }
    piece_fields = indices("neighbours", "ground")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.require("waitState", "appleWait")
        chances = config["regrowthProbabilities"]
        counts = range(math.floor(math.pi * config["radius"] ** 2 + 1) + 1)
        check_limit(len(counts), _MAX_NEIGHBOURS, "neighbours for an apple")
        waiting = np.full(_MAX_NEIGHBOURS, NONE)
        for count in counts:
            state = f"appleWait_{count}"
            waiting[count] = config.name(state)
            chance = chances[min(count, len(chances) - 1)]
            config.add_updater(
                cls.sprout, 10, state=state, group=f"waits_{count}", probability=chance
            )
        layers = config.vocabulary.layers
        return {
            "waiting": waiting,
            "eaten_layer": layers["logic"],
            "live_layer": layers["lowerPhysical"],
            "avatar_layer": layers["upperPhysical"],
            "ground_layer": layers["background"],
            "grass": config.name("grass"),
            "bare": config.name("dessicated"),
        }

    @staticmethod
    def post_start(world: World, apple: Piece, settings: Settings) -> None:
        _tell_neighbours(world, apple, settings, 1)
        apple.ground = piece_at(world, apple.x, apple.y, settings.ground_layer)

    @staticmethod
    def update(world: World, apple: Piece, settings: Settings) -> None:
        if apple.layer == settings.eaten_layer:
            show_state(world, apple, settings.waiting[apple.neighbours])
            look = settings.grass if apple.neighbours else settings.bare
            show_state(world, world.pieces[apple.ground], look)
        if not (apple.pending or world.pieces[apple.ground].pending):
            sleep(world, apple)

    @staticmethod
    def sprout(world: World, apple: Piece, settings: Settings) -> None:
        is_free = piece_at(world, apple.x, apple.y, settings.avatar_layer) == NONE
        if is_free or settings.grows_under_avatars:
            set_state(world, apple, settings.live)

    @staticmethod
    def on_state_change(world: World, apple: Piece, settings: Settings, old_state: int) -> None:
        if apple.state == settings.live:
            _tell_neighbours(world, apple, settings, 1)
        elif old_state == settings.live:
            apple.neighbours = _tell_neighbours(world, apple, settings, -1)


@compiled
def _tell_neighbours(world: World, apple: Piece, settings: Settings, change: int) -> int:
    """Change the counts of the eaten apples around this one, and return the live ones' number."""
    radius = settings.radius
    live = 0
    for y in range(apple.y - radius, apple.y + radius + 1):
        for x in range(apple.x - radius, apple.x + radius + 1):
            if (x - apple.x) ** 2 + (y - apple.y) ** 2 <= radius**2:
                live += piece_at(world, x, y, settings.live_layer) != NONE
                eaten = piece_at(world, x, y, settings.eaten_layer)
                if eaten != NONE and eaten != apple.id:
                    world.pieces[eaten].neighbours += change
                    wake(world, world.pieces[eaten])
    return live


class Role(Component):
    """Gives an avatar a role, by which tiles reward it."""

    settings = {"role": Argument("role", "name"), "is_given": FLAG}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"is_given": True}


ROLE_TILE = declare_event("triggered_role_based_reward_tile", player_index="player", role="name")


class RoleBasedRewardTile(Component):
    """Rewards or punishes the avatars of some roles for stepping on it."""

    settings = {"roles": (INDEX, _MAX_ROLES), "rewards": (NUMBER, _MAX_ROLES)}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.require("avatarRoleComponent", "Role")
        config.require("getRoleFunction", "getRole")
        rewards = config["rolesToRewards"]
        unused = [NONE] * (_MAX_ROLES - len(rewards))
        return {
            "roles": [*map(config.name, rewards), *unused],
            "rewards": [*rewards.values(), *unused],
        }

    @staticmethod
    def on_enter(world: World, tile: Piece, settings: Settings, avatar: Piece) -> None:
        role = prefab_of(world, avatar).role
        for index in range(_MAX_ROLES):
            if role.is_given and role.role == settings.roles[index]:
                add_reward(world, avatar, settings.rewards[index])
                emit(world, ROLE_TILE, avatar.player, role.role, 0)


LEVEL = Level([*COMMON, Zapper, Edible, Neighborhoods, DensityRegrow, Role, RoleBasedRewardTile])
