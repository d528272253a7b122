"""The forward and backward pass of torch's `layer_norm`, without weights."""

import numpy as np

from envs.compiling import array_view
from harness.kernels.compiled.arrays import Block, copy, part, vectorised
from harness.policy.description import LAYER_NORM_FLOOR


@array_view
def _parts(layer: np.void, kept: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardised rows, and the factor that each was scaled by."""
    start, width = layer["standardised"], layer["outputs"]
    return part(kept, start, width), part(kept, start + width, 1)


@vectorised
def forward(layer: np.void, rows: np.ndarray, kept: Block) -> None:
    """Standardise each of a layer's `rows` in place, and keep what `backward` needs."""
    standardised, factors = _parts(layer, kept)
    share = np.float32(1 / rows.shape[1])
    for index in range(len(rows)):
        row, mean, variance = rows[index], np.float32(0), np.float32(0)
        for column in range(len(row)):
            mean += row[column] * share
        for column in range(len(row)):
            row[column] -= mean
            variance += row[column] * row[column] * share
        factor = np.float32(1) / np.sqrt(variance + np.float32(LAYER_NORM_FLOOR))
        factors[index, 0] = factor
        for column in range(len(row)):
            row[column] *= factor
        copy(row, standardised[index])


@vectorised
def backward(layer: np.void, deltas: np.ndarray, kept: Block) -> None:
    """Turn the gradient for the standardised rows into that for the rows before, in place."""
    standardised, factors = _parts(layer, kept)
    share = np.float32(1 / deltas.shape[1])
    for index in range(len(deltas)):
        delta, row, factor = deltas[index], standardised[index], factors[index, 0]
        mean, along = np.float32(0), np.float32(0)
        for column in range(len(row)):
            mean += delta[column] * share
            along += delta[column] * row[column] * share
        for column in range(len(row)):
            delta[column] = factor * (delta[column] - mean - along * row[column])
