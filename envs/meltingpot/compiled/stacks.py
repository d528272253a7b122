"""The table of the stacks of sprites that have occurred so far. Many threads can add to it at once.

A stack is a smaller stack with one sprite on top, and stack 0 is the empty one, which is black. A
game shows only some thousands of them, so each is blended once, and a view is a grid of stacks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import numpy as np

from envs.compiling import Kernel, compiled, inlined
from envs.meltingpot.compiled.intrinsics import compare_and_swap, fence, fetch_and_add
from envs.meltingpot.pixels import SPRITE

UNKNOWN = -1
# A slot holds a key above a stack's number. That number is 0 while the stack is being blended.
_NUMBER_BITS = 23
_NUMBERS = 2**_NUMBER_BITS - 1
_SLOTS_PER_STACK = 4
_MAX_PROBES = 64
# To Numba this is `int`, except that `int` keeps a narrower type as it is.
int64 = cast(Callable[[Any], int], np.int64)


class Tables(NamedTuple):
    """The sprites and their stacks. A sprite here is 4 × its number + its orientation."""

    # uint8 [sprites, 8, 8, 4].
    pictures: np.ndarray
    # [viewpoints, sprites]: the sprite that is shown instead. A viewpoint is 4 × the viewer + its
    # orientation, and the viewer after the players sees the whole world.
    shown: np.ndarray
    # bool [sides, sprites]: whether a side's stacks have the sprite. A single side has them all.
    is_stacked: np.ndarray
    # [1]: the number of stacks. Threads that race for the last ones count it past the capacity.
    size: np.ndarray
    # [capacity, 2]: the stack below, and the sprite on top.
    links: np.ndarray
    # A hash table with open addressing, from those two to the stack.
    slots: np.ndarray
    # [viewpoints, capacity + 1]: the stack that is shown instead, or UNKNOWN.
    seen: np.ndarray
    # uint8 [capacity, 8, 8, 3], and their mean colours [capacity, 4] with a byte of padding.
    pixels: np.ndarray
    means: np.ndarray

    @classmethod
    def empty(
        cls, pictures: np.ndarray, shown: np.ndarray, is_stacked: np.ndarray, capacity: int
    ) -> Self:
        """Return tables that have only the empty stack. `capacity` is a power of two."""
        seen = np.full((len(shown), capacity + 1), UNKNOWN, np.int32)
        seen[:, 0] = 0
        return cls(
            *(pictures, shown, is_stacked),
            np.ones(1, np.int64),
            np.zeros((capacity, 2), np.int32),
            np.zeros(_SLOTS_PER_STACK * capacity, np.int64),
            seen,
            np.zeros((capacity, SPRITE, SPRITE, 3), np.uint8),
            np.zeros((capacity, 4), np.uint8),
        )

    def doubled(self) -> Self:
        """Return tables with twice the capacity, in which every stack has the same number."""
        if 2 * len(self.links) > _NUMBERS + 1:
            raise RuntimeError("The game's sprites overlap in too many ways. Set env.engine: lua")
        larger = self.empty(self.pictures, self.shown, self.is_stacked, 2 * len(self.links))
        _add_all(larger, self.links[1 : self.size[0]])
        larger.seen[:, : self.seen.shape[1]] = self.seen
        return larger


@inlined
def no_room(tables: Tables) -> int:
    """Return the number that stands for any stack that the tables have no room for."""
    return len(tables.links)


@inlined
def stack_with(tables: Tables, below: int, sprite: int) -> int:
    """Return the stack that has a sprite on top of another, adding it if it is new."""
    key, probe = _key(below, sprite), 0
    while probe < _MAX_PROBES:
        entry = tables.slots[_slot(tables.slots, key, probe)]
        stack = entry - (key << _NUMBER_BITS)
        if 0 < stack <= _NUMBERS:
            return int64(stack)
        probe += 1 if entry else _MAX_PROBES
    return _add(tables, below, sprite)


@compiled
def learn(tables: Tables, viewpoint: int, stack: int) -> int:
    """Return how a stack looks from a viewpoint. Threads that race here write the same values."""
    seen = tables.seen[viewpoint]
    if stack == no_room(tables):
        return stack
    while seen[stack] == UNKNOWN:
        # It begins with the lowest part that is unknown.
        part = stack
        while seen[tables.links[part, 0]] == UNKNOWN:
            part = int64(tables.links[part, 0])
        sprite = tables.shown[viewpoint, tables.links[part, 1]]
        shown = stack_with(tables, int64(seen[tables.links[part, 0]]), int64(sprite))
        if shown == no_room(tables):
            return shown
        seen[part] = shown
    return int64(seen[stack])


@inlined
def mixed(below: int, above: int, alpha: int) -> int:
    """Return one channel of a pixel that is drawn over another."""
    return ((255 - int64(alpha)) * below + int64(alpha) * above + 127) // 255


@inlined
def mean_of(total: int) -> int:
    """Return the mean of a tile's pixels in one channel. A half goes to the even neighbour."""
    return (total + SPRITE**2 // 2 - 1 + (total // SPRITE**2 & 1)) // SPRITE**2


@inlined
def _key(below: int, sprite: int) -> int:
    return (below << 16 | sprite) + 1


@inlined
def _slot(slots: np.ndarray, key: int, probe: int) -> np.uint64:
    scattered = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return (scattered + np.uint64(probe)) & np.uint64(len(slots) - 1)


@compiled
def _add(tables: Tables, below: int, sprite: int) -> int:
    """Of the threads that want a stack, the one that claims its slot blends it. The others wait."""
    key = _key(below, sprite)
    claim = key << _NUMBER_BITS
    probe = 0
    # A plain read could be stale on a GPU.
    while probe < _MAX_PROBES and max(below, fetch_and_add(tables.size, 0, 0)) < no_room(tables):
        slot = int64(_slot(tables.slots, key, probe))
        entry = compare_and_swap(tables.slots, slot, 0, claim)
        if entry == 0:
            stack = fetch_and_add(tables.size, 0, 1)
            if stack >= no_room(tables):
                break
            fence()
            _blend(tables, stack, below, sprite)
            fence()
            compare_and_swap(tables.slots, slot, claim, claim | stack)
            return int64(stack)
        if entry >> _NUMBER_BITS != key:
            probe += 1
        elif entry != claim:
            return int64(entry & _NUMBERS)
    return no_room(tables)


@inlined
def _blend(tables: Tables, stack: int, below: int, sprite: int) -> None:
    tables.links[stack, 0] = below
    tables.links[stack, 1] = sprite
    old, new, above = tables.pixels[below], tables.pixels[stack], tables.pictures[sprite]
    for channel in range(3):
        total = 0
        for y in range(SPRITE):
            for x in range(SPRITE):
                colour = mixed(old[y, x, channel], above[y, x, channel], above[y, x, 3])
                new[y, x, channel] = colour
                total += colour
        tables.means[stack, channel] = mean_of(total)


def _add_in_order(tables: Tables, links: np.ndarray) -> None:
    for index in range(len(links)):
        _add(tables, int64(links[index, 0]), int64(links[index, 1]))


_add_all = Kernel(_add_in_order)
