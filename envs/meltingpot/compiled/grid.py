"""Carries out the rules' requests: changes of state, moves and beams."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled import hooks, rules
from envs.meltingpot.compiled.intrinsics import lowest_bit
from envs.meltingpot.compiled.rng import below, swap
from envs.meltingpot.compiled.rules import (
    STEP_X,
    STEP_Y,
    append,
    cell_at,
    grow,
    items,
    state_of,
    state_row,
)
from envs.meltingpot.compiled.world import NONE, Piece, World

# What callbacks request is done in a further pass over the queue, up to this many.
_MAX_PASSES = 129


@compiled
def run_requests(world: World) -> None:
    """Work through the queue, first in, first out. A request that is blocked stays in it."""
    queue = world.requests
    for _ in range(_MAX_PASSES):
        count = queue.size
        kept = 0
        may_change = False
        for index in range(count):
            request = queue.items[index]
            is_done = _run(world, request)
            # A blocked change of state draws nothing, so trying it again alone is pointless.
            may_change |= is_done or request.kind != rules.SET_STATE
            if not is_done:
                queue.items[kept] = request
                kept += 1
        for index in range(count, queue.size):
            queue.items[kept] = queue.items[index]
            kept += 1
        queue.size = kept
        if not may_change:
            return


@compiled
def _run(world: World, request: Any) -> bool:
    """Carry out a request, and return whether that was possible."""
    piece = world.pieces[request.piece]
    kind = request.kind
    if kind == rules.SET_STATE:
        return _set_state(world, piece, request.first)
    if kind == rules.TELEPORT_TO_GROUP:
        return _teleport_to_group(world, piece, request.first, request.second)
    if kind == rules.MOVE:
        way = (piece.orientation + request.first) % 4
        _shift(world, piece, STEP_X[way], STEP_Y[way], piece.orientation)
    elif kind == rules.TELEPORT:
        _shift(world, piece, request.first - piece.x, request.second - piece.y, below(world.rng, 4))
    elif kind == rules.TURN or kind == rules.FACE:
        piece.orientation = (request.first + (piece.orientation if kind == rules.TURN else 0)) % 4
        if piece.layer != NONE:
            occupy(world, piece)
    elif kind == rules.FIRE:
        _fire(world, piece, request.first, request.second, request.third)
    elif kind == rules.CONNECT:
        _connect(world, piece, world.pieces[request.first])
    else:
        _before(world, piece).connected = piece.connected
        piece.connected = piece.id
    return True


@compiled
def _before(world: World, piece: Piece) -> Piece:
    """Return the member of a piece's ring that leads to it."""
    before = piece
    while before.connected != piece.id:
        before = world.pieces[before.connected]
    return before


@compiled
def _connect(world: World, piece: Piece, other: Piece) -> None:
    """Join two rings. Their order is that of the callbacks when they move."""
    member = piece
    while member.id != other.id and member.connected != piece.id:
        member = world.pieces[member.connected]
    if member.id == other.id:
        return
    if other.connected == other.id:
        other.connected = piece.connected
        piece.connected = other.id
    elif piece.connected == piece.id:
        _before(world, other).connected = piece.id
        piece.connected = other.id
    else:
        member.connected = other.connected
        other.connected = piece.id


@compiled
def draw_sprite(world: World, cell: int, layer: int, sprite: int) -> None:
    """Show 4 × a sprite + its orientation, or NONE, on one layer of a cell."""
    screen = world.screen
    if screen.sprites[cell, layer] != sprite:
        screen.sprites[cell, layer] = sprite
        if not screen.has_changed[cell]:
            screen.has_changed[cell] = True
            append(screen.changed, cell)


@compiled
def occupy(world: World, piece: Piece) -> None:
    """Enter a piece that has a layer into its cell, and draw it there."""
    cell = cell_at(world, piece.x, piece.y)
    sprite = state_of(world, piece).sprite
    world.occupants[cell, piece.layer] = piece.id
    draw_sprite(
        world, cell, piece.layer, NONE if sprite == NONE else 4 * sprite + piece.orientation
    )


@compiled
def _vacate(world: World, piece: Piece) -> None:
    if piece.layer != NONE:
        cell = cell_at(world, piece.x, piece.y)
        world.occupants[cell, piece.layer] = NONE
        draw_sprite(world, cell, piece.layer, NONE)


@compiled
def _notify_contacts(world: World, piece: Piece, is_entering: bool) -> None:
    """Call `on_enter` or `on_leave` between a piece and the others in its cell."""
    has_contact = state_of(world, piece).has_contact
    if not has_contact and not piece.components & world.level.contact_components:
        return
    cell = cell_at(world, piece.x, piece.y)
    for layer in range(world.level.piece_layers):
        occupant = world.occupants[cell, layer]
        if occupant != NONE and occupant != piece.id:
            other = world.pieces[occupant]
            if has_contact:
                _notify(world, other, piece, is_entering)
            if state_of(world, other).has_contact:
                _notify(world, piece, other, is_entering)


@compiled
def _notify(world: World, piece: Piece, avatar: Piece, is_entering: bool) -> None:
    if is_entering:
        hooks.on_enter(world, piece, avatar)
    else:
        hooks.on_leave(world, piece, avatar)


@compiled
def enter_state(world: World, piece: Piece, state: int, old_groups: int) -> None:
    """Give a piece that is in no cell the layer and groups of a state, and enter it in its cell."""
    piece.state_row = state_row(world, piece, state)
    piece.state = state
    piece.since = world.frame
    rules.wake(world, piece)
    piece.layer = state_of(world, piece).layer
    if piece.layer != NONE:
        occupy(world, piece)
    groups = state_of(world, piece).groups
    changes = groups ^ old_groups
    while changes:
        index = lowest_bit(changes)
        if groups >> index & 1:
            append(world.groups[index], piece.id)
        else:
            _remove(world.groups[index], piece.id)
        changes &= changes - 1


