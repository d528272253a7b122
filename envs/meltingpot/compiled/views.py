"""Draws what players see, as grids of `stacks`.

Bars of stamina show only to viewers who face one way, and their overlaps would make stacks without
end. So with such sprites, a cell has a stack for each side, of only what shows from there.

A CPU draws a game in one go, and enlarges the tables when they are full. A GPU shares the same
work among many threads. Its tables cannot grow, so it paints what they lack from the sprites.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from envs.compiling import Kernel, compiled, inlined
from envs.meltingpot.compiled.intrinsics import items, lowest_bit
from envs.meltingpot.compiled.painting import paint, paint_means
from envs.meltingpot.compiled.rules import STEP_X, STEP_Y
from envs.meltingpot.compiled.sprites import Facings
from envs.meltingpot.compiled.stacks import (
    UNKNOWN,
    Tables,
    int64,
    learn,
    mean_of,
    mixed,
    no_room,
    stack_with,
)
from envs.meltingpot.compiled.world import NONE
from envs.meltingpot.pixels import SPRITE

_FIRST_CAPACITY = 2**11


class Renderer:
    """Keeps the sprites and stacks of a batch of games. A stack's number never changes."""

    def __init__(self, viewers: int) -> None:
        self._numbers: dict[tuple[str, Facings], int] = {}
        self._swaps: list[dict[int, int]] = [{} for _ in range(viewers)]
        self._tables = Tables.empty(
            np.zeros((0, SPRITE, SPRITE, 4), np.uint8),
            np.zeros((4 * viewers, 0), np.int32),
            np.zeros((0, 0), bool),
            _FIRST_CAPACITY,
        )

    @property
    def tiles(self) -> np.ndarray:
        """The pictures of all stacks so far, as uint8 [stacks, 8, 8, 3]."""
        return self._tables.pixels[: self._tables.size[0]]

    def add_sprite(self, name: str, facings: Facings) -> int:
        """Return a sprite's number."""
        return self._numbers.setdefault((name, facings), len(self._numbers))

    def swap_sprites(self, viewer: int, swaps: Mapping[int, int]) -> None:
        """Let a viewer see some sprites as others, such as its own avatar in a special colour."""
        self._swaps[viewer] |= swaps

    def empty_tables(self, capacity: int) -> Tables:
        """Return tables with its sprites and without stacks, for a GPU."""
        self._load_sprites()
        return Tables.empty(*self._tables[:3], capacity)

    def stacks(self, screens: np.ndarray, ahead: int, left: int, out: np.ndarray) -> None:
        """Write the players' views into `out`, int32 [games, players, rows, columns].

        A player stands in row `ahead` and column `left`. With `ahead` as NONE, write the world.
        """
        if len(self._tables.pictures) < 4 * len(self._numbers):
            self._load_sprites()
        while not _draw(self._tables, screens, ahead, left, out):
            self._tables = self._tables.doubled()

    def paint(self, stacks: np.ndarray, downsample: bool) -> np.ndarray:
        """Return pictures uint8 [..., height, width, 3] for `stacks` [..., rows, columns]."""
        return paint_means(self._tables.means, stacks) if downsample else paint(self.tiles, stacks)

    def paint_world(self, screen: np.ndarray, downsample: bool) -> np.ndarray:
        """Return the whole of a `screen` [1] as uint8 [height, width, 3]."""
        stacks = np.empty((1, 1, screen["height"][0], screen["width"][0]), np.int32)
        self.stacks(screen, NONE, NONE, stacks)
        return self.paint(stacks[0, 0], downsample)

    def _load_sprites(self) -> None:
        joined = b"".join(facings for _, facings in self._numbers)
        pictures = np.frombuffer(joined, np.uint8).reshape(-1, SPRITE, SPRITE, 4).copy()
        # Sprites that look the same are shown as the first of them, which saves stacks.
        first: dict[bytes, int] = {}
        alike = np.array([first.setdefault(each.tobytes(), i) for i, each in enumerate(pictures)])
        numbers, orientations = divmod(np.arange(len(pictures)), 4)
        viewpoints = []
        for swaps in self._swaps:
            swapped = np.array([swaps.get(number, number) for number in numbers.tolist()])
            viewpoints += [alike[4 * swapped + (orientations - turns) % 4] for turns in range(4)]
        shown = np.array(viewpoints, np.int32)
        has_colour = np.asarray(pictures[..., 3].any(axis=(1, 2)))
        is_visible = np.asarray(has_colour[shown].reshape(-1, 4, len(pictures)).any(axis=0))
        # The screens keep their stacks, so the first sprites decide the number of sides.
        sides = len(self._tables.is_stacked) or (1 if (is_visible == is_visible[0]).all() else 4)
        self._tables = self._tables._replace(
            pictures=pictures, shown=shown, is_stacked=is_visible[:sides]
        )


