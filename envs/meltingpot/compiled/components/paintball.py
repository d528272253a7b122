"""What both paintball games have: two teams whose beams paint the ground and wear avatars down.

A team is the number of its name, which is also the state of the ground that it has painted.
"""

from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled import hooks, sprites
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import (
    add_reward,
    avatar_argument,
    is_waiting,
    respawn,
)
from envs.meltingpot.compiled.components.zapping import BEAM_SETTINGS, ZAP
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError
from envs.meltingpot.compiled.rules import (
    emit,
    fire,
    piece_at,
    player_of,
    prefab_of,
    set_state,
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
)

TEAMS = ("red", "blue")
_MAX_HEALTH = 8


def require_teams(config: ComponentConfig, key: str) -> None:
    """Refuse an argument that does not list both teams."""
    if sorted(config[key]) != sorted(TEAMS):
        raise NotCompilableError("its teams are not red and blue")


@compiled
def team_of(world: World, avatar: Piece) -> int:
    """Return an avatar's team."""
    return prefab_of(world, avatar).team_member.team


class TeamMember(Component):
    """Says which team an avatar is on."""

    settings = {"team": Argument("team", "name")}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        others = [
            config.prefab.arguments_of(name) or {} for name in ("ColorZapper", "ZappedByColor")
        ]
        if config["team"] not in TEAMS or any(each["team"] != config["team"] for each in others):
            raise NotCompilableError("an avatar is not wholly on the red or the blue team")
        if config.prefab.arguments_of("Taste") is None:
            raise NotCompilableError("an avatar lacks the component Taste")


class AllBeamBlocker(Component):
    """Stops every beam."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.prefab.blocks = -1


class Destroyable(Component):
    """A wall that stops beams until enough of them have turned it to rubble."""

    settings = {
        "health": Argument("initialHealth"),
        "damaged_at": Argument("damagedHealthLevel"),
        **indices("damaged", "destroyed"),
    }
    piece_fields = {"hits_taken": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        require_teams(config, "hitNames")
        return {state: config.name(state) for state in ("damaged", "destroyed")}

    @staticmethod
    def on_hit(world: World, wall: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        wall.hits_taken += 1
        health = settings.health - wall.hits_taken
        if health == settings.damaged_at:
            set_state(world, wall, settings.damaged)
        if health <= 0:
            set_state(world, wall, settings.destroyed)
        return health > 0


def register_ground(config: ComponentConfig, rule: Any) -> dict[str, Any]:
    """Do `register` for a component of the ground, whose `rule` calls `hold_enemies`."""
    require_teams(config, "teamNames")
    config.add_updater(rule, 175, state=TEAMS, is_unordered=True)
    for state in config.prefab.states.values():
        state["is_ground"] = True
    for team in TEAMS:
        config.prefab.states[team]["is_painted"] = True
    return {"avatar_layer": config.vocabulary.layers["upperPhysical"]}


@compiled
def hold_enemies(world: World, ground: Piece, avatar_layer: int) -> None:
    """Let an avatar on painted ground move only if the paint is its own team's."""
    occupant = piece_at(world, ground.x, ground.y, avatar_layer)
    if occupant != NONE:
        avatar = world.pieces[occupant]
        player_of(world, avatar).is_frozen = ground.state != team_of(world, avatar)


