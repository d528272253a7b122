"""Images that are grids of a few different tiles, such as Melting Pot's views at full size.

Numbers of tiles take a fiftieth of the pixels' memory. And a convolution whose kernel and stride
are one tile can be computed once for each tile and looked up, with the same values and gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class TiledImages:
    """Stands in for an array or tensor of images, uint8 [rows, height, width, channels]."""

    # int32 [rows, height in tiles, width in tiles], and uint8 [tiles, side, side, channels].
    indices: Any
    tiles: Any

    dtype = np.dtype(np.uint8)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.indices[rows], self.tiles)

    def index_select(self, dim: int, rows: Any) -> Self:
        """Return these rows, as `torch.Tensor.index_select` does."""
        return type(self)(self.indices.index_select(dim, rows), self.tiles)

    def pixels(self) -> np.ndarray:
        """Return the images, if these are NumPy arrays. `indices` may have more leading axes."""
        *leading, rows, columns = self.indices.shape
        _, side, _, channels = self.tiles.shape
        lines = self.tiles[self.indices].swapaxes(-4, -3)
        return lines.reshape(*leading, rows * side, columns * side, channels)

    def compacted(self) -> Self:
        """Return the same images with only the tiles that they use, sorted by their pixels.

        A gradient's last digits depend on the tiles' order, which must not depend on earlier play.
        """
        used = np.flatnonzero(np.bincount(self.indices.ravel(), minlength=len(self.tiles)))
        pixels = self.tiles[used].reshape(len(used), -1)
        texts = pixels.view(f"V{pixels.shape[1]}")[:, 0]
        _, firsts, places = np.unique(texts, return_index=True, return_inverse=True)
        numbers = np.zeros(len(self.tiles), np.int32)
        numbers[used] = places
        return type(self)(numbers[self.indices], self.tiles[used[firsts]])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all parts, whose tiles may differ."""
        starts = np.cumsum([0, *(len(part.tiles) for part in parts)]).tolist()
        indices = [part.indices + start for part, start in zip(parts, starts, strict=False)]
        return cls(np.concatenate(indices), np.concatenate([part.tiles for part in parts]))