def _draw_in_turn(
    tables: Tables, screens: np.ndarray, ahead: int, left: int, out: np.ndarray
) -> bool:
    """Do `Renderer.stacks`. Return False if the tables are full, and the call must be repeated."""
    for game in range(len(screens)):
        screen = screens[game]
        if not _restack(tables, screen, 0, 1):
            return False
        screen.changed.size = 0
        for player in range(out.shape[1]):
            if not _look(tables, screen, player, ahead, left, out[game, player], 0, 1):
                return False
    return True


_draw = Kernel(_draw_in_turn)


@compiled
def restack_part(
    index: int, tables: Tables, screens: np.ndarray, places: np.ndarray, parts: int
) -> None:
    """Restack one of `parts` parts of a screen. `places` [games] are in `screens`, or NONE."""
    game, part = divmod(index, parts)
    if places[game] != NONE:
        _restack(tables, screens[places[game]], part, parts)


@compiled
def look_along_row(
    index: int,
    tables: Tables,
    screens: np.ndarray,
    places: np.ndarray,
    ahead: int,
    left: int,
    out: np.ndarray,
) -> None:
    """Write one row of the views `out` [games, players, rows, columns], after `restack_part`."""
    game, player, row = _row_of(index, out)
    if places[game] != NONE:
        screen = screens[places[game]]
        screen.changed.size = 0
        _look(tables, screen, player, ahead, left, out[game, player], row, out.shape[2])


@compiled
def paint_row_from_sprites(
    index: int,
    tables: Tables,
    screens: np.ndarray,
    places: np.ndarray,
    views: np.ndarray,
    out: np.ndarray,
) -> None:
    """Paint those cells in one row of the `views` that have no stack, as the tables are full.

    `out` is uint8 [games, players, height, width, 3], with 1 or 8 pixels to the side of a cell.
    """
    game, player, row = _row_of(index, views)
    screen, picture = screens[places[game]], out[game, player]
    is_small = len(picture) == views.shape[2]
    for column in range(views.shape[3]):
        cell = ~int64(views[game, player, row, column])
        if cell < 0:
            continue
        shown = tables.shown[4 * player + screen.cameras[player].orientation]
        for channel in range(3):
            total = 0
            for pixel in range(SPRITE**2):
                y, x = divmod(pixel, SPRITE)
                colour = 0
                for layer in items(screen.layers):
                    if screen.sprites[cell, layer] != NONE:
                        above = tables.pictures[shown[screen.sprites[cell, layer]], y, x]
                        colour = mixed(colour, above[channel], above[3])
                total += colour
                if not is_small:
                    picture[SPRITE * row + y, SPRITE * column + x, channel] = colour
            if is_small:
                picture[row, column, channel] = mean_of(total)


@inlined
def _row_of(index: int, views: np.ndarray) -> tuple[int, int, int]:
    view, row = divmod(index, views.shape[2])
    game, player = divmod(view, views.shape[1])
    return game, player, row


@inlined
def _restack(tables: Tables, screen: Any, first: int, step: int) -> bool:
    """Find the stacks of every `step`th cell that has changed. Return whether all had room."""
    layers = items(screen.layers)
    has_room = True
    index = screen.changed.size - 1 - first
    while index >= 0:
        cell = np.uint16(screen.changed.items[np.uint64(index)])
        if len(tables.is_stacked) > 1:
            has_room &= _restack_sides(tables, screen, cell)
        else:
            sprites, stack = screen.sprites[cell], 0
            for layer in layers:
                sprite = int64(sprites[np.uint16(layer)])
                if sprite != NONE:
                    stack = stack_with(tables, stack, sprite)
            screen.stacks[0, cell] = stack
            has_room &= stack != no_room(tables)
        screen.has_changed[cell] = False
        index -= step
    return has_room


