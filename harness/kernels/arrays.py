"""Views of flat arrays, and the arithmetic that every layer needs."""

import functools

import numpy as np

from envs.compiling import array_view, compiled

# Lets sums be vectorised. NaN and infinity still spread as usual.
vectorised = functools.partial(compiled, fastmath={"reassoc", "contract"})


@array_view
def matrix(values: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    """Return the matrix [rows, columns] that begins at an index of a flat array."""
    return values[start : start + rows * columns].reshape(rows, columns)


@array_view
def block(scratch: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    """Return the activations [rows, columns] that begin at a column of a flat scratch array."""
    return matrix(scratch, start * rows, rows, columns)


@array_view  # Numba's `dot` returns its last argument.
def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Write the matrix product into `out`."""
    np.dot(left, right, out)


@functools.partial(vectorised, forceinline=True)
def add(total: np.ndarray, more: np.ndarray) -> None:
    """Add `more` to `total`, in place."""
    for index in range(len(total)):
        total[index] += more[index]
