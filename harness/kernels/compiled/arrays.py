"""Views of flat arrays, and the matrix arithmetic that every layer needs. All is float32."""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np

from envs.compiling import array_view, compiled, inlined
from harness.kernels.compiled import vectors
from harness.kernels.compiled.vectors import EDGE_ROWS, LANES, TILE_ROWS, TILE_VECTORS

# Lets sums be vectorised. NaN and infinity still spread as usual.
vectorised = functools.partial(compiled, fastmath={"reassoc", "contract"})

# A product takes so many rows of its right factor at a time, which then stay in the cache.
_DEPTH = 256


class Block(NamedTuple):
    """`size` rows from `first` on, of matrices that have `total` rows and lie end to end."""

    values: np.ndarray
    total: int
    first: int
    size: int


@array_view
def matrix(values: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    """Return the matrix [rows, columns] that begins at an index of a flat array."""
    return values[start : start + rows * columns].reshape(rows, columns)


@array_view
def part(block: Block, start: int, columns: int) -> np.ndarray:
    """Return the block's rows of the matrix that follows `start` columns of other matrices."""
    return matrix(block.values, start * block.total + block.first * columns, block.size, columns)


@array_view
def matrix_at(address: int, rows: int, columns: int) -> np.ndarray:
    """Return the matrix [rows, columns] that lies at an address."""
    return numba.carray(vectors.floats_at(address), (rows, columns))


@inlined
def address_of(array: np.ndarray) -> Any:
    """Return the address of an array's first value."""
    return np.int64(array.ctypes.data)


@inlined
def add_product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Add left @ right to `out`. The factors' surplus columns are left out.

    The rows of `right` and `out` must be contiguous. Each result is summed in the order of the
    rows of `right`, so its bits depend on no other result, and not on the width of the vectors.
    """
    places = address_of(left), address_of(right), address_of(out)
    strides = left.strides[0], left.strides[1], right.strides[0], out.strides[0]
    _add_product(places, strides, len(out), len(right), out.shape[1])


@compiled
def _add_product(
    places: tuple[int, ...], strides: tuple[int, ...], rows: int, depth: int, columns: int
) -> None:
    left_row, left_column, right_row, out_row = strides
    for start in range(0, depth, _DEPTH):
        column = 0
        while column < columns:
            is_whole = columns - column >= TILE_VECTORS * LANES
            right = places[1] + start * right_row + 4 * column
            for row in range(0, rows, TILE_ROWS if is_whole else EDGE_ROWS):
                left = places[0] + row * left_row + start * left_column
                out = places[2] + row * out_row + 4 * column
                factors = left, left_row, left_column, right, right_row
                tile = out, out_row, rows - row, min(_DEPTH, depth - start), columns - column
                if is_whole:
                    vectors.add_tile(*(factors + tile))
                else:
                    vectors.add_edge(*(factors + tile))
            column += TILE_VECTORS * LANES if is_whole else LANES


@compiled
def transpose(source: np.ndarray, out: np.ndarray) -> None:
    """Write the transpose of a matrix into `out`."""
    rows, columns = source.shape
    if min(rows, columns) < LANES:
        for row in range(rows):
            for column in range(columns):
                out[column, row] = source[row, column]
        return
    for first in range(0, rows, LANES):
        for start in range(0, columns, LANES):
            row, column = min(first, rows - LANES), min(start, columns - LANES)
            square = address_of(source) + 4 * (row * columns + column)
            place = address_of(out) + 4 * (column * rows + row)
            vectors.transpose_square(square, 4 * columns, place, 4 * rows)


@functools.partial(vectorised, forceinline=True)
def add(total: np.ndarray, more: np.ndarray) -> None:
    """Add `more` to `total`, in place."""
    for index in range(len(total)):
        total[index] += more[index]


@inlined
def copy(source: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` from the start of `source`. Numba's assignment to a slice is slower."""
    for index in range(len(out)):
        out[index] = source[index]


@compiled
def add_rows(rows: np.ndarray, total: np.ndarray) -> None:
    """Add each of a matrix's rows to `total`."""
    for index in range(len(rows)):
        add(total, rows[index])
