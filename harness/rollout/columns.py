"""Named arrays that have the same rows, and are written in place."""

from typing import Any

import numpy as np
import torch

from harness.policy.distributions.sampling import zeros_beside

# Some rows of an array.
Index = slice | np.ndarray


class Columns(dict[str, Any]):
    """Arrays [size, ...] by name. Each is made like the first values that are written to it.

    So tensors stay on their device. Once the columns are large enough, nothing is allocated.
    """

    size = 0

    def reserve(self, size: int) -> None:
        """Make room for at least so many rows."""
        if size > self.size:
            self.size = max(size, self.size * 3 // 2)
            self.update(
                {n: resized(each, (self.size, *each.shape[1:])) for n, each in self.items()}
            )

    def write(self, name: str, rows: Index, values: Any) -> None:
        """Write `values` [rows, ...]. Memories differ in width, so a column takes the widest."""
        try:
            self[name][rows] = values
        except (KeyError, RuntimeError, ValueError):
            if name not in self or self[name].shape[1:] < values.shape[1:]:
                self[name] = resized(self.get(name, values[:0]), (self.size, *values.shape[1:]))
            self[name][rows, *map(slice, values.shape[1:])] = values


def resized(array: Any, shape: tuple[int, ...]) -> Any:
    """Return a copy of an array that is padded with zeros to a shape."""
    larger = zeros_beside(array, shape)
    larger[*map(slice, array.shape)] = array
    return larger


def where(condition: Any, chosen: Any, others: Any) -> Any:
    """Return `np.where` for arrays, and `torch.where` for tensors."""
    library: Any = np if isinstance(condition, np.ndarray) else torch
    return library.where(condition, chosen, others)


def index_of(numbers: list[int]) -> Index:
    """Return an index of these rows. It is a slice if it can be, which spares a copy."""
    span = range(numbers[0], numbers[0] + len(numbers))
    return slice(span.start, span.stop) if numbers == list(span) else np.array(numbers)
