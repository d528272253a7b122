"""Area downsampling of players' views."""

import numpy as np

SPRITE = 8
# Averages the 8 pixels of a sprite's row, per colour, after its 8 rows have been summed.
_ROW_TO_MEAN = np.tile(np.eye(3, dtype=np.float32), (SPRITE, 1)) / SPRITE**2


def downsample(views: np.ndarray) -> np.ndarray:
    """Return each 8×8 sprite's rounded mean: uint8 [N, H/8, W/8, 3] from uint8 [N, H, W, 3]."""
    count, height, width, _ = views.shape
    row_sums = views.reshape(-1, SPRITE, width * 3).sum(axis=1, dtype=np.uint16)
    means = row_sums.reshape(-1, SPRITE * 3).astype(np.float32) @ _ROW_TO_MEAN
    return np.rint(means).astype(np.uint8).reshape(count, height // SPRITE, width // SPRITE, 3)
