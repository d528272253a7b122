"""Images that are grids of a few different tiles, such as Melting Pot's views at full size.

Numbers of tiles take a fiftieth of the pixels' memory. And a convolution whose kernel and stride
are one tile can be computed once for each tile and looked up, with the same values and gradients.
"""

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

    def pixels(self) -> Any:
        """Return the images. `indices` may have more leading axes."""
        *leading, rows, columns = self.indices.shape
        _, side, _, channels = self.tiles.shape
        lines = self.tiles[self.indices].swapaxes(-4, -3)
        return lines.reshape(*leading, rows * side, columns * side, channels)

    def compacted(self) -> Self:
        """Return the same images with only the tiles that they use, sorted by their pixels.

        A gradient's last digits depend on the tiles' order, which must not depend on earlier play.
        """
        if not isinstance(self.indices, np.ndarray):
            return self._compacted_tensors()
        used = np.flatnonzero(np.bincount(self.indices.ravel(), minlength=len(self.tiles)))
        pixels = self.tiles[used].reshape(len(used), -1)
        texts = pixels.view(f"V{pixels.shape[1]}")[:, 0]
        _, firsts, places = np.unique(texts, return_index=True, return_inverse=True)
        numbers = np.zeros(len(self.tiles), np.int32)
        numbers[used] = places
        return type(self)(numbers[self.indices], self.tiles[used[firsts]])

    def _compacted_tensors(self) -> Self:
        """Black tiles fill their number up to a power of two, so that the shapes seldom change."""
        numbers = self.indices.new_zeros(len(self.tiles))
        numbers[self.indices] = 1
        used = numbers.nonzero()[:, 0]
        distinct, places = self.tiles[used].unique(dim=0, return_inverse=True)
        numbers[used] = places.int()
        tiles = distinct.new_zeros(2 ** len(distinct).bit_length(), *distinct.shape[1:])
        tiles[: len(distinct)] = distinct
        return type(self)(numbers[self.indices], tiles)
