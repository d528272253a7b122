"""The boats of the boat race: their seats and oars, and the players' strokes that move them."""

from collections.abc import Mapping, Sequence
from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import add_reward
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.queries import FOUND, query_diamond, query_rectangle
from envs.meltingpot.compiled.rng import uniform
from envs.meltingpot.compiled.rules import (
    append,
    avatar_of,
    connect,
    disconnect,
    emit,
    face,
    grow,
    is_pressed,
    items,
    move,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    teleport,
)
from envs.meltingpot.compiled.world import (
    INDEX,
    NONE,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
    list_of,
    record,
)

SEATED = declare_event("player_added_to_side", player_index="player", seatSide="name")
PAIRED = declare_event(
    "pair_started_race",
    race_number="number",
    boat_index="number",
    player_L_index="player",
    player_R_index="player",
)
ROWED = declare_event("player_rowed", race_number="number", player_index="player")
FLAILED = declare_event("player_flailed", race_number="number", player_index="player")

# The level's keys. A side is a place in this.
SIDES = ("L", "R")
LEFT, RIGHT = range(2)
# The strokes, which are also roles. A role of any other name goes against both.
_NO_STROKE, _ROW, _FLAIL, _OTHER_ROLE = range(4)
_ROLES = {"none": _NO_STROKE, "row": _ROW, "flail": _FLAIL}
_MAX_BOATS = 16
# Each side's player and stroke, and the pieces that were on the hull's layer around the left seat.
_BOAT = record(dict.fromkeys(["rowers", "strokes"], (INDEX, 2)), {"hull": list_of(INDEX, 12)})


def names_of(config: ComponentConfig, **names: str) -> dict[str, int]:
    """Return the numbers of the names that the level's Lua code has written out."""
    return {key: config.name(name) for key, name in names.items()}


class BoatManager(Component):
    """On the left seat: joins the boat's pieces, and moves them by the two rowers' strokes."""

    settings = {
        "flail_chance": Argument("flailEffectiveness", default=0.1),
        "mismatch_penalty": Argument("mismatchStrokePenalty", default=-0.5),
        "wrong_role_reward": Argument("mismatchRolePseudoreward", default=-5.0),
        "right_role_reward": Argument("matchRolePseudoreward", default=2.0),
    }
    scene_fields = {"boats": list_of(_BOAT, _MAX_BOATS), "found": FOUND}
    piece_fields = indices("boat")

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        if config.prefab.arguments_of("Seat") is None:
            raise NotCompilableError("one of its boats is not managed from a seat")
        config.add_updater(cls.propel)

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        check_limit(len(placed), _MAX_BOATS, "boats")

    @staticmethod
    def start(world: World, seat: Piece, settings: Settings) -> None:
        seat.boat = grow(world.scene.boats)
        forget_rowers(world, seat)

    @staticmethod
    def post_start(world: World, seat: Piece, settings: Settings) -> None:
        names, found = prefab_of(world, seat).seat, world.scene.found
        for layer in (names.oar_layer, names.hull_layer):
            query_rectangle(world, found, layer, seat.x - 1, seat.y - 1, seat.x + 2, seat.y + 1)
            for part in items(found):
                connect(world, seat, world.pieces[part])
        for part in items(found):
            append(_boat_of(world, seat).hull, part)

    @staticmethod
    def propel(world: World, seat: Piece, settings: Settings) -> None:
        boat = _boat_of(world, seat)
        left, right = boat.strokes[LEFT], boat.strokes[RIGHT]
        is_flailed = left == _FLAIL or right == _FLAIL
        moves = left == _ROW and right == _ROW
        if is_flailed:
            moves = uniform(world.rng) < settings.flail_chance
        if moves:
            move(world, seat, (world.scene.heading - seat.orientation) % 4)
        for side in range(2):
            stroke = boat.strokes[side]
            if stroke == _NO_STROKE:
                continue
            rower = avatar_of(world, boat.rowers[side])
            role = prefab_of(world, rower).rowing.role
            if role == stroke:
                add_reward(world, rower, settings.right_role_reward)
            elif role != _NO_STROKE:
                add_reward(world, rower, settings.wrong_role_reward)
            if is_flailed and stroke == _ROW:
                add_reward(world, rower, settings.mismatch_penalty)
            boat.strokes[side] = _NO_STROKE


@compiled
def _boat_of(world: World, seat: Piece) -> Any:
    return world.scene.boats.items[seat.boat]


@compiled
def _is_full(boat: Any) -> bool:
    return boat.rowers[LEFT] != NONE and boat.rowers[RIGHT] != NONE


@compiled
def forget_rowers(world: World, seat: Piece) -> None:
    """Count both seats of a boat as free."""
    boat = _boat_of(world, seat)
    boat.rowers[LEFT] = boat.rowers[RIGHT] = NONE


@compiled
def _change_hull(world: World, seat: Piece, old_state: int, state: int) -> None:
    for part in items(_boat_of(world, seat).hull):
        if world.pieces[part].state == old_state:
            set_state(world, world.pieces[part], state)


