"""The forward and backward pass of hidden layers, any LSTM, an action head and a value head."""

import functools
from typing import NamedTuple

import numpy as np

from envs.compiling import array_view, compiled, inlined
from harness.kernels import activations, lstm
from harness.kernels.arrays import add, block, matrix, multiply, vectorised
from harness.policy.description import LOG_STD_RANGE, MASK_PENALTY, NORMALIZED_RANGE

# A layer reads the activations that begin at `source`, and writes those at `target`. Both are
# counted in columns, and the network's input begins at 0. The others are places in `weights`: the
# matrix [outputs, inputs], which its bias follows, and the agents' embeddings or else NONE.
# With any activation but ReLU, a hidden layer's slopes follow its activations.
# An LSTM also reads `previous` columns of the previous action, and its state begins at the column
# `memory`, which is NONE for every other layer.
_PLACES = ("inputs", "outputs", "source", "target", "matrix", "embeddings", "memory", "previous")
LAYER = np.dtype([(name, np.int64) for name in (*_PLACES, "is_head")])
NONE = -1

_LOW, _HIGH = map(np.float32, NORMALIZED_RANGE)
_LOWEST_LOG_STD, _HIGHEST_LOG_STD = map(np.float32, LOG_STD_RANGE)


class Mlp(NamedTuple):
    """A network's layers, with all their parameters in one float32 array."""

    # The actor's, and then any that the critic has for itself. The value is the last one's last
    # output, and the logits are the first head's first outputs.
    layers: np.ndarray
    weights: np.ndarray
    activation: int
    # int64: the size of each discrete branch. The continuous actions' means follow their logits.
    branches: np.ndarray
    # The number of continuous actions. Their log standard deviations are the last weights.
    continuous: int
    # Each input becomes clip((x − mean) × scale). Without a normaliser, these are empty.
    mean: np.ndarray
    scale: np.ndarray


class Observations(NamedTuple):
    """The inputs of many rows. The pixels go between the numbers, from column `pixel_start` on."""

    pixels: np.ndarray  # uint8 [rows, pixels]
    numbers: np.ndarray  # float32 [rows, numbers]
    pixel_start: int
    agents: np.ndarray  # int64 [rows], or empty
    forbidden: np.ndarray  # bool [rows, discrete actions], or [rows, 0] without a mask
    previous: np.ndarray  # float32 [rows, the previous action with one-hot branches], or [rows, 0]
    memories: np.ndarray  # float32 [sequences, state size]: the state before each one's first row


@array_view
def _matrix(layer: np.void, weights: np.ndarray) -> np.ndarray:
    return matrix(weights, layer["matrix"], layer["outputs"], layer["inputs"])


@array_view
def _bias(layer: np.void, weights: np.ndarray) -> np.ndarray:
    return weights[layer["matrix"] + layer["outputs"] * layer["inputs"] :][: layer["outputs"]]


@array_view
def _embedding(layer: np.void, weights: np.ndarray, agent: int) -> np.ndarray:
    return weights[layer["embeddings"] + agent * layer["outputs"] :][: layer["outputs"]]


@compiled
def action_head(mlp: Mlp) -> np.void:
    """Return the layer whose first outputs are the logits."""
    index = 0
    while not mlp.layers[index]["is_head"]:
        index += 1
    return mlp.layers[index]


@inlined
def log_std(mlp: Mlp, action: int) -> np.float32:
    """Return a continuous action's log standard deviation, within its limits."""
    value = mlp.weights[len(mlp.weights) - mlp.continuous + action]
    return min(max(value, _LOWEST_LOG_STD), _HIGHEST_LOG_STD)


@functools.partial(vectorised, forceinline=True)
def read_inputs(seen: Observations, row: int, out: np.ndarray) -> None:
    """Write one row's numbers, and its pixels scaled to [0, 1], into `out` [inputs]."""
    pixels, numbers = seen.pixels[row], seen.numbers[row]
    for index in range(len(numbers)):
        out[index + (len(pixels) if index >= seen.pixel_start else 0)] = numbers[index]
    scaled = out[seen.pixel_start :]
    for index in range(len(pixels)):
        scaled[index] = np.float32(pixels[index]) * np.float32(1 / 255)