class ColorZapper(Component):
    """Fires a wide beam, which also paints the avatar's own cell, or when at rest a long one."""

    settings = {
        **BEAM_SETTINGS,
        "long_cooldown": Argument("secondaryBeamCooldownTime"),
        "long_length": Argument("secondaryBeamLength", "whole"),
        "long_radius": Argument("secondaryBeamRadius", "whole"),
        **indices("ground_layer"),
    }
    player_fields = {"paint_timer": NUMBER, **indices("last_x", "last_y")}
    state_fields = {"can_paint": FLAG, "is_ground": FLAG, "is_painted": FLAG}
    reports = {"readyToShoot": "ready_to_shoot"}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        team = config["team"]
        config.add_updater(cls.paint, 140)
        for state in config["aliveStates"]:
            config.prefab.states[state]["can_paint"] = config["cooldownTime"] >= 0
        look = sprites.filled(config["color"])
        config.prefab.reaches.append((config["secondaryBeamLength"], config["secondaryBeamRadius"]))
        return {
            "hit": config.add_beam(team, f"beamZap_{team}", f"BeamZap_{team}", look),
            "control": config.control("fireZap"),
            "ground_layer": config.vocabulary.layers[config.get("groundLayer", "alternateLogic")],
        }

    @staticmethod
    def paint(world: World, avatar: Piece, settings: Settings) -> None:
        if not state_of(world, avatar).can_paint:
            return
        player = player_of(world, avatar)
        button = player.controls[settings.control]
        if player.paint_timer > 0:
            player.paint_timer -= 1
        elif button == 1:
            player.paint_timer = settings.cooldown
            fire(world, avatar, settings.hit, settings.length, settings.radius)
            beneath = piece_at(world, avatar.x, avatar.y, settings.ground_layer)
            if beneath != NONE and state_of(world, world.pieces[beneath]).is_ground:
                hooks.on_hit(world, world.pieces[beneath], avatar, settings.hit)
        elif button == 2 and (avatar.x, avatar.y) == (player.last_x, player.last_y):
            player.paint_timer = settings.long_cooldown
            fire(world, avatar, settings.hit, settings.long_length, settings.long_radius)
        player.last_x, player.last_y = avatar.x, avatar.y

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.ready_to_shoot = 1 - player.paint_timer / settings.cooldown


class ZappedByColor(Component):
    """Takes an avatar's health for each enemy hit. It heals further on its own team's paint."""

    settings = {
        "penalty": Argument("penaltyForBeingZapped"),
        "on_ground": Argument("maxHealthOnGround", "whole"),
        "on_own": Argument("maxHealthOnOwnColor", "whole"),
        "on_enemy": Argument("maxHealthOnEnemyColor", "whole"),
        # The state that shows each amount of health.
        "looks": (INDEX, 1 + _MAX_HEALTH),
        **indices("ground_layer"),
    }
    player_fields = indices("health", "shown_health")
    # `TeamMember` checks the first, and a `Taste` takes the place of the second.
    ignored = ("team", "rewardForZapping")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        require_teams(config, "allTeamNames")
        waiting = avatar_argument(config, "waitState")
        states = config.prefab.states
        if any((name == waiting) == ("is_alive" in state) for name, state in states.items()):
            raise NotCompilableError("its avatars are not alive in each state of health")
        config.add_updater(
            cls.come_back, 135, state=waiting, start_frame=config["framesTillRespawn"]
        )
        config.add_updater(cls.heal, 2, probability=config["healthRegenerationRate"])
        config.add_updater(cls.show_health, 1)
        most = max(config[f"maxHealthOn{where}"] for where in ("Ground", "OwnColor", "EnemyColor"))
        looks = np.full(1 + _MAX_HEALTH, NONE)
        for health in range(1, most + 1):
            looks[health] = config.name(f"health{health}")
        layer = config.vocabulary.layers[config.get("groundLayer", "alternateLogic")]
        return {"looks": looks, "ground_layer": layer}

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.health = player.shown_health = settings.on_ground

    @staticmethod
    def come_back(world: World, avatar: Piece, settings: Settings) -> None:
        respawn(world, avatar)
        player = player_of(world, avatar)
        player.health = settings.on_ground
        player.is_frozen = False

    @staticmethod
    def heal(world: World, avatar: Piece, settings: Settings) -> None:
        most = settings.on_ground
        beneath = piece_at(world, avatar.x, avatar.y, settings.ground_layer)
        if beneath != NONE and state_of(world, world.pieces[beneath]).is_painted:
            is_own = world.pieces[beneath].state == team_of(world, avatar)
            most = settings.on_own if is_own else settings.on_enemy
        player = player_of(world, avatar)
        if player.health < most:
            player.health += 1

    @staticmethod
    def show_health(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if not is_waiting(world, avatar) and player.health != player.shown_health:
            set_state(world, avatar, settings.looks[player.health])
        player.shown_health = player.health

    @staticmethod
    def on_hit(world: World, avatar: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        if team_of(world, hitter) == team_of(world, avatar):
            return False
        player = player_of(world, avatar)
        player.health -= 1
        if player.health > 0:
            return False
        emit(world, ZAP, hitter.player, avatar.player, 0)
        add_reward(world, avatar, settings.penalty)
        hooks.on_zap(world, hitter, avatar)
        set_state(world, avatar, prefab_of(world, avatar).avatar.waiting)
        return True


PAINTBALL = (TeamMember, AllBeamBlocker, Destroyable, ColorZapper, ZappedByColor)
