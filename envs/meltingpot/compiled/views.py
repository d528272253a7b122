"""Draws what players see, from a table of the stacks of sprites that have occurred so far.

A stack is a smaller stack with one sprite on top, and stack 0 is the empty one, which is black. A
game shows only some hundreds of them, so each is blended once, and a view is a grid of stacks.

Bars of stamina show only to viewers who face one way, and their overlaps would make stacks without
end. So with such sprites, a cell has a stack for each side, of only what shows from there.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from envs.compiling import Kernel, compiled, inlined
from envs.meltingpot.compiled.painting import paint, paint_means
from envs.meltingpot.compiled.rules import items
from envs.meltingpot.compiled.sprites import Facings
from envs.meltingpot.compiled.world import MAX_CELLS, MAX_LAYERS, NONE
from envs.meltingpot.pixels import SPRITE

_BUCKETS = 2**16
_FIRST_CAPACITY = 2**11
_UNKNOWN = -1
_OFF_THE_MAP = -(2**20)
# To Numba this is `int`, except that `int` keeps a narrower type as it is.
_int64 = cast(Callable[[Any], int], np.int64)


class Tables(NamedTuple):
    """The arrays of a `Renderer`. A sprite here is 4 × its number + its orientation."""

    # uint8 [sprites, 8, 8, 4].
    pictures: np.ndarray
    # [viewpoints, sprites]: the sprite that is shown instead. A viewpoint is 4 × the viewer + its
    # orientation, and the viewer after the players sees the whole world.
    shown: np.ndarray
    # bool [sides, sprites]: whether a side's stacks have the sprite. A single side has them all.
    is_stacked: np.ndarray
    # [1]: the number of stacks.
    size: np.ndarray
    # [stacks, 3]: the stack below, the sprite on top, and the next stack in the same bucket.
    links: np.ndarray
    # The first stack in each bucket of a hash table, or 0.
    buckets: np.ndarray
    # [viewpoints, stacks]: the stack that is shown instead, once that is known.
    seen: np.ndarray
    # uint8 [stacks, 8, 8, 3], and their mean colours [stacks, 4] with a byte of padding.
    pixels: np.ndarray
    means: np.ndarray
    # Scratch [2, cells]: the parts of a cell's number that a view's rows and its columns give.
    offsets: np.ndarray
    # Scratch [layers]: the sprites of one cell, from the bottom up.
    present: np.ndarray


class Renderer:
    """Keeps the sprites and stacks of a batch of games. A stack's number never changes."""

    def __init__(self, viewers: int) -> None:
        self._numbers: dict[tuple[str, Facings], int] = {}
        self._swaps: list[dict[int, int]] = [{} for _ in range(viewers)]
        self._tables = Tables(
            np.zeros((0, SPRITE, SPRITE, 4), np.uint8),
            np.zeros((4 * viewers, 0), np.int32),
            np.zeros((0, 0), bool),
            np.ones(1, np.int64),
            np.zeros((1, 3), np.int32),
            np.zeros(_BUCKETS, np.int32),
            np.zeros((4 * viewers, 1), np.int32),
            np.zeros((1, SPRITE, SPRITE, 3), np.uint8),
            np.zeros((1, 4), np.uint8),
            np.zeros((2, MAX_CELLS), np.int64),
            np.zeros(MAX_LAYERS, np.int64),
        )
        self._grow(_FIRST_CAPACITY)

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

    def stacks(self, screens: np.ndarray, ahead: int, left: int, out: np.ndarray) -> None:
        """Write the players' views into `out`, int32 [games, players, rows, columns].

        A player stands in row `ahead` and column `left`. With `ahead` as NONE, write the world.
        """
        if len(self._tables.pictures) < 4 * len(self._numbers):
            self._load_sprites()
        while not _look(self._tables, screens, ahead, left, out):
            self._grow(2 * len(self._tables.links))

    def paint(self, stacks: np.ndarray, downsample: bool) -> np.ndarray:
        """Return pictures uint8 [..., height, width, 3] for `stacks` [..., rows, columns]."""
        return paint_means(self._tables.means, stacks) if downsample else paint(self.tiles, stacks)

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

    def _grow(self, capacity: int) -> None:
        def longer(array: np.ndarray) -> np.ndarray:
            return np.pad(array, [(0, capacity - len(array))] + [(0, 0)] * (array.ndim - 1))

        old = self._tables
        seen = np.pad(old.seen, [(0, 0), (0, capacity - len(old.links))], constant_values=_UNKNOWN)
        self._tables = old._replace(
            links=longer(old.links),
            seen=np.ascontiguousarray(seen),
            pixels=longer(old.pixels),
            means=longer(old.means),
        )


