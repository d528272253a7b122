"""King of the hill: at each step, the team that holds the hill gains what the other loses."""

from typing import Any

from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import add_reward
from envs.meltingpot.compiled.components.paintball import (
    PAINTBALL,
    TEAMS,
    hold_enemies,
    register_ground,
    team_of,
)
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    items,
    player_of,
    prefab_of,
    set_state,
    show_state,
)
from envs.meltingpot.compiled.world import FLAG, INDEX, NUMBER, Piece, Settings, World, indices

COLOURED = declare_event("hill_square_colored", player_index="player", team="name")
CAPTURED = declare_event("hill_captured", team="name")

# A group of our own, for the hill's squares.
_HILL = "the hill"
_MODES = ("none", "control_hill", "paint_hill", "zap_while_in_control")
_, _CONTROL_HILL, _PAINT_HILL, _ZAP_IN_CONTROL = range(len(_MODES))


class GroundOrHill(Component):
    """Takes the colour of the beam that crosses it, and holds that team's enemies fast."""

    given_name = "Ground"
    settings = {"is_hill": Argument("isHill", "flag", False), **indices("avatar_layer")}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        groups = config.prefab.states[TEAMS[0]].get("groups", ())
        if config.get("isHill", False) != (f"hill_{TEAMS[0]}" in groups):
            raise NotCompilableError("its hill has other squares than those that are counted")
        if config.get("isHill", False):
            for state in config.prefab.states.values():
                state["groups"] = [*state.get("groups", ()), _HILL]
        return register_ground(config, cls.hold)

    @staticmethod
    def hold(world: World, ground: Piece, settings: Settings) -> None:
        hold_enemies(world, ground, settings.avatar_layer)

    @staticmethod
    def on_hit(world: World, ground: Piece, settings: Settings, painter: Piece, hit: int) -> bool:
        team = team_of(world, painter)
        set_state(world, ground, team)
        if not settings.is_hill:
            return False
        taste, player = prefab_of(world, painter).taste, player_of(world, painter)
        if player.frames_since_painting > taste.pause:
            is_first = taste.mode == _CONTROL_HILL and not world.scene.is_held
            if is_first or taste.mode == _PAINT_HILL:
                add_reward(world, painter, taste.reward)
            player.frames_since_painting = 0
        if ground.state != team:
            emit(world, COLOURED, painter.player, team, 0)
        return False


class Taste(Component):
    """Pays a player for something besides, or instead of, its team's control of the hill."""

    settings = {
        "reward": Argument("rewardAmount", default=0),
        "ignores_control": Argument("zeroMainReward", "flag", False),
        "pause": Argument("minFramesBetweenHillRewards", default=0),
        **indices("mode"),
    }
    player_fields = {"frames_since_painting": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.count_frame, 300, is_unordered=True)
        return {"mode": _MODES.index(config.get("mode", "none"))}

    @staticmethod
    def count_frame(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).frames_since_painting += 1

    @staticmethod
    def on_zap(world: World, avatar: Piece, settings: Settings, victim: Piece) -> None:
        is_holder = world.scene.is_held and world.scene.holder == team_of(world, avatar)
        if settings.mode == _ZAP_IN_CONTROL and is_holder:
            add_reward(world, avatar, settings.reward)


class HillManager(Component):
    """Gives the hill to a team that has painted most of it, until it has less than half."""

    settings = {
        "percent": Argument("percentToCapture"),
        "reward": Argument("rewardPerStepInControl"),
        # By team: its name, and the group of the squares that it has painted.
        **dict.fromkeys(["teams", "painted"], (INDEX, len(TEAMS))),
        **indices("hill"),
    }
    scene_fields = {"is_held": FLAG, **indices("holder")}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.judge, 5)
        groups = config.vocabulary.groups
        return {
            "teams": [config.name(team) for team in TEAMS],
            "painted": [groups[f"hill_{team}"] for team in TEAMS],
            "hill": groups[_HILL],
        }

    @staticmethod
    def judge(world: World, piece: Piece, settings: Settings) -> None:
        scene, hill = world.scene, world.groups[settings.hill]
        for index, team in enumerate(settings.teams):
            percent = world.groups[settings.painted[index]].size / hill.size * 100
            if scene.is_held and scene.holder == team:
                scene.is_held = percent >= 50
            elif percent >= settings.percent:
                for square in items(hill):
                    set_state(world, world.pieces[square], team)
                emit(world, CAPTURED, team, 0, 0)
                scene.is_held, scene.holder = True, team
        for player in range(world.level.player_count):
            avatar = avatar_of(world, player)
            if scene.is_held and not prefab_of(world, avatar).taste.ignores_control:
                is_holder = team_of(world, avatar) == scene.holder
                add_reward(world, avatar, settings.reward if is_holder else -settings.reward)


class ControlIndicator(Component):
    """Shows who holds the hill."""

    settings = indices("nobody")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.show, 3, is_unordered=True)
        return {"nobody": config.name("uncontrolled")}

    @staticmethod
    def show(world: World, indicator: Piece, settings: Settings) -> None:
        show_state(world, indicator, world.scene.holder if world.scene.is_held else settings.nobody)


LEVEL = Level([*COMMON, *PAINTBALL, GroundOrHill, Taste, HillManager, ControlIndicator])
