"""The forward and backward pass of `harness.policy.layers.MinGru`.

The rows are sequences of equal length, one after another.
"""

import numpy as np

from envs.compiling import array_view
from harness.kernels.compiled.activations import sigmoid
from harness.kernels.compiled.arrays import (
    Block,
    add,
    add_product,
    add_rows,
    copy,
    matrix,
    matrix_at,
    part,
    vectorised,
)

# The candidate, the gate that writes it, and the gate that reads the state.
GATES = 3
# The size of `_parts`, in multiples of the layer's width.
KEPT = 2 + GATES
_ONE = np.float32(1)


@array_view
def _parts(layer: np.void, block: Block) -> tuple[np.ndarray, ...]:
    """Return the outputs, the states and the gates."""
    width, start = layer["inputs"], layer["target"]
    gates = part(block, start + 2 * width, GATES * width)
    return part(block, start, width), part(block, start + width, width), gates


@array_view
def parameters(layer: np.void, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and the bias of all gates."""
    first, gates = layer["parameter"], GATES * layer["inputs"]
    bias = matrix_at(addresses[first + 1], 1, gates)[0]
    return matrix_at(addresses[first], gates, layer["inputs"]), bias


@array_view
def transposed_matrix(layer: np.void, values: np.ndarray) -> np.ndarray:
    """Return the place in flat `values` for the matrix's transpose."""
    return matrix(values, layer["transpose"], layer["inputs"], GATES * layer["inputs"])


@vectorised
def forward(
    layer: np.void,
    weights: np.ndarray,
    transposed: np.ndarray,
    memories: np.ndarray,
    kept: Block,
    after: np.ndarray,
) -> None:
    """Compute the layer from `memories` [sequences, state size], and write its part of `after`."""
    outputs, states, gates = _parts(layer, kept)
    width, at, length = layer["inputs"], layer["memory"], kept.size // len(memories)
    source, bias = part(kept, layer["source"], width), parameters(layer, weights)[1]
    for row in range(kept.size):
        copy(bias, gates[row])
    add_product(source, transposed_matrix(layer, transposed), gates)
    for row in range(kept.size):
        before = states[row - 1] if row % length else memories[row // length, at:]
        _step(gates[row], before, source[row], states[row], outputs[row])
    for sequence in range(len(memories)):
        copy(states[(sequence + 1) * length - 1], after[sequence, at : at + width])


@vectorised
def _step(
    gates: np.ndarray, before: np.ndarray, source: np.ndarray, state: np.ndarray, out: np.ndarray
) -> None:
    """Open one row's `gates`, and write its `state` and its output."""
    width = len(state)
    writing, reading = gates[width:], gates[2 * width :]
    for index in range(2 * width):
        writing[index] = sigmoid(writing[index])
    for index in range(width):
        state[index] = before[index] + writing[index] * (gates[index] - before[index])
    for index in range(width):
        out[index] = source[index] + reading[index] * state[index]


@vectorised
def backward(
    layer: np.void,
    weights: np.ndarray,
    memories: np.ndarray,
    kept: Block,
    deltas: Block,
    gradients: np.ndarray,
) -> None:
    """Add the gradient for the layer's weights, and to `deltas` that for its source."""
    _, states, gates = _parts(layer, kept)
    of_outputs, of_states, of_gates = _parts(layer, deltas)
    width, at, length = layer["inputs"], layer["memory"], kept.size // len(memories)
    of_source, of_state = part(deltas, layer["source"], width), of_states[0]
    for row in range(kept.size - 1, -1, -1):
        if row % length == length - 1:
            of_state[:] = 0
        before = states[row - 1] if row % length else memories[row // length, at:]
        _step_back(gates[row], before, states[row], of_outputs[row], of_state, of_gates[row])
        add(of_source[row], of_outputs[row])
    for_matrix, for_bias = parameters(layer, gradients)
    add_product(of_gates.T, part(kept, layer["source"], width), for_matrix)
    add_rows(of_gates, for_bias)
    add_product(of_gates, parameters(layer, weights)[0], of_source)


@vectorised
def _step_back(
    gates: np.ndarray,
    before: np.ndarray,
    state: np.ndarray,
    of_output: np.ndarray,
    of_state: np.ndarray,
    of_gates: np.ndarray,
) -> None:
    """Write one row's gradient `of_gates`, and turn `of_state` into that of the state `before`."""
    width = len(state)
    writing, reading = gates[width:], gates[2 * width :]
    of_writing, of_reading = of_gates[width:], of_gates[2 * width :]
    # A loop is vectorised only if it has few arrays that might overlap.
    for index in range(width):
        of_state[index] += of_output[index] * reading[index]
    for index in range(width):
        slope = reading[index] * (_ONE - reading[index])
        of_reading[index] = of_output[index] * state[index] * slope
    for index in range(width):
        change = state[index] - before[index]
        of_writing[index] = of_state[index] * change * (_ONE - writing[index])
    for index in range(width):
        of_gates[index] = of_state[index] * writing[index]
    for index in range(width):
        of_state[index] -= of_gates[index]