def _look_at(tables: Tables, screens: np.ndarray, ahead: int, left: int, out: np.ndarray) -> bool:
    """Do `Renderer.stacks`. Return False if the tables are full, and the call must be repeated."""
    _, players, rows, columns = out.shape
    down, across = tables.offsets[0, :rows], tables.offsets[1, :columns]
    has_sides = len(tables.is_stacked) > 1
    for game in range(len(screens)):
        screen = screens[game]
        if not (_update_sides(tables, screen) if has_sides else _update_stacks(tables, screen)):
            return False
        for player in range(players):
            camera = screen.cameras[player]
            if ahead == NONE:
                viewpoint = len(tables.seen) - 4
                _aim(screen, 0, 0, 0, down, across)
            elif camera.orientation == NONE:
                out[game, player] = 0
                continue
            else:
                turns = _int64(camera.orientation)
                viewpoint = 4 * player + turns
                x = camera.x + (-left, ahead, left, -ahead)[turns]
                y = camera.y + (-ahead, -left, ahead, left)[turns]
                _aim(screen, x, y, turns, down, across)
            stacks = screen.stacks[viewpoint % 4 if has_sides else 0]
            while True:
                unknown = _view(stacks, tables.seen[viewpoint], down, across, out[game, player])
                if not unknown:
                    break
                if not _learn(tables, viewpoint, unknown):
                    return False
    return True


_look = Kernel(_look_at)


@compiled
def _update_stacks(tables: Tables, screen: Any) -> bool:
    changed = screen.changed
    links, buckets, layers = tables.links, tables.buckets, items(screen.layers)
    while changed.size:
        cell = changed.items[changed.size - 1]
        sprites = screen.sprites[cell]
        stack = 0
        for layer in layers:
            sprite = _int64(sprites[np.uint16(layer)])
            if sprite != NONE:
                known = _find(links, buckets, stack, sprite)
                stack = known if known else _stack_with(tables, stack, sprite)
                if stack == _UNKNOWN:
                    return False
        screen.stacks[0, cell] = stack
        screen.has_changed[cell] = False
        changed.size -= 1
    return True


@compiled
def _update_sides(tables: Tables, screen: Any) -> bool:
    """`_update_stacks` for four sides. Doing one side this way slows the other levels."""
    changed, is_stacked, present = screen.changed, tables.is_stacked, tables.present
    links, buckets, layers = tables.links, tables.buckets, items(screen.layers)
    while changed.size:
        cell = changed.items[changed.size - 1]
        sprites = screen.sprites[cell]
        count = 0
        for layer in layers:
            present[np.uint64(count)] = sprite = _int64(sprites[np.uint16(layer)])
            count += sprite != NONE
        for side in range(len(is_stacked)):
            stack = 0
            for index in range(count):
                sprite = present[np.uint64(index)]
                if is_stacked[side, np.uint16(sprite)]:
                    known = _find(links, buckets, stack, sprite)
                    stack = known if known else _stack_with(tables, stack, sprite)
                    if stack == _UNKNOWN:
                        return False
            screen.stacks[side, cell] = stack
        screen.has_changed[cell] = False
        changed.size -= 1
    return True


