"""Turns grids of stacks into pictures, by copying whole machine words."""

import numpy as np

from envs.compiling import Loop, inlined
from envs.meltingpot.pixels import SPRITE

# A line of a tile is 8 pixels of 3 bytes.
_WORDS_PER_LINE = 3


def paint(tiles: np.ndarray, stacks: np.ndarray) -> np.ndarray:
    """Return pictures uint8 [..., 8 × rows, 8 × columns, 3] for `stacks` [..., rows, columns].

    `tiles` is uint8 [stacks, 8, 8, 3].
    """
    *leading, rows, columns = stacks.shape
    out = np.empty((*leading, SPRITE * rows, SPRITE * columns, 3), np.uint8)
    lines = SPRITE * stacks.size // columns
    _copy_lines(lines, _words(tiles), stacks.reshape(-1, columns), _words(out))
    return out


def paint_means(means: np.ndarray, stacks: np.ndarray) -> np.ndarray:
    """Return uint8 [..., 3]: for each of `stacks` [...], its row of `means`, uint8 [stacks, 4]."""
    groups = -(-stacks.size // 4)
    words = np.empty(3 * groups, np.int32)
    _pack_pixels(groups, means.reshape(-1).view(np.int32), stacks.reshape(-1), words)
    return words.view(np.uint8)[: 3 * stacks.size].reshape(*stacks.shape, 3)


def _words(pixels: np.ndarray) -> np.ndarray:
    return pixels.reshape(-1).view(np.int64)


@inlined
def copy_line(line: int, tiles: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Paint one line of pixels of the stacks `rows` [rows, columns]. The others are flat int64."""
    row, y = divmod(line, SPRITE)
    at = line * rows.shape[1] * _WORDS_PER_LINE
    # Unsigned indices spare the test for counting from the end.
    for stack in rows[np.uint64(row)]:
        start = (stack * SPRITE + y) * _WORDS_PER_LINE
        for word in range(_WORDS_PER_LINE):
            out[np.uint64(at + word)] = tiles[np.uint64(start + word)]
        at += _WORDS_PER_LINE


@inlined
def pack_four_pixels(group: int, colours: np.ndarray, stacks: np.ndarray, out: np.ndarray) -> None:
    """Write the colours of four stacks as three words. All three arrays are flat int32."""
    last = len(stacks) - 1
    first = colours[np.uint32(stacks[np.uint64(4 * group)])]
    second = colours[np.uint32(stacks[np.uint64(min(4 * group + 1, last))])]
    third = colours[np.uint32(stacks[np.uint64(min(4 * group + 2, last))])]
    fourth = colours[np.uint32(stacks[np.uint64(min(4 * group + 3, last))])]
    out[np.uint64(3 * group)] = first | second << 24
    out[np.uint64(3 * group + 1)] = second >> 8 | third << 16
    out[np.uint64(3 * group + 2)] = third >> 16 | fourth << 8


_copy_lines = Loop(copy_line)
_pack_pixels = Loop(pack_four_pixels)