@vectorised
def forward(
    mlp: Mlp, seen: Observations, rows: np.ndarray, units: np.ndarray, scratch: np.ndarray
) -> None:
    """Compute every layer's activations for these rows of `seen`, into `scratch`.

    An LSTM takes the rows as the steps of the sequences `units`: all first steps, and so on.
    """
    count = len(rows)
    inputs = block(scratch, 0, count, mlp.layers[0]["inputs"])
    mean, scale = mlp.mean, mlp.scale
    for index in range(count):
        values = inputs[index]
        read_inputs(seen, rows[index], values)
        for column in range(len(mean)):
            standardised = (values[column] - mean[column]) * scale[column]
            values[column] = min(max(standardised, _LOW), _HIGH)
        # Unless an LSTM takes the previous action, the first layer has columns left for it.
        rest = values[seen.pixels.shape[1] + seen.numbers.shape[1] :]
        for column in range(len(rest)):
            rest[column] = seen.previous[rows[index], column]
    is_smooth = mlp.activation != activations.RELU
    for layer in mlp.layers:
        if layer["memory"] != NONE:
            lstm.forward(layer, mlp.weights, seen.previous, seen.memories, rows, units, scratch)
            continue
        outputs = block(scratch, layer["target"], count, layer["outputs"])
        source = block(scratch, layer["source"], count, layer["inputs"])
        multiply(source, _matrix(layer, mlp.weights).T, outputs)
        bias = _bias(layer, mlp.weights)
        floor = np.float32(-np.inf if layer["is_head"] or is_smooth else 0)
        for index in range(count):
            values = outputs[index]
            if layer["embeddings"] != NONE:
                add(values, _embedding(layer, mlp.weights, seen.agents[rows[index]]))
            for column in range(len(bias)):
                value = values[column] + bias[column]
                values[column] = floor if value < floor else value
        if is_smooth and not layer["is_head"]:
            slopes = block(scratch, layer["target"] + layer["outputs"], count, layer["outputs"])
            activations.apply_smooth(mlp.activation, outputs.reshape(-1), slopes.reshape(-1))
    head = action_head(mlp)
    logits = block(scratch, head["target"], count, head["outputs"])
    for index in range(count):
        for action in range(seen.forbidden.shape[1]):
            if seen.forbidden[rows[index], action]:
                logits[index, action] -= np.float32(MASK_PENALTY)


@vectorised
def backward(
    mlp: Mlp,
    seen: Observations,
    rows: np.ndarray,
    units: np.ndarray,
    scratch: np.ndarray,
    deltas: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Write the loss's gradient for `mlp.weights`, after `forward` has filled `scratch`.

    `deltas` is laid out like `scratch`. It must hold the gradient for the heads' outputs.
    """
    count = len(rows)
    for position in range(len(mlp.layers) - 1, -1, -1):
        layer = mlp.layers[position]
        if layer["memory"] == NONE:
            _linear_backward(layer, mlp.weights, seen.agents, rows, scratch, deltas, gradient)
        else:
            lstm.backward(
                layer, mlp.weights, seen.memories, count, units, scratch, deltas, gradient
            )
        if layer["source"] and mlp.layers[position - 1]["memory"] == NONE:
            earlier = block(deltas, layer["source"], count, layer["inputs"])
            offset = 0 if mlp.activation == activations.RELU else layer["inputs"]
            kept = block(scratch, layer["source"] + offset, count, layer["inputs"])
            activations.through(mlp.activation, earlier.reshape(-1), kept.reshape(-1))


@vectorised
def _linear_backward(
    layer: np.void,
    weights: np.ndarray,
    agents: np.ndarray,
    rows: np.ndarray,
    scratch: np.ndarray,
    deltas: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Write the gradient for one layer's weights, and into `deltas` that for its source."""
    count = len(rows)
    delta = block(deltas, layer["target"], count, layer["outputs"])
    source = block(scratch, layer["source"], count, layer["inputs"])
    multiply(delta.T, source, _matrix(layer, gradient))
    bias = _bias(layer, gradient)
    bias[:] = 0
    for index in range(count):
        add(bias, delta[index])
    if layer["embeddings"] != NONE:
        gradient[layer["embeddings"] : layer["matrix"]] = 0
        for index in range(count):
            add(_embedding(layer, gradient, agents[rows[index]]), delta[index])
    if layer["source"]:
        earlier = block(deltas, layer["source"], count, layer["inputs"])
        multiply(delta, _matrix(layer, weights), earlier)


def predict(
    mlp: Mlp,
    seen: Observations,
    rows: np.ndarray,
    scratch: np.ndarray,
    logits: np.ndarray,
    values: np.ndarray,
    memories: np.ndarray,
) -> None:
    """Write these rows' `logits` [rows, logit_count], `values` [rows] and next `memories`."""
    forward(mlp, seen, rows, rows, scratch)
    for layer in mlp.layers:
        if layer["memory"] != NONE:
            lstm.write_memories(layer, scratch, memories)
    head, last = action_head(mlp), mlp.layers[-1]
    scores = block(scratch, head["target"], len(rows), head["outputs"])
    estimates = block(scratch, last["target"], len(rows), last["outputs"])
    computed = logits.shape[1] - mlp.continuous
    for index in range(len(rows)):
        values[index] = estimates[index, -1]
        for action in range(computed):
            logits[index, action] = scores[index, action]
        for action in range(mlp.continuous):
            logits[index, computed + action] = log_std(mlp, action)


def sum_inputs(seen: Observations, rows: np.ndarray, row: np.ndarray, sums: np.ndarray) -> None:
    """Add these rows' inputs and their squares to `sums`, float64 [2, inputs]. `row` is scratch."""
    totals, squares = sums[0], sums[1]
    for index in rows:
        read_inputs(seen, index, row)
        for column in range(len(row)):
            value = np.float64(row[column])
            totals[column] += value
            squares[column] += value * value