@inlined
def _restack_sides(tables: Tables, screen: Any, cell: np.uint16) -> bool:
    """Find a cell's stack for each side. Doing a single side this way slows the other levels."""
    sprites, layers = screen.sprites[cell], items(screen.layers)
    has_room, present = True, 0
    for place in range(len(layers)):
        present |= int64(sprites[np.uint16(layers[np.uint64(place)])] != NONE) << place
    for side in range(4):
        stack, rest = 0, present
        while rest:
            sprite = np.uint16(sprites[np.uint16(layers[np.uint64(lowest_bit(rest))])])
            if tables.is_stacked[side, sprite]:
                stack = stack_with(tables, stack, int64(sprite))
            rest &= rest - 1
        screen.stacks[side, cell] = stack
        has_room &= stack != no_room(tables)
    return has_room


@inlined
def _look(
    tables: Tables,
    screen: Any,
    player: int,
    ahead: int,
    left: int,
    view: np.ndarray,
    first: int,
    step: int,
) -> bool:
    """Write every `step`th row of a view. Return whether all its stacks had room.

    A cell whose stack had none is written as ~ its number.
    """
    camera = screen.cameras[player]
    turns = int64(camera.orientation)
    if ahead == NONE:
        aim = len(tables.seen) - 4, 0, 0, 0
    elif turns == NONE:
        # A player that is off the map sees black.
        aim = 0, NONE, 0, 0
    else:
        x = camera.x + ahead * STEP_X[turns] + left * STEP_Y[turns]
        y = camera.y + ahead * STEP_Y[turns] - left * STEP_X[turns]
        aim = 4 * player + turns, turns, x, y
    return _scan(tables, screen, aim, view, first, step, False) or _scan(
        tables, screen, aim, view, first, step, True
    )


@inlined
def _scan(
    tables: Tables,
    screen: Any,
    aim: tuple[int, int, int, int],
    view: np.ndarray,
    first: int,
    step: int,
    learns: bool,
) -> bool:
    """Do `_look` for a viewpoint, its orientation and the position of the top left corner.

    Unless it `learns`, it gives up at a stack that is unknown from there. That is much faster.
    """
    viewpoint, turns, x, y = aim
    seen = tables.seen[viewpoint]
    stacks = screen.stacks[turns & len(tables.is_stacked) - 1]
    is_torus = screen.is_torus != 0 and turns != NONE
    width = int64(screen.width)
    height = 0 if turns == NONE else int64(screen.height)
    # The map's size and stride along a row and down a column, where each begins, and its way.
    length, stride, start = (width, 1, x) if turns & 1 == 0 else (height, width, y)
    depth, pitch, top = (height, width, y) if turns & 1 == 0 else (width, 1, x)
    way, down = 1 - (turns & 2), 1 - (turns + 1 & 2)
    rows, columns = view.shape
    has_room, end = True, 0
    # The map's edges cut the view into bands of columns.
    while end < columns:
        begin = end
        along = _wrapped(start + way * begin, length) if is_torus else start + way * begin
        passed = along if way > 0 else length - 1 - along
        if passed < length:
            end = min(columns, begin + (length - passed if passed >= 0 else -passed))
        else:
            end = columns
        row = first
        while row < rows:
            level = _wrapped(top + down * row, depth) if is_torus else top + down * row
            is_inside = 0 <= passed < length and 0 <= level < depth
            # The last cell is always empty, and stands for those off the map.
            cell = level * pitch + along * stride if is_inside else len(stacks) - 1
            hop = way * stride if is_inside else 0
            line = view[np.uint64(row)]
            for column in range(begin, end):
                stack = np.uint32(stacks[np.uint64(cell)])
                shown = int64(seen[stack])
                if shown == UNKNOWN:
                    if not learns:
                        return False
                    shown = learn(tables, viewpoint, int64(stack))
                    if shown == no_room(tables):
                        shown, has_room = ~cell, False
                line[np.uint64(column)] = shown
                cell += hop
            row += step
    return has_room


@inlined
def _wrapped(coordinate: int, size: int) -> int:
    while not 0 <= coordinate < size:
        coordinate += size if coordinate < 0 else -size
    return coordinate
