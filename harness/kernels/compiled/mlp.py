"""The forward and backward pass of hidden layers, any cell encoder and memory, and the two heads.

Both go through their rows in blocks, whose inputs are read anew and stay in the cache.
"""

from typing import NamedTuple

import numpy as np

from envs.compiling import array_view, inlined
from harness.kernels.compiled import activations, cells, layer_norm, lstm, min_gru
from harness.kernels.compiled.arrays import (
    Block,
    add,
    add_product,
    add_rows,
    address_of,
    copy,
    matrix,
    matrix_at,
    part,
    transpose,
    vectorised,
)
from harness.kernels.compiled.vectors import prefetch
from harness.policy.description import LOG_STD_RANGE, MASK_PENALTY, NORMALIZED_RANGE, VARIANCE_FLOOR

NONE = -1
# A layer reads the activations that begin at the column `source`, or else the network's input. It
# writes those at `target`, which any activation's slopes follow unless that is ReLU.
# `parameter` is the index of its first parameter, and `embeddings` that of the agents' or NONE.
# `transpose` is the place of its transposed matrix in a forward pass's work.
# A memory's state begins at the column `memory`. An LSTM also reads `previous` columns of the
# previous action. A linear layer may also read `further` activations from the column `beside` on,
# which a cell encoder has written. That has the `inputs` of the layer which reads it.
# With a layer norm, it keeps what that needs from the column `standardised` on, which is else 0.
_PLACES = (
    *("source", "target", "parameter", "embeddings", "transpose", "memory", "previous"),
    *("further", "beside", "own_cell", "standardised"),
)
LAYER = np.dtype([(name, np.int64) for name in ("kind", "inputs", "outputs", *_PLACES)])
LINEAR, LSTM, MIN_GRU, CELLS = range(4)
# The targets of the heads.
LOGITS, VALUES = -2, -3

_LOW, _HIGH = map(np.float32, NORMALIZED_RANGE)
_LOWEST_LOG_STD, _HIGHEST_LOG_STD = map(np.float32, LOG_STD_RANGE)
_ROWS_AHEAD = 8


class Mlp(NamedTuple):
    """A network's layers, and where its parameters lie."""

    layers: np.ndarray
    # int64: each parameter's address. With continuous actions, the last is that of `log_std`.
    weights: np.ndarray
    activation: int
    continuous: int
    # The inputs of the first layer, rounded up to whole cache lines.
    input_columns: int
    # Of each input, as in a `Normalizer`. Without one, these are empty.
    mean: np.ndarray
    variance: np.ndarray
    # Only for frozen networks of this shape that take one step together. By row, the addresses of
    # its network's transposed matrices, its mean, its variance and then its `weights`.
    members: np.ndarray = np.zeros((0, 0), np.int64)


class Observations(NamedTuple):
    """The inputs of many rows. The pixels go between the numbers, from column `pixel_start` on."""

    pixels: np.ndarray  # uint8 [any rows, pixels]
    pixel_rows: np.ndarray  # int64 [rows]: where each row's pixels are
    pixel_start: int
    numbers: np.ndarray  # float32 [rows, numbers]
    agents: np.ndarray  # int64 [rows], or empty
    forbidden: np.ndarray  # bool [rows, discrete actions], or [rows, 0] without a mask
    previous: np.ndarray  # float32 [rows, the previous action with one-hot branches], or [rows, 0]
    memories: np.ndarray  # float32 [sequences, state size]. Without an LSTM, [rows, 0].


class Outputs(NamedTuple):
    """What a forward pass gives, or the gradients for that. Any that is not used has no rows."""

    logits: np.ndarray  # [rows, logit_count]
    values: np.ndarray  # [rows, 1]
    memories: np.ndarray  # [sequences, state size]