@inlined
def _aim(screen: Any, x: int, y: int, turns: int, down: np.ndarray, across: np.ndarray) -> None:
    """Fill in the offsets of a view that has this position in its top left corner."""
    xs, ys = (across, down) if turns % 2 == 0 else (down, across)
    _offsets(xs, x, 1 if turns == 0 or turns == 3 else -1, screen.width, 1, screen.is_torus)
    _offsets(ys, y, 1 if turns < 2 else -1, screen.height, screen.width, screen.is_torus)


@inlined
def _offsets(out: np.ndarray, first: int, step: int, size: int, stride: int, wraps: bool) -> None:
    for index in range(len(out)):
        coordinate = first + index * step
        if 0 <= coordinate < size:
            out[index] = stride * coordinate
        else:
            out[index] = stride * (coordinate % size) if wraps else _OFF_THE_MAP


@inlined
def _view(
    stacks: np.ndarray, seen: np.ndarray, down: np.ndarray, across: np.ndarray, view: np.ndarray
) -> int:
    """Write a view. Return 0, or else the first stack of which it is unknown how it is seen."""
    for row in range(len(down)):
        line = down[row]
        for column in range(len(across)):
            # A cell off the map becomes the last one, which is always empty.
            stack = stacks[min(np.uint64(line + across[column]), np.uint64(MAX_CELLS))]
            shown = seen[np.uint32(stack)]
            if shown == _UNKNOWN:
                return _int64(stack)
            view[row, column] = shown
    return 0


@compiled
def _learn(tables: Tables, viewpoint: int, stack: int) -> bool:
    """Find how a stack looks from a viewpoint, beginning with the lowest part that is unknown."""
    seen = tables.seen[viewpoint]
    while seen[stack] == _UNKNOWN:
        part = stack
        while seen[tables.links[part, 0]] == _UNKNOWN:
            part = tables.links[part, 0]
        sprite = tables.shown[viewpoint, tables.links[part, 1]]
        seen[part] = _stack_with(tables, _int64(seen[tables.links[part, 0]]), _int64(sprite))
        if seen[part] == _UNKNOWN:
            return False
    return True


@inlined
def _bucket(below: int, sprite: int) -> np.uint64:
    return np.uint64((below * 40503 + sprite * 97) & (_BUCKETS - 1))


@inlined
def _find(links: np.ndarray, buckets: np.ndarray, below: int, sprite: int) -> int:
    """Return the stack that has a sprite on top of another stack, or 0 if there is none yet."""
    stack = np.uint32(buckets[_bucket(below, sprite)])
    while stack and (links[stack, 0] != below or links[stack, 1] != sprite):
        stack = np.uint32(links[stack, 2])
    return _int64(stack)


@compiled
def _stack_with(tables: Tables, below: int, sprite: int) -> int:
    """Return `_find`, adding the stack if it is new. Without room for it, return `_UNKNOWN`."""
    links = tables.links
    stack = _find(links, tables.buckets, below, sprite)
    if stack:
        return stack
    bucket = _bucket(below, sprite)
    stack = tables.size[0]
    if stack == len(links):
        return _UNKNOWN
    tables.size[0] += 1
    links[stack, 0] = below
    links[stack, 1] = sprite
    links[stack, 2] = tables.buckets[bucket]
    tables.buckets[bucket] = stack
    _blend(tables.pixels[below], tables.pictures[sprite], tables.pixels[stack], tables.means[stack])
    return stack


@compiled
def _blend(below: np.ndarray, above: np.ndarray, pixels: np.ndarray, mean: np.ndarray) -> None:
    for channel in range(3):
        total = 0
        for y in range(SPRITE):
            for x in range(SPRITE):
                alpha = _int64(above[y, x, 3])
                mixed = (255 - alpha) * below[y, x, channel] + alpha * above[y, x, channel]
                pixels[y, x, channel] = (mixed + 127) // 255
                total += pixels[y, x, channel]
        # A half goes to the even neighbour.
        mean[channel] = np.rint(total / SPRITE**2)
