"""What a level's rules can read and do.

Changes to the map are only requested here. They take effect later in the frame, in the order of
the requests, so a rule that has just set a state still reads the old one.
"""

from typing import Any

from numpy import uint16

from envs.compiling import compiled
from envs.meltingpot.compiled.intrinsics import items as items
from envs.meltingpot.compiled.world import NONE, Piece, Player, World

# The step in x and in y for each orientation.
STEP_X = (0, 1, 0, -1)
STEP_Y = (-1, 0, 1, 0)
# The kinds of request.
SET_STATE, MOVE, TURN, FACE, TELEPORT, TELEPORT_TO_GROUP, FIRE, CONNECT, DISCONNECT = range(9)


@compiled
def grow(entries: Any) -> int:
    """Make room for one more item in a list, and return its index."""
    if entries.size == len(entries.items):
        raise RuntimeError("The game has outgrown the compiled engine. Set env.engine: lua")
    entries.size += 1
    return entries.size - 1


@compiled
def append(entries: Any, value: int) -> None:
    """Add a number to a list."""
    entries.items[grow(entries)] = value


@compiled
def at_least(value: float, floor: float) -> float:
    """Return Lua's `math.max`, which gives the floor for a value such as 0/0. Python's does not."""
    return value if value > floor else floor


@compiled
def at_most(value: float, ceiling: float) -> float:
    """Return Lua's `math.min`, which gives the ceiling for a value such as 0/0."""
    return value if value < ceiling else ceiling


@compiled
def cell_at(world: World, x: int, y: int) -> int:
    """Return the number of the cell at a position, or NONE if that is off the map."""
    screen = world.screen
    if 0 <= x < screen.width and 0 <= y < screen.height:
        return y * screen.width + x
    return y % screen.height * screen.width + x % screen.width if screen.is_torus else NONE


@compiled
def piece_at(world: World, x: int, y: int, layer: int) -> int:
    """Return the id of the piece at a position and on a layer, or NONE."""
    cell = cell_at(world, x, y)
    return NONE if cell == NONE else world.occupants[cell, layer]


@compiled
def state_row(world: World, piece: Piece, state: int) -> int:
    """Return the place in `level.states` of the piece's state that has this name."""
    row = NONE if state == NONE else world.level.state_rows[piece.prefab, state]
    if row == NONE:
        raise RuntimeError("A rule asked for a state that its object does not have.")
    return row


@compiled
def state_of(world: World, piece: Piece) -> Any:
    """Return the record of the state that a piece is in."""
    return world.level.states[uint16(piece.state_row)]


@compiled
def prefab_of(world: World, piece: Piece) -> Any:
    """Return the record of a piece's prefab, which has each of its components' settings."""
    return world.level.prefabs[uint16(piece.prefab)]


@compiled
def player_of(world: World, avatar: Piece) -> Player:
    """Return the player whose avatar this is."""
    return world.players[avatar.player]


@compiled
def avatar_of(world: World, player: int) -> Piece:
    """Return the avatar of the player that has this index."""
    return world.pieces[world.players[player].piece]


@compiled
def is_alive(world: World, avatar: Piece) -> bool:
    """Return whether an avatar is in play."""
    return state_of(world, avatar).is_alive


@compiled
def is_pressed(world: World, avatar: Piece, control: int) -> bool:
    """Return whether the player's action in this step presses a control, such as `fireZap`."""
    return player_of(world, avatar).controls[control] == 1


@compiled
def sleep(world: World, piece: Piece) -> None:
    """Leave out a piece's `update`, until it is woken or enters a state. It would do nothing."""
    updating = piece.components & world.level.update_components
    # Another of its components may have work to do.
    if updating & updating - 1 == 0:
        world.awake[piece.id >> 6] &= ~(1 << (piece.id & 63))


@compiled
def wake(world: World, piece: Piece) -> None:
    """Call a piece's `update` from the next step on. An `update` itself must not wake a piece."""
    if piece.components & world.level.update_components:
        world.awake[piece.id >> 6] |= 1 << (piece.id & 63)


@compiled
def end_episode(world: World) -> None:
    """Make this frame the episode's last."""
    world.is_running = False


@compiled
def emit(world: World, code: int, first: float, second: float, third: float) -> Any:
    """Add an event with its first three values, and return its record, for any others."""
    event = world.events.items[grow(world.events)]
    event.code = code
    event.values[0] = first
    event.values[1] = second
    event.values[2] = third
    return event


@compiled
def _request(world: World, kind: int, piece: Piece, first: int, second: int, third: int) -> None:
    request = world.requests.items[grow(world.requests)]
    request.kind = kind
    request.piece = piece.id
    request.first = first
    request.second = second
    request.third = third


@compiled
def set_state(world: World, piece: Piece, state: int) -> None:
    """Put a piece in a state. If that state's layer is taken in its cell, the request waits."""
    piece.pending += 1
    _request(world, SET_STATE, piece, state, 0, 0)


@compiled
def show_state(world: World, piece: Piece, state: int) -> None:
    """`set_state`, for a piece on which entering the same state again would have no effect."""
    if piece.state != state or piece.pending:
        set_state(world, piece, state)


@compiled
def move(world: World, piece: Piece, direction: int) -> None:
    """Move a piece by one cell: 0 is forwards, 1 to its right, 2 backwards and 3 to its left."""
    _request(world, MOVE, piece, direction, 0, 0)


@compiled
def turn(world: World, piece: Piece, quarters: int) -> None:
    """Turn a piece clockwise."""
    _request(world, TURN, piece, quarters, 0, 0)


@compiled
def face(world: World, piece: Piece, orientation: int) -> None:
    """Set a piece's orientation: 0 is north, 1 east, 2 south and 3 west."""
    _request(world, FACE, piece, orientation, 0, 0)


@compiled
def teleport(world: World, piece: Piece, x: int, y: int) -> None:
    """Move a piece to a position if that is free, with a random orientation."""
    _request(world, TELEPORT, piece, x, y, 0)


@compiled
def teleport_to_group(world: World, piece: Piece, group: int, state: int) -> None:
    """Put a piece in a state, in the cell of a random member of a group that has room for it."""
    _request(world, TELEPORT_TO_GROUP, piece, group, state, 0)


@compiled
def fire(world: World, piece: Piece, hit: int, length: int, radius: int) -> None:
    """Fire a beam forwards, with `radius` further lanes on each side."""
    _request(world, FIRE, piece, hit, length, radius)


@compiled
def connect(world: World, piece: Piece, other: Piece) -> None:
    """Make two pieces move together, with all that they are connected to."""
    _request(world, CONNECT, piece, other.id, 0, 0)


@compiled
def disconnect(world: World, piece: Piece) -> None:
    """Let a piece move by itself again."""
    _request(world, DISCONNECT, piece, 0, 0, 0)