@array_view
def _parameters(layer: np.void, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a linear layer's matrix [outputs, inputs + further] and its bias."""
    first, outputs = layer["parameter"], layer["outputs"]
    bias = matrix_at(addresses[first + 1], 1, outputs)[0]
    return matrix_at(addresses[first], outputs, layer["inputs"] + layer["further"]), bias


@array_view
def _transposed_matrix(layer: np.void, values: np.ndarray) -> np.ndarray:
    return matrix(values, layer["transpose"], layer["inputs"] + layer["further"], layer["outputs"])


@array_view
def _embedding(layer: np.void, addresses: np.ndarray, agent: int) -> np.ndarray:
    return matrix_at(addresses[layer["embeddings"]], agent + 1, layer["outputs"])[agent]


@array_view
def _source(layer: np.void, inputs: np.ndarray, kept: Block) -> np.ndarray:
    if layer["source"] == NONE:
        return inputs[: kept.size]
    return part(kept, layer["source"], layer["inputs"])


@array_view
def _target(layer: np.void, block: Block, outputs: Outputs, first: int) -> np.ndarray:
    """Return where a layer writes. The logits have further columns for `log_std`."""
    if layer["target"] >= 0:
        return part(block, layer["target"], layer["outputs"])
    head = outputs.logits if layer["target"] == LOGITS else outputs.values
    return head[first : first + block.size]


@inlined
def _limited(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    value = low if value < low else value
    return high if value > high else value


@vectorised
def _read_inputs(mlp: Mlp, seen: Observations, first: int, inputs: np.ndarray) -> None:
    """Write the inputs of the rows from `first` on. The last row of `inputs` is for their scale."""
    mean, scale, count = mlp.mean, inputs[-1], seen.pixels.shape[1]
    for column, variance in enumerate(mlp.variance):
        scale[column] = np.float32(1) / np.sqrt(variance + np.float32(VARIANCE_FLOOR))
    for row in range(first, first + len(inputs) - 1):
        ahead = seen.pixels[seen.pixel_rows[min(row + _ROWS_AHEAD, len(seen.pixel_rows) - 1)]]
        for offset in range(0, min(count, 512), 64):
            prefetch(address_of(ahead) + offset)
        out, pixels, numbers = (
            inputs[row - first],
            seen.pixels[seen.pixel_rows[row]],
            seen.numbers[row],
        )
        copy(numbers, out[: seen.pixel_start])
        scaled = out[seen.pixel_start :]
        for index in range(count):
            scaled[index] = np.float32(pixels[index]) * np.float32(1 / 255)
        copy(numbers[seen.pixel_start :], out[seen.pixel_start + count : count + len(numbers)])
        for column in range(len(mean)):
            out[column] = _limited((out[column] - mean[column]) * scale[column], _LOW, _HIGH)
        # Unless an LSTM takes the previous action, the first layer has columns left for it.
        copy(seen.previous[row], out[count + len(numbers) : mlp.layers[0]["inputs"]])


def forward(
    mlp: Mlp,
    seen: Observations,
    sequences: tuple[int, int, int],
    work: np.ndarray,
    activations_kept: np.ndarray,
    outputs: Outputs,
) -> None:
    """Write the `outputs` of the sequences in range(*sequences), and keep their activations.

    The range's step is the size of a block. `work` has room for its inputs and all matrices.
    """
    start, stop, size = sequences
    total = len(seen.pixel_rows)
    length = total // len(seen.memories)
    transposed = work[(size * length + 1) * mlp.input_columns :]
    for layer in mlp.layers:
        if len(mlp.members):
            break
        if layer["kind"] == LINEAR:
            transpose(_parameters(layer, mlp.weights)[0], _transposed_matrix(layer, transposed))
        elif layer["kind"] == MIN_GRU:
            place = min_gru.transposed_matrix(layer, transposed)
            transpose(min_gru.parameters(layer, mlp.weights)[0], place)
        elif layer["kind"] == LSTM:
            for index, place in enumerate(lstm.transposes(layer, transposed)):
                transpose(lstm.parameters(layer, mlp.weights)[index], place)
    first = start
    while first < stop:
        last = _end_of_block(mlp.members, first, min(first + size, stop))
        own, matrices = mlp, transposed
        if len(mlp.members):
            own = _member(mlp, mlp.members[first])
            matrices = matrix_at(mlp.members[first, 0], 1, len(transposed))[0]
        kept = Block(activations_kept, total, first * length, (last - first) * length)
        inputs = matrix(work, 0, kept.size + 1, mlp.input_columns)
        _read_inputs(own, seen, kept.first, inputs)
        memories, after = seen.memories[first:last], outputs.memories[first:last]
        for layer in mlp.layers:
            if layer["kind"] == LINEAR:
                _linear(own, layer, seen, matrices, _source(layer, inputs, kept), kept, outputs)
            elif layer["kind"] == CELLS:
                cells.forward(layer, own, seen, work, kept)
            elif layer["kind"] == MIN_GRU:
                min_gru.forward(layer, own.weights, matrices, memories, kept, after)
            else:
                previous = seen.previous[kept.first :]
                lstm.forward(layer, own.weights, matrices, previous, memories, kept, after)
        log_std = matrix_at(own.weights[-1], 1, mlp.continuous)[0]
        for row in range(first * length, last * length):
            logits = outputs.logits[row]
            for action in range(seen.forbidden.shape[1]):
                logits[action] -= np.float32(MASK_PENALTY) * np.float32(seen.forbidden[row, action])
            for action, value in enumerate(log_std):
                logits[action - mlp.continuous] = _limited(value, _LOWEST_LOG_STD, _HIGHEST_LOG_STD)
        first = last


@inlined
def _end_of_block(members: np.ndarray, first: int, last: int) -> int:
    """Return `last`, or an earlier row that has another network than `first` has."""
    for row in range(first + 1, min(last, len(members))):
        if members[row, 0] != members[first, 0]:
            return row
    return last


@array_view
def _member(mlp: Mlp, addresses: np.ndarray) -> Mlp:
    """Return the network that a row of `mlp.members` stands for."""
    mean = matrix_at(addresses[1], 1, len(mlp.mean))[0]
    variance = matrix_at(addresses[2], 1, len(mlp.mean))[0]
    activation, continuous, columns = mlp.activation, mlp.continuous, mlp.input_columns
    weights, members = addresses[3:], mlp.members
    return Mlp(mlp.layers, weights, activation, continuous, columns, mean, variance, members)


@vectorised
def _linear(
    mlp: Mlp,
    layer: np.void,
    seen: Observations,
    transposed: np.ndarray,
    source: np.ndarray,
    kept: Block,
    outputs: Outputs,
) -> None:
    width, bias = layer["outputs"], _parameters(layer, mlp.weights)[1]
    out = _target(layer, kept, outputs, kept.first)
    for row in range(kept.size):
        copy(bias, out[row, :width])
        if layer["embeddings"] != NONE:
            add(out[row], _embedding(layer, mlp.weights, seen.agents[kept.first + row]))
    right, inputs = _transposed_matrix(layer, transposed), layer["inputs"]
    add_product(source, right[:inputs], out[:, :width])
    if layer["further"]:
        add_product(part(kept, layer["beside"], layer["further"]), right[inputs:], out)
    if layer["standardised"]:
        layer_norm.forward(layer, out, kept)
    if layer["target"] >= 0:
        slopes = _slopes(mlp, layer, kept)
        activations.apply(mlp.activation, out.reshape(-1), slopes.reshape(-1))


@array_view
def _slopes(mlp: Mlp, layer: np.void, kept: Block) -> np.ndarray:
    offset = 0 if mlp.activation == activations.RELU else layer["outputs"]
    return part(kept, layer["target"] + offset, layer["outputs"])


def backward(
    mlp: Mlp,
    seen: Observations,
    sequences: tuple[int, int, int],
    work: np.ndarray,
    activations_kept: np.ndarray,
    given: Outputs,
    of_features: np.ndarray,
    features: int,
    gradients: np.ndarray,
) -> None:
    """Add these sequences' gradients to the zeros at the addresses `gradients`, after `forward`.

    `given` and `of_features` [rows or 0, width] are the gradients for the outputs, and for the
    activations at the column `features`. `work` has room for a block's inputs and activations.
    """
    start, stop, size = sequences
    total = len(seen.pixel_rows)
    length = total // len(seen.memories)
    for first in range(start, stop, size):
        last = min(first + size, stop)
        kept = Block(activations_kept, total, first * length, (last - first) * length)
        deltas = Block(work[(size * length + 1) * mlp.input_columns :], kept.size, 0, kept.size)
        inputs = matrix(work, 0, kept.size + 1, mlp.input_columns)
        _read_inputs(mlp, seen, kept.first, inputs)
        for layer in mlp.layers:
            if layer["target"] >= 0:
                delta = part(deltas, layer["target"], layer["outputs"]).reshape(-1)
                if layer["target"] == features and len(of_features):
                    copy(of_features[kept.first :].reshape(-1), delta)
                else:
                    delta[:] = 0
        memories = seen.memories[first:last]
        for position in range(len(mlp.layers) - 1, -1, -1):
            layer = mlp.layers[position]
            if layer["kind"] == LINEAR:
                source = _source(layer, inputs, kept)
                _linear_backward(mlp, layer, seen, source, kept, deltas, given, gradients)
            elif layer["kind"] == CELLS:
                cells.backward(layer, mlp, seen, work, kept, deltas, gradients)
            elif layer["kind"] == MIN_GRU:
                min_gru.backward(layer, mlp.weights, memories, kept, deltas, gradients)
            else:
                previous = seen.previous[kept.first : kept.first + kept.size]
                lstm.backward(layer, mlp.weights, previous, memories, kept, deltas, gradients)
    log_std = matrix_at(mlp.weights[-1], 1, mlp.continuous)[0]
    for action, value in enumerate(log_std):
        if _LOWEST_LOG_STD <= value <= _HIGHEST_LOG_STD:
            for logits in given.logits[start * length : stop * length]:
                matrix_at(gradients[-1], 1, mlp.continuous)[0, action] += logits[
                    action - mlp.continuous
                ]


@vectorised
def _linear_backward(
    mlp: Mlp,
    layer: np.void,
    seen: Observations,
    source: np.ndarray,
    kept: Block,
    deltas: Block,
    given: Outputs,
    gradients: np.ndarray,
) -> None:
    """Add the gradient for one layer's weights, and to `deltas` that for its source."""
    delta = _target(layer, deltas, given, kept.first)
    if layer["target"] >= 0:
        slopes = _slopes(mlp, layer, kept)
        activations.through(mlp.activation, delta.reshape(-1), slopes.reshape(-1))
    if layer["standardised"]:
        layer_norm.backward(layer, delta, kept)
    for_matrix, for_bias = _parameters(layer, gradients)
    weights = _parameters(layer, mlp.weights)[0]
    inputs, further = layer["inputs"], layer["further"]
    add_product(delta.T, source, for_matrix[:, :inputs])
    if further:
        add_product(delta.T, part(kept, layer["beside"], further), for_matrix[:, inputs:])
        add_product(delta, weights[:, inputs:], part(deltas, layer["beside"], further))
    add_rows(delta, for_bias)
    if layer["embeddings"] != NONE:
        for row in range(kept.size):
            add(_embedding(layer, gradients, seen.agents[kept.first + row]), delta[row])
    if layer["source"] != NONE:
        add_product(delta, weights, part(deltas, layer["source"], inputs))
