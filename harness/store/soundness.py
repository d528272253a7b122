"""Finds what is wrong with weights, where no checksum can tell."""

import re

import numpy as np

from harness.store.formats import Arrays

# The arrays of torch's layers and of ours. A user's own, such as a mask, may hold an infinity.
_NEVER_INFINITE = re.compile(r"(weight|bias)[^./]*$|log_std$|normalizer\.")
# A matrix that began at random does not have so many zeros in a row.
_HOLE = 64


def non_finite(arrays: Arrays) -> str | None:
    """Return a clause about the first array that holds NaN, or an infinity where none can be."""
    for name, array in arrays.items():
        if array.dtype.kind != "f" or np.isfinite(array).all():
            continue
        if np.isnan(array).any() or _NEVER_INFINITE.search(name):
            return f"{name} has values that are not finite"
    return None


def wiped(arrays: Arrays) -> str | None:
    """Return a clause about the first matrix of a built-in network that has a stretch of zeros."""
    for name, array in arrays.items():
        if array.ndim > 1 and bytes(_HOLE) in (array != 0).tobytes():
            return f"a part of {name} has been overwritten with zeros"
    return None
