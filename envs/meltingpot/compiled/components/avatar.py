"""A player's avatar: its moves, its rewards, and the pieces that are attached to it."""

from collections.abc import Mapping, Sequence
from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled import hooks
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError, check_one_each
from envs.meltingpot.compiled.rules import (
    append,
    avatar_of,
    connect,
    disconnect,
    face,
    is_alive,
    items,
    move,
    player_of,
    prefab_of,
    set_state,
    state_row,
    teleport,
    teleport_to_group,
    turn,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    NUMBER,
    Piece,
    Player,
    Settings,
    World,
    indices,
    list_of,
)

_MAX_ATTACHED = 6


class Avatar(Component):
    """Moves and turns as its player says, unless it is frozen."""

    settings = {
        "alive": Argument("aliveState", "name"),
        "waiting": Argument("waitState", "name"),
        "skips_rewards_while_waiting": Argument("skipWaitStateRewards", "flag", True),
        **indices("move", "turn", "respawn_group"),
    }
    player_fields = {
        "is_frozen": FLAG,
        "frames_until_thaw": NUMBER,
        "frames_until_removal": NUMBER,
        "attached": list_of(INDEX, _MAX_ATTACHED),
        "ready_to_shoot": NUMBER,
    }
    # `Blueprint` reads these.
    ignored = ("actionOrder", "spriteMap", "randomizeInitialOrientation")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.require("useAbsoluteCoordinates", False)
        has_defaults = any(part["default"] for part in config.get("actionSpec", {}).values())
        view = config["view"]
        is_lopsided = len({view[key] for key in ("left", "right", "forward", "backward")}) > 1
        if (view.get("centered") and is_lopsided) or has_defaults:
            raise NotCompilableError("its avatars have padded, centred views, or default actions")
        config.prefab.player = config["index"] - 1
        for state in [config["aliveState"], *config.get("additionalLiveStates", ())]:
            config.prefab.states[state]["is_alive"] = True
        config.add_updater(cls.steer, 150, probability=config.get("speed", 1.0))
        group = config.get("postInitialSpawnGroup", config["spawnGroup"])
        return {
            "move": config.control("move"),
            "turn": config.control("turn"),
            "respawn_group": config.vocabulary.groups[group],
        }

    @staticmethod
    def steer(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.is_frozen:
            return
        quarters, direction = player.controls[settings.turn], player.controls[settings.move]
        if quarters:
            turn(world, avatar, quarters)
            for attached in items(player.attached):
                turn(world, world.pieces[attached], quarters)
        if direction:
            move(world, avatar, direction - 1)

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.frames_until_thaw == 1:
            player.is_frozen = False
        player.frames_until_thaw = max(player.frames_until_thaw - 1, 0)
        if player.frames_until_removal == 1:
            set_state(world, avatar, settings.waiting)
        player.frames_until_removal = max(player.frames_until_removal - 1, 0)

    @staticmethod
    def on_state_change(world: World, avatar: Piece, settings: Settings, old_state: int) -> None:
        player = player_of(world, avatar)
        was_alive = world.level.states[state_row(world, avatar, old_state)].is_alive
        has_respawned = old_state == settings.waiting and is_alive(world, avatar)
        if has_respawned:
            player.frames_until_thaw = player.frames_until_removal = 0
        if has_respawned or (was_alive and avatar.state == settings.waiting):
            for attached in items(player.attached):
                hooks.on_avatar_change(world, world.pieces[attached], has_respawned)


def avatar_argument(config: ComponentConfig, key: str) -> Any:
    """Return an argument of the `Avatar` on the same object as a component."""
    return (config.prefab.arguments_of("Avatar") or {})[key]


@compiled
def is_waiting(world: World, avatar: Piece) -> bool:
    """Return whether an avatar has been removed, and waits to respawn."""
    return avatar.state == prefab_of(world, avatar).avatar.waiting


@compiled
def add_reward(world: World, avatar: Piece, reward: float) -> None:
    """Reward an avatar's player. By default, one that waits to respawn gets nothing."""
    if not (
        is_waiting(world, avatar) and prefab_of(world, avatar).avatar.skips_rewards_while_waiting
    ):
        player_of(world, avatar).reward += reward


@compiled
def freeze(player: Player, frames: float) -> None:
    """Keep a player's avatar from moving for some frames."""
    if frames > 0:
        player.is_frozen = True
        player.frames_until_thaw = frames


@compiled
def respawn(world: World, avatar: Piece) -> None:
    """Bring an avatar back to life at a free spawn point."""
    settings = prefab_of(world, avatar).avatar
    teleport_to_group(world, avatar, settings.respawn_group, settings.alive)


@compiled
def attach(world: World, piece: Piece, player: int, state: int) -> None:
    """Put a piece in a state, and let it follow a player's avatar from where that stands now."""
    avatar = avatar_of(world, player)
    attach_at(world, piece, player, state, avatar.x, avatar.y, avatar.orientation)


@compiled
def attach_at(
    world: World, piece: Piece, player: int, state: int, x: int, y: int, orientation: int
) -> None:
    """`attach` a piece at a position of its own."""
    if world.frame == 0:
        append(world.players[player].attached, piece.id)
    disconnect(world, piece)
    set_state(world, piece, state)
    teleport(world, piece, x, y)
    face(world, piece, orientation)
    connect(world, avatar_of(world, player), piece)


class AvatarConnector(Component):
    """Keeps a piece on top of an avatar, and hides it while the avatar is out of play."""

    settings = {
        "player": Argument("playerIndex", "player"),
        "alive": Argument("aliveState", "name"),
        "waiting": Argument("waitState", "name"),
    }
    # The piece that has this component.
    player_fields = indices("overlay")

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        if placed:
            check_one_each((each["player"] for each in placed), players, "overlay for each player")

    @staticmethod
    def post_start(world: World, piece: Piece, settings: Settings) -> None:
        world.players[settings.player].overlay = piece.id
        attach(world, piece, settings.player, settings.alive)

    @staticmethod
    def on_avatar_change(world: World, piece: Piece, settings: Settings, is_back: bool) -> None:
        if is_back:
            attach(world, piece, settings.player, settings.alive)
        else:
            set_state(world, piece, settings.waiting)


class ReadyToShootObservation(Component):
    """Shows a player how far its beam has cooled down."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        zapper = config.vocabulary.components[config.get("zapperComponent", "Zapper")]
        config.prefab.observations["READY_TO_SHOOT"] = zapper.reports["readyToShoot"]


class AvatarMetricReporter(Component):
    """Makes observations of other components' variables, as far as those are in `reports`."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        for metric in config["metrics"]:
            reports = config.vocabulary.components[metric["component"]].reports
            if metric["variable"] in reports and "index" not in metric:
                config.prefab.observations[metric["name"]] = reports[metric["variable"]]