@compiled
def land(world: World, seat: Piece, y: int) -> None:
    """Put the rowers of a seat's boat ashore in a row of the map."""
    names = prefab_of(world, seat).seat
    _change_hull(world, seat, names.full_hull, names.hull)
    for side in items(world.key_order):
        player = _boat_of(world, seat).rowers[side]
        if player != NONE:
            rower = avatar_of(world, player)
            player_of(world, rower).seat = NONE
            disconnect(world, rower)
            teleport(world, rower, rower.x, y)
            face(world, rower, rower.orientation)


class Seat(Component):
    """Takes in the first avatar that steps on it, and has an oar."""

    settings = {
        "rowing": Argument("rowingState", "name", "rowing"),
        **indices("side", "side_name", "free", "taken", "walking", "hull", "full_hull"),
        **indices("oar_down", "oar_rowing", "oar_flailing", "oar_layer", "hull_layer"),
    }
    piece_fields = indices("oar")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        side = RIGHT if config.prefab.arguments_of("BoatManager") is None else LEFT
        if config.prefab.name != f"seat_{SIDES[side]}":
            raise NotCompilableError(f"it has a seat that is named {config.prefab.name}")
        return {
            "side": side,
            **names_of(config, side_name=SIDES[side], free="seat", taken="seatTaken"),
            **names_of(config, walking="player", hull="boat", full_hull="boatFull"),
            **names_of(config, oar_down="oarDown", oar_rowing="oarUp_row"),
            **names_of(config, oar_flailing="oarUp_flail"),
            "oar_layer": config.vocabulary.layers["overlay"],
            "hull_layer": config.vocabulary.layers["lowerPhysical"],
        }

    @staticmethod
    def post_start(world: World, seat: Piece, settings: Settings) -> None:
        found = world.scene.found
        query_diamond(world, found, settings.oar_layer, seat.x, seat.y, 1)
        left_seat = piece_at(world, seat.x - settings.side, seat.y, settings.hull_layer)
        if found.size != 1 or left_seat == NONE:
            raise ValueError("A boat needs two seats side by side, each with one oar")
        seat.oar = found.items[0]
        seat.boat = world.pieces[left_seat].boat

    @staticmethod
    def update(world: World, seat: Piece, settings: Settings) -> None:
        oar = world.pieces[seat.oar]
        if oar.state == settings.oar_rowing or oar.state == settings.oar_flailing:
            set_state(world, oar, settings.oar_down)

    @staticmethod
    def on_enter(world: World, seat: Piece, settings: Settings, avatar: Piece) -> None:
        if seat.state != settings.free or avatar.state != settings.walking:
            return
        boat, player = _boat_of(world, seat), player_of(world, avatar)
        boat.rowers[settings.side] = avatar.player
        emit(world, SEATED, avatar.player, settings.side_name, 0)
        player.is_frozen = True
        player.seat = seat.id
        set_state(world, avatar, settings.rowing)
        connect(world, seat, avatar)
        set_state(world, seat, settings.taken)
        if _is_full(boat):
            _change_hull(world, seat, settings.hull, settings.full_hull)
            # Lua numbers the boats by their columns on DeepMind's map.
            x = avatar_of(world, boat.rowers[LEFT]).x
            number = 1 + (x >= 10) + (x >= 14)
            event = emit(world, PAIRED, world.scene.race, number, boat.rowers[LEFT])
            event.values[3] = boat.rowers[RIGHT]


class Rowing(Component):
    """Lets a seated player row, which takes time, or flail."""

    settings = {
        "cooldown": Argument("cooldownTime"),
        "seated": Argument("playerRowingState", "name", "rowing"),
        **indices("role", "row", "flail"),
    }
    player_fields = {"seat": INDEX, "stroke_timer": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.row, 140)
        config.add_updater(cls.flail, 130)
        role = _ROLES.get(config.get("playerRole", "none"), _OTHER_ROLE)
        return {"role": role, "row": config.control("row"), "flail": config.control("flail")}

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).seat = NONE

    @staticmethod
    def row(world: World, avatar: Piece, settings: Settings) -> None:
        if avatar.state != settings.seated:
            return
        player = player_of(world, avatar)
        if player.stroke_timer > 0:
            player.stroke_timer -= 1
        if player.stroke_timer == 0 and is_pressed(world, avatar, settings.row):
            player.stroke_timer = settings.cooldown
            _stroke(world, avatar, _ROW)

    @staticmethod
    def flail(world: World, avatar: Piece, settings: Settings) -> None:
        if avatar.state == settings.seated and is_pressed(world, avatar, settings.flail):
            _stroke(world, avatar, _FLAIL)


@compiled
def _stroke(world: World, avatar: Piece, stroke: int) -> None:
    """Move a player's oar, if it sits in a boat that is full."""
    if player_of(world, avatar).seat == NONE:
        return
    seat = world.pieces[player_of(world, avatar).seat]
    boat, settings = _boat_of(world, seat), prefab_of(world, seat).seat
    if _is_full(boat):
        boat.strokes[settings.side] = stroke
        look = settings.oar_rowing if stroke == _ROW else settings.oar_flailing
        set_state(world, world.pieces[seat.oar], look)
        emit(world, ROWED if stroke == _ROW else FLAILED, world.scene.race, avatar.player, 0)
