"""Area downsampling of players' views."""

import functools

import numpy as np

# The side of a cell in pixels, in all of Melting Pot's substrates and on the compiled engine.
SPRITE = 8


def downsample(views: np.ndarray, side: int = SPRITE) -> np.ndarray:
    """Return each cell's rounded mean: uint8 [N, H/side, W/side, 3] from uint8 [N, H, W, 3]."""
    count, height, width, _ = views.shape
    row_sums = views.reshape(-1, side, width * 3).sum(axis=1, dtype=np.uint16)
    sums = row_sums.reshape(-1, side * 3).astype(np.float32) @ _row_to_sum(side)
    means = np.rint(sums / side**2).astype(np.uint8)
    return means.reshape(count, height // side, width // side, 3)


@functools.cache
def _row_to_sum(side: int) -> np.ndarray:
    """Return the matrix that adds up the pixels of a cell's row, for each colour."""
    return np.tile(np.eye(3, dtype=np.float32), (side, 1))
