"""Boat race: pairs of players row across a river to apples, and those who are late are out."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON, scenery
from envs.meltingpot.compiled.components.avatar import add_reward
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.levels.boat_race.boats import (
    LEFT,
    SIDES,
    BoatManager,
    Rowing,
    Seat,
    forget_rowers,
    land,
    names_of,
)
from envs.meltingpot.compiled.rules import (
    avatar_of,
    disconnect,
    emit,
    end_episode,
    face,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    teleport,
)
from envs.meltingpot.compiled.world import NONE, Piece, Settings, World, indices

RACE_START = declare_event("race_start", race_number="number")
FINISHED = declare_event("player_ended_race", race_number="number", player_index="player")
DISQUALIFIED = declare_event("player_disqualified", race_number="number", player_index="player")

_CONSUMED = scenery.EDIBLE_CONSUMED
_NORTH, _SOUTH = 0, 2
_HEADINGS = {"N": _NORTH, "S": _SOUTH}
# How far from its goal a rower is put ashore.
_JUMP = 3

# The names that the race's rules use: of objects, and of their states.
_NAMES = {
    "lights": "semaphore",
    **{colour: colour for colour in ("yellow", "green", "red")},
    "choosing": "partnerChoice",
    "get_ready": "semaphore_yellow",
    "racing": "boatRace",
    "over": "semaphore_red",
    "barrier": "barrier",
    "closed": "on",
    "open": "off",
    "walking": "player",
    "landed": "landed",
    "out": "playerWait",
    "left_seat": "seat_L",
    "right_seat": "seat_R",
    "free": "seat",
    "goal": "water_goal",
    "blocking": "goalBlocking",
    "passable": "goalNonBlocking",
    "river_apple": "single_apple",
    "apple": "apple",
    "paused": "applePause",
    "regrowing": "appleWait",
}


class RaceManager(Component):
    """Runs the races: the lights, the barriers, the disqualifications, and the turn between two."""

    settings = indices("heading", "hull_layer", *_NAMES)
    # The orientation in which boats go, and the races that have started.
    scene_fields = {"heading": "int64", "race": "int64"}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        if config.prefab.initial_state == "ForceEmbark":
            raise NotCompilableError("its players are put into the boats")
        light, choice = config.get("semaphoreTimer", 5), config.get("raceStartTime", 75)
        config.add_updater(None, state="ForceEmbark")
        config.add_updater(cls.warn, state="partnerChoice", start_frame=choice - 2 * light)
        config.add_updater(cls.begin, state="semaphore_yellow", start_frame=light)
        duration = config.get("raceDuration", 225)
        config.add_updater(cls.finish, 200, state="boatRace", start_frame=duration)
        config.add_updater(cls.turn_round, 50, state="semaphore_red")
        return {
            "heading": _HEADINGS[config.get("raceInitialDirection", "N")],
            "hull_layer": config.vocabulary.layers["lowerPhysical"],
            **names_of(config, **_NAMES),
        }

    @staticmethod
    def start(world: World, scene: Piece, settings: Settings) -> None:
        world.scene.heading = settings.heading

    @staticmethod
    def warn(world: World, scene: Piece, settings: Settings) -> None:
        _set_all(world, settings.lights, settings.yellow)
        set_state(world, scene, settings.get_ready)

    @staticmethod
    def begin(world: World, scene: Piece, settings: Settings) -> None:
        _set_all(world, settings.lights, settings.green)
        for index in range(world.piece_count):
            piece = world.pieces[index]
            if prefab_of(world, piece).name == settings.barrier:
                is_closed = piece.state == settings.closed
                set_state(world, piece, settings.open if is_closed else settings.closed)
        set_state(world, scene, settings.racing)
        world.scene.race += 1
        emit(world, RACE_START, world.scene.race, 0, 0)

    @staticmethod
    def finish(world: World, scene: Piece, settings: Settings) -> None:
        _set_all(world, settings.lights, settings.red)
        set_state(world, scene, settings.over)
        for player in range(world.level.player_count):
            avatar = avatar_of(world, player)
            if avatar.state == settings.landed:
                emit(world, FINISHED, world.scene.race, player, 0)
                set_state(world, avatar, settings.walking)
            else:
                emit(world, DISQUALIFIED, world.scene.race, player, 0)
                disconnect(world, avatar)
                set_state(world, avatar, settings.out)
                teleport(world, avatar, 0, 0)
                face(world, avatar, _NORTH)
                world.players[player].is_frozen = True

    @staticmethod
    def turn_round(world: World, scene: Piece, settings: Settings) -> None:
        world.scene.heading = _NORTH + _SOUTH - world.scene.heading
        _set_all(world, settings.left_seat, settings.free)
        _set_all(world, settings.right_seat, settings.free)
        for index in range(world.piece_count):
            piece = world.pieces[index]
            name = prefab_of(world, piece).name
            if name == settings.left_seat:
                forget_rowers(world, piece)
            elif name == settings.goal:
                has_boat = piece_at(world, piece.x, piece.y, settings.hull_layer) != NONE
                is_jetty = has_boat and not _is_finish(world, piece)
                set_state(world, piece, settings.passable if is_jetty else settings.blocking)
        for index in range(world.piece_count):
            apple = world.pieces[index]
            if prefab_of(world, apple).name != settings.apple:
                continue
            if apple.state == settings.paused:
                set_state(world, apple, settings.apple)
                apple.eaten = settings.regrowing
            else:
                set_state(world, apple, settings.paused)
                apple.eaten = settings.paused
        _set_all(world, settings.river_apple, settings.apple)
        set_state(world, scene, settings.choosing)


@compiled
def _set_all(world: World, name: int, state: int) -> None:
    """Put every object that has this name in a state."""
    for index in range(world.piece_count):
        if prefab_of(world, world.pieces[index]).name == name:
            set_state(world, world.pieces[index], state)


@compiled
def _race(world: World) -> Settings:
    return prefab_of(world, world.pieces[0]).race_manager


class WaterGoal(Component):
    """Lands the boats that arrive at its bank, and closes behind those that leave it."""

    settings = {
        "rowing": Argument("rowingPlayerState", "name", "rowing"),
        "used": Argument("usedSeatState", "name", "seatUsed"),
        **indices("bank"),
    }
    ignored = ("landPlayerState",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"bank": _HEADINGS.get(config["bank_side"], NONE)}

    @staticmethod
    def on_enter(world: World, goal: Piece, settings: Settings, seat: Piece) -> None:
        if seat.player != NONE or seat.state == settings.used or not _is_finish(world, goal):
            return
        names = prefab_of(world, seat).seat
        if names.side == LEFT:
            land(world, seat, goal.y - _JUMP if settings.bank == _NORTH else goal.y + _JUMP)
        set_state(world, world.pieces[seat.oar], names.oar_down)
        set_state(world, seat, settings.used)

    @staticmethod
    def on_leave(world: World, goal: Piece, settings: Settings, other: Piece) -> None:
        race = _race(world)
        is_rower = other.player != NONE and other.state == settings.rowing
        if not _is_finish(world, goal):
            set_state(world, goal, race.blocking)
        elif is_rower and world.pieces[0].state == race.racing:
            player_of(world, other).is_frozen = False
            set_state(world, other, race.landed)


@compiled
def _is_finish(world: World, goal: Piece) -> bool:
    return prefab_of(world, goal).water_goal.bank == world.scene.heading


class Edible(Component):
    """Rewards the avatar that steps on it. What it then becomes depends on the race."""

    settings = scenery.Edible.settings
    piece_fields = indices("eaten")

    @staticmethod
    def start(world: World, apple: Piece, settings: Settings) -> None:
        apple.eaten = settings.eaten

    @staticmethod
    def on_enter(world: World, apple: Piece, settings: Settings, other: Piece) -> None:
        if other.player != NONE and apple.state == settings.live:
            add_reward(world, other, settings.reward)
            emit(world, _CONSUMED, other.player, 0, 0)
            set_state(world, apple, apple.eaten)


class EpisodeManager(Component):
    """Ends the episode at its next check once all players are out, or any of them."""

    settings = {
        "interval": Argument("checkInterval"),
        "one_is_enough": Argument("earlyExitOnAny", "flag", False),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(cls.check)

    @staticmethod
    def check(world: World, scene: Piece, settings: Settings) -> None:
        if world.frame % settings.interval == 0:
            out = 0
            for player in range(world.level.player_count):
                out += avatar_of(world, player).state == _race(world).out
            if out >= (1 if settings.one_is_enough else world.level.player_count):
                end_episode(world)


class GlobalRaceTracker(Component):
    """Keeps figures that only Melting Pot's debug observations show."""

    ignored = ("numPlayers",)


class StrokesTracker(Component):
    """Keeps figures that nothing shows."""


LEVEL = Level(
    [
        *(*COMMON, scenery.Animation, scenery.FixedRateRegrow, Edible, BoatManager, Seat, Rowing),
        *(RaceManager, WaterGoal, EpisodeManager, GlobalRaceTracker, StrokesTracker),
    ],
    top_layers=("singleAppleLayer",),
    keys=SIDES,
    contacts=("avatar", "boat"),
)
