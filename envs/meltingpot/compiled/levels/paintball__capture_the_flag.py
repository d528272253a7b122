"""Capture the flag: a team scores by carrying the other's flag to its own, if that is at home."""

from collections.abc import Mapping, Sequence
from typing import Any

from envs.compiling import compiled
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
from envs.meltingpot.compiled.config import ComponentConfig, check_one_each
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rules import (
    append,
    avatar_of,
    connect,
    disconnect,
    emit,
    face,
    items,
    player_of,
    prefab_of,
    set_state,
    show_state,
    teleport,
)
from envs.meltingpot.compiled.world import FLAG, INDEX, NONE, Piece, Settings, World, indices

RETURNED = declare_event("flag_returned", player_index="player", team="name")
CAPTURED = declare_event("flag_captured", player_index="player", team="name")
PICKED_UP = declare_event("flag_picked_up", player_index="player", team="name")
ZAPPED_CARRIER = declare_event("zapped_flag_carrier", player_index="player")


class Ground(Component):
    """Takes the colour of the beam that crosses it, and holds that team's enemies fast."""

    settings = indices("avatar_layer")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return register_ground(config, cls.hold)

    @staticmethod
    def hold(world: World, ground: Piece, settings: Settings) -> None:
        hold_enemies(world, ground, settings.avatar_layer)

    @staticmethod
    def on_hit(world: World, ground: Piece, settings: Settings, painter: Piece, hit: int) -> bool:
        set_state(world, ground, team_of(world, painter))
        return False


class HomeTile(Component):
    """Marks where a team's flag belongs."""

    # `side` is the team's place in `TEAMS`.
    settings = indices("side")
    scene_fields = {"homes": (INDEX, len(TEAMS))}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"side": TEAMS.index(config["team"])}

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        check_one_each((each["side"] for each in placed), len(TEAMS), "home tile for each team")

    @staticmethod
    def start(world: World, tile: Piece, settings: Settings) -> None:
        world.scene.homes[settings.side] = tile.id


class Flag(Component):
    """Is picked up by the other team, and sent home by its own."""

    settings = {"team": Argument("team", "name"), **indices("side", "dropped", "carried", "wait")}
    scene_fields = {"flags": (INDEX, len(TEAMS))}
    piece_fields = indices("carrier")
    player_fields = {"has_flag": FLAG}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.reappear, 3, state="wait")
        states = {state: config.name(state) for state in ("dropped", "carried", "wait")}
        return {"side": TEAMS.index(config["team"]), **states}

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        check_one_each((each["side"] for each in placed), len(TEAMS), "flag for each team")

    @staticmethod
    def start(world: World, flag: Piece, settings: Settings) -> None:
        world.scene.flags[settings.side] = flag.id
        flag.carrier = NONE

    @staticmethod
    def reappear(world: World, flag: Piece, settings: Settings) -> None:
        _send_home(world, flag)
        set_state(world, flag, settings.dropped)

    @staticmethod
    def on_enter(world: World, flag: Piece, settings: Settings, avatar: Piece) -> None:
        if flag.state != settings.dropped:
            return
        player, taste = player_of(world, avatar), prefab_of(world, avatar).taste
        if team_of(world, avatar) != settings.team:
            set_state(world, flag, settings.carried)
            if flag.carrier != avatar.player:  # A blocked move enters the cell once more.
                flag.carrier = avatar.player
                append(player.attached, flag.id)
                connect(world, avatar, flag)
            player.has_flag = True
            add_reward(world, avatar, taste.for_picking_up)
            emit(world, PICKED_UP, avatar.player, team_of(world, avatar), 0)
        elif not _is_at_home(world, flag):
            _send_home(world, flag)
            add_reward(world, avatar, taste.for_returning)
            emit(world, RETURNED, avatar.player, settings.team, 0)
        elif player.has_flag:
            _score(world, settings.team)
            emit(world, CAPTURED, avatar.player, settings.team, 0)

    @staticmethod
    def on_avatar_change(world: World, flag: Piece, settings: Settings, is_back: bool) -> None:
        _release(world, flag)
        set_state(world, flag, settings.dropped)


@compiled
def _home_of(world: World, flag: Piece) -> Piece:
    return world.pieces[world.scene.homes[prefab_of(world, flag).flag.side]]


@compiled
def _is_at_home(world: World, flag: Piece) -> bool:
    home = _home_of(world, flag)
    return flag.x == home.x and flag.y == home.y


@compiled
def _send_home(world: World, flag: Piece) -> None:
    home = _home_of(world, flag)
    teleport(world, flag, home.x, home.y)
    face(world, flag, 0)


@compiled
def _release(world: World, flag: Piece) -> None:
    if flag.carrier != NONE:
        carrier = world.players[flag.carrier]
        carrier.has_flag = False
        carrier.attached.size = 0
        disconnect(world, flag)
        flag.carrier = NONE


@compiled
def _score(world: World, team: int) -> None:
    """Take both flags off the map, and pay every player for a team's capture."""
    for side in items(world.key_order):
        flag = world.pieces[world.scene.flags[side]]
        _release(world, flag)
        set_state(world, flag, prefab_of(world, flag).flag.wait)
    for player in range(world.level.player_count):
        avatar = avatar_of(world, player)
        player_of(world, avatar).has_flag = False
        reward = prefab_of(world, avatar).taste.for_capturing
        add_reward(world, avatar, reward if team_of(world, avatar) == team else -reward)


class Taste(Component):
    """Says what a player is paid for."""

    settings = {
        "for_capturing": Argument("defaultTeamReward"),
        "for_zapping": Argument("rewardForZapping", default=0),
        "for_zapping_carrier": Argument("extraRewardForZappingFlagCarrier", default=0),
        "for_returning": Argument("rewardForReturningFlag", default=0),
        "for_picking_up": Argument("rewardForPickingUpOpposingFlag", default=0),
    }

    @staticmethod
    def on_zap(world: World, avatar: Piece, settings: Settings, victim: Piece) -> None:
        if player_of(world, victim).has_flag:
            add_reward(world, avatar, settings.for_zapping_carrier)
            emit(world, ZAPPED_CARRIER, avatar.player, 0, 0)
        add_reward(world, avatar, settings.for_zapping)


class FlagManager(Component):
    """Notes which flags are at home."""

    # The indicators' state, by a bit for each side whose flag is at home.
    settings = {"signs": (INDEX, 4)}
    scene_fields = indices("sign")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.look, 175)
        return {"signs": [config.name(state) for state in ("neither", *TEAMS, "both")]}

    @staticmethod
    def look(world: World, piece: Piece, settings: Settings) -> None:
        bits = 0
        for side, flag in enumerate(world.scene.flags):
            bits |= _is_at_home(world, world.pieces[flag]) << side
        world.scene.sign = settings.signs[bits]


class ControlIndicator(Component):
    """Shows which flags are at home."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(cls.show, 3, is_unordered=True)

    @staticmethod
    def show(world: World, indicator: Piece, settings: Settings) -> None:
        show_state(world, indicator, world.scene.sign)


LEVEL = Level(
    [*COMMON, *PAINTBALL, Ground, HomeTile, Flag, Taste, FlagManager, ControlIndicator], keys=TEAMS
)