@compiled
def _remove(group: Any, member: int) -> None:
    """Take a piece out of a group, and keep the others' order."""
    kept = 0
    for other in items(group):
        if other != member:
            group.items[kept] = other
            kept += 1
    group.size = kept


@compiled
def _set_state(world: World, piece: Piece, state: int) -> bool:
    layer = world.level.states[state_row(world, piece, state)].layer
    if layer != piece.layer:
        if layer != NONE and rules.piece_at(world, piece.x, piece.y, layer) != NONE:
            return False
        if piece.layer != NONE:
            _notify_contacts(world, piece, False)
            _vacate(world, piece)
    piece.pending -= 1
    old_state = piece.state
    enter_state(world, piece, state, state_of(world, piece).groups)
    hooks.on_state_change(world, piece, old_state)
    if layer != NONE:
        _notify_contacts(world, piece, True)
    return True


@compiled
def _teleport_to_group(world: World, piece: Piece, group: int, state: int) -> bool:
    layer = world.level.states[state_row(world, piece, state)].layer
    members = items(world.groups[group])
    for tried in range(len(members)):
        chosen = tried + below(world.rng, len(members) - tried)
        target = world.pieces[members[chosen]]
        occupant = rules.piece_at(world, target.x, target.y, layer)
        if occupant == NONE or occupant == piece.id:
            break
        swap(members, tried, chosen)
    else:
        return False
    orientation = below(world.rng, 4)
    _vacate(world, piece)
    _notify_contacts(world, piece, False)
    piece.x = target.x
    piece.y = target.y
    piece.orientation = orientation
    old_state = piece.state
    if state == old_state:
        occupy(world, piece)
    else:
        enter_state(world, piece, state, state_of(world, piece).groups)
        hooks.on_state_change(world, piece, old_state)
    _notify_contacts(world, piece, True)
    return True


@compiled
def _shift(world: World, piece: Piece, step_x: int, step_y: int, orientation: int) -> None:
    """Move a piece with those connected to it. If one is blocked, all enter their own cell anew."""
    if piece.layer == NONE:
        if cell_at(world, piece.x + step_x, piece.y + step_y) != NONE:
            piece.x += step_x
            piece.y += step_y
            piece.orientation = orientation
        return
    count = 1
    member = world.pieces[piece.connected]
    while member.id != piece.id:
        member = world.pieces[member.connected]
        count += 1
    for _ in range(count):
        _notify_contacts(world, member, False)
        _vacate(world, member)
        member = world.pieces[member.connected]
    is_free = True
    for _ in range(count):
        cell = cell_at(world, member.x + step_x, member.y + step_y)
        if cell == NONE or member.layer == NONE or world.occupants[cell, member.layer] != NONE:
            is_free = False
        member = world.pieces[member.connected]
    if is_free:
        piece.orientation = orientation
    for _ in range(count):
        if is_free:
            cell = cell_at(world, member.x + step_x, member.y + step_y)
            member.y, member.x = divmod(cell, world.screen.width)
        if member.layer != NONE:
            occupy(world, member)
            _notify_contacts(world, member, True)
        member = world.pieces[member.connected]


@compiled
def _fire(world: World, piece: Piece, hit: int, length: int, radius: int) -> None:
    """Fire the left lanes, the right lanes and then the middle one. Outer lanes are shorter."""
    if piece.layer == NONE:
        return
    ahead = piece.orientation
    for side in ((ahead + 3) % 4, (ahead + 1) % 4):
        for lane in range(1, radius + 1):
            x = piece.x + lane * STEP_X[side]
            y = piece.y + lane * STEP_Y[side]
            if not _fire_lane(world, piece, hit, x, y, length - lane + 1):
                break
    _fire_lane(world, piece, hit, piece.x + STEP_X[ahead], piece.y + STEP_Y[ahead], length)


@compiled
def _fire_lane(world: World, piece: Piece, hit: int, x: int, y: int, length: int) -> bool:
    """Hit the cells from a position on, until one blocks. Return whether the first one did not."""
    ahead = piece.orientation
    look = world.level.hits[hit]
    for distance in range(length):
        cell = cell_at(world, x + distance * STEP_X[ahead], y + distance * STEP_Y[ahead])
        if cell == NONE or _hit_cell(world, piece, hit, cell):
            return distance > 0
        beam = world.beams.items[grow(world.beams)]
        beam.cell = cell
        beam.layer = look.layer
        beam.sprite = 4 * look.sprite + ahead
    return True


@compiled
def _hit_cell(world: World, hitter: Piece, hit: int, cell: int) -> bool:
    """Hit every piece in a cell, and return whether any of them blocks the beam."""
    is_blocked = False
    for layer in range(world.level.piece_layers):
        occupant = world.occupants[cell, layer]
        if occupant != NONE:
            piece = world.pieces[occupant]
            is_blocked |= hooks.on_hit(world, piece, hitter, hit)
            is_blocked |= rules.prefab_of(world, piece).blocks >> hit & 1 == 1
    return is_blocked


@compiled
def draw_beams(world: World) -> None:
    """Draw this frame's beams, over any piece on their layer."""
    for beam in items(world.beams):
        draw_sprite(world, beam.cell, beam.layer, beam.sprite)


@compiled
def erase_beams(world: World) -> None:
    """Take the last frame's beams off the screen."""
    for beam in items(world.beams):
        draw_sprite(world, beam.cell, beam.layer, NONE)
        occupant = world.occupants[beam.cell, beam.layer]
        if occupant != NONE:
            occupy(world, world.pieces[occupant])
    world.beams.size = 0
