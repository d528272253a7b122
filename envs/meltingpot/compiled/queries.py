"""Finds the pieces in an area, in the order in which Melting Pot's `Transform:query*` lists them.

dmlab2d visits the area's cells in a fixed order, and makes each piece's handle a key of a new Lua
table. Melting Pot reads that table with `pairs`, which for number keys follows the slots of
LuaJIT's hash table. No address or seed goes into those, so the same slots are worked out here.
"""

from typing import Any, TypeAlias

from envs.compiling import compiled
from envs.meltingpot.compiled.rules import append, items, piece_at
from envs.meltingpot.compiled.world import INDEX, NONE, World, record

# A disc or a diamond of this radius fits in a `FOUND`.
MAX_RADIUS = 6
_MAX_FOUND = 128
_LOW_32_BITS = 2**32 - 1

# A list of pieces' ids, to be read with `items`. A component keeps one in its `scene_fields`.
FOUND = record({"size": "int64", "items": (INDEX, _MAX_FOUND), "slots": (INDEX, _MAX_FOUND)})
Found: TypeAlias = Any


@compiled
def query_disc(world: World, found: Found, layer: int, x: int, y: int, radius: int) -> None:
    """Set `found` to a layer's pieces within a straight-line distance of a position."""
    found.size = 0
    near, far = 0, radius
    # Rows come in pairs, from the middle outwards and from the rim inwards.
    while near <= far:
        _add_row(world, found, layer, x - far, x + far, y + near)
        if near:
            _add_row(world, found, layer, x - far, x + far, y - near)
        if (near + 1) ** 2 + far**2 > radius**2:
            if near != far:
                _add_row(world, found, layer, x - near, x + near, y + far)
                _add_row(world, found, layer, x - near, x + near, y - far)
            far -= 1
        near += 1
    _put_in_order(world, found)


@compiled
def query_diamond(world: World, found: Found, layer: int, x: int, y: int, radius: int) -> None:
    """Set `found` to a layer's pieces within some steps of a position."""
    found.size = 0
    for down in range(-radius, radius + 1):
        across = radius - abs(down)
        _add_row(world, found, layer, x - across, x + across, y + down)
    _put_in_order(world, found)


@compiled
def query_rectangle(
    world: World, found: Found, layer: int, left: int, top: int, right: int, bottom: int
) -> None:
    """Set `found` to a layer's pieces in a rectangle, with its edges."""
    found.size = 0
    for y in range(top, bottom + 1):
        _add_row(world, found, layer, left, right, y)
    _put_in_order(world, found)


@compiled
def put_in_order_of_growth(world: World, scratch: Found, pieces: Any) -> None:
    """Reorder a rising list of ids as Lua reads a table to which they were added one by one."""
    # The table's array takes the handles up to `limit`, and its hash table has `room` for others.
    scratch.size = limit = room = 0
    for count in range(1, pieces.size + 1):
        piece = pieces.items[count - 1]
        if _handle(world, piece) <= limit:
            continue
        if scratch.size < room:
            append(scratch, piece)
            continue
        # It is full, so all keys are entered anew.
        _put_in_order(world, scratch)
        append(scratch, piece)
        limit = _array_limit(world, pieces, count)
        kept = 0
        for each in items(scratch):
            scratch.items[kept] = each
            kept += _handle(world, each) > limit
        scratch.size = kept
        room = 2 if kept else 0
        while room < kept:
            room *= 2
    _put_in_order(world, scratch)
    for index in range(scratch.size):
        pieces.items[pieces.size - scratch.size + index] = scratch.items[index]


@compiled
def _array_limit(world: World, pieces: Any, count: int) -> int:
    """Return the size of the array for the first pieces' handles. Over a quarter must be in use."""
    limit = 0
    for index in range(count):
        size = 2
        while size < _handle(world, pieces.items[index]):
            size *= 2
        if 4 * (index + 1) > size:
            limit = size
    return limit


@compiled
def _add_row(world: World, found: Found, layer: int, left: int, right: int, y: int) -> None:
    for x in range(left, right + 1):
        piece = piece_at(world, x, y, layer)
        if piece != NONE:
            append(found, piece)


@compiled
def _put_in_order(world: World, found: Found) -> None:
    """Enter the pieces into a hash table as LuaJIT does, and read them back slot by slot."""
    if found.size < 2:
        return
    size = 2
    while size < found.size:
        size *= 2
    slots = found.slots
    for slot in range(size):
        slots[slot] = NONE
    free = size
    for piece in items(found):
        # Around a small torus, an area can hold a cell twice.
        if world.screen.is_torus and _holds(found, size, piece):
            continue
        slot = _hash(world, piece) & size - 1
        holder = slots[slot]
        if holder != NONE:
            free -= 1
            while slots[free] != NONE:
                free -= 1
            # A key keeps a slot only if its own hash leads there.
            if _hash(world, holder) & size - 1 == slot:
                slot = free
            else:
                slots[free] = holder
        slots[slot] = piece
    found.size = 0
    for slot in range(size):
        if slots[slot] != NONE:
            append(found, slots[slot])


@compiled
def _holds(found: Found, size: int, piece: int) -> bool:
    count = 0
    for slot in range(size):
        count += found.slots[slot] == piece
    return count > 0


@compiled
def _hash(world: World, piece: int) -> int:
    """Return LuaJIT's hash of a piece's handle, which Lua holds as a double."""
    handle = _handle(world, piece)
    # A small whole number has only the double's upper word. The hash takes that without its sign.
    high = 0
    if handle:
        exponent = 0
        while handle >> exponent + 1:
            exponent += 1
        high = (1022 + exponent << 21) + (handle << 21 - exponent)
    low = high
    high = _rotated(high, 14)
    low = low - high & _LOW_32_BITS
    return (_rotated(high, 5) ^ low) - _rotated(low, 13)


@compiled
def _rotated(word: int, places: int) -> int:
    return (word << places | word >> 32 - places) & _LOW_32_BITS


@compiled
def _handle(world: World, piece: int) -> int:
    """Return how many pieces dmlab2d has created before this one. It creates the avatars last."""
    players = items(world.player_order)
    handle = piece + 0
    for position, player in enumerate(players):
        avatar = world.players[player].piece
        if avatar == piece:
            return world.piece_count - len(players) + position
        handle -= avatar < piece
    return handle
