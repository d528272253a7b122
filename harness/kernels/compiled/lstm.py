"""The forward and backward pass of an LSTM, with the gates in torch's order.

The rows are sequences of equal length, one after another.
"""

import numpy as np

from envs.compiling import array_view
from harness.kernels.compiled.activations import sigmoid, tanh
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

GATES = 4
# The size of `_parts`, in multiples of the layer's width.
KEPT = 4 + GATES
_ONE = np.float32(1)


@array_view
def _parts(layer: np.void, block: Block) -> tuple[np.ndarray, ...]:
    """Return the outputs, the cells, their tanh, the step before's outputs, and the gates."""
    width, start = layer["outputs"], layer["target"]
    return (
        part(block, start, width),
        part(block, start + width, width),
        part(block, start + 2 * width, width),
        part(block, start + 3 * width, width),
        part(block, start + 4 * width, GATES * width),
    )


@array_view
def _each_gate(gates: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return one row's input gate, forget gate, candidate and output gate."""
    width = len(gates) // GATES
    return gates[:width], gates[width : 2 * width], gates[2 * width : 3 * width], gates[3 * width :]


@array_view
def parameters(layer: np.void, addresses: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the matrices for the inputs and for the last outputs, and torch's two biases."""
    first, gates = layer["parameter"], GATES * layer["outputs"]
    return (
        matrix_at(addresses[first], gates, layer["inputs"] + layer["previous"]),
        matrix_at(addresses[first + 1], gates, layer["outputs"]),
        matrix_at(addresses[first + 2], 1, gates),
        matrix_at(addresses[first + 3], 1, gates),
    )


@array_view
def transposes(layer: np.void, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the places in flat `values` for the transposes of the two matrices."""
    inputs, gates = layer["inputs"] + layer["previous"], GATES * layer["outputs"]
    return (
        matrix(values, layer["transpose"], inputs, gates),
        matrix(values, layer["transpose"] + inputs * gates, layer["outputs"], gates),
    )


@vectorised
def forward(
    layer: np.void,
    weights: np.ndarray,
    transposed: np.ndarray,
    previous: np.ndarray,
    memories: np.ndarray,
    kept: Block,
    after: np.ndarray,
) -> None:
    """Compute the layer from `memories` [sequences, state size], and write its part of `after`."""
    outputs, cells, squashed, before, gates = _parts(layer, kept)
    of_inputs, of_outputs = transposes(layer, transposed)
    _, _, bias, other_bias = parameters(layer, weights)
    inputs, length = layer["inputs"], kept.size // len(memories)
    at, at_cell = layer["memory"], layer["memory"] + layer["outputs"]
    for row in range(kept.size):
        copy(bias[0], gates[row])
        add(gates[row], other_bias[0])
    add_product(part(kept, layer["source"], inputs), of_inputs[:inputs], gates)
    add_product(previous, of_inputs[inputs:], gates)
    for step in range(length):
        for row in range(step, kept.size, length):
            copy(outputs[row - 1] if step else memories[row // length, at:], before[row])
        add_product(before[step::length], of_outputs, gates[step::length])
        for row in range(step, kept.size, length):
            cell = cells[row - 1] if step else memories[row // length, at_cell:]
            _open_gates(gates[row])
            _step(gates[row], cell, cells[row], squashed[row], outputs[row])
    for sequence in range(len(memories)):
        last = (sequence + 1) * length - 1
        copy(outputs[last], after[sequence, at:at_cell])
        copy(cells[last], after[sequence, at_cell : at_cell + layer["outputs"]])


@vectorised
def _open_gates(gates: np.ndarray) -> None:
    """Apply each gate's activation to one row's `gates`."""
    width = len(gates) // GATES
    candidates = _each_gate(gates)[2]
    for index in range(width):  # tanh(x) = 2 sigmoid(2x) − 1, which lets one loop do all gates.
        candidates[index] += candidates[index]
    for index in range(len(gates)):
        gates[index] = sigmoid(gates[index])
    for index in range(width):
        candidates[index] += candidates[index] - _ONE


@vectorised
def _step(
    gates: np.ndarray, before: np.ndarray, cell: np.ndarray, squashed: np.ndarray, out: np.ndarray
) -> None:
    """Write one row's new `cell`, its tanh and the output, from the cell `before`."""
    width = len(cell)
    entering, kept, candidate, leaving = _each_gate(gates)
    for index in range(width):
        cell[index] = kept[index] * before[index] + entering[index] * candidate[index]
    for index in range(width):
        squashed[index] = tanh(cell[index])
    for index in range(width):
        out[index] = leaving[index] * squashed[index]


@vectorised
def backward(
    layer: np.void,
    weights: np.ndarray,
    previous: np.ndarray,
    memories: np.ndarray,
    kept: Block,
    deltas: Block,
    gradients: np.ndarray,
) -> None:
    """Add the gradient for the layer's weights, and to `deltas` that for its source."""
    _, cells, squashed, before, gates = _parts(layer, kept)
    of_outputs, of_cells, _, _, of_gates = _parts(layer, deltas)
    input_matrix, output_matrix, _, _ = parameters(layer, weights)
    inputs, length = layer["inputs"], kept.size // len(memories)
    at_cell = layer["memory"] + layer["outputs"]
    of_cells[: len(memories)] = 0  # What each sequence's later steps pass back.
    for step in range(length - 1, -1, -1):
        for row in range(step, kept.size, length):
            cell = cells[row - 1] if step else memories[row // length, at_cell:]
            of_cell = of_cells[row // length]
            _step_back(gates[row], cell, squashed[row], of_outputs[row], of_cell, of_gates[row])
        if step:
            add_product(of_gates[step::length], output_matrix, of_outputs[step - 1 :: length])
    for_inputs, for_outputs, for_bias, for_other_bias = parameters(layer, gradients)
    add_product(of_gates.T, part(kept, layer["source"], inputs), for_inputs[:, :inputs])
    add_product(of_gates.T, previous, for_inputs[:, inputs:])
    add_product(of_gates.T, before, for_outputs)
    add_rows(of_gates, for_bias[0])
    copy(for_bias[0], for_other_bias[0])
    add_product(of_gates, input_matrix, part(deltas, layer["source"], inputs))


@vectorised
def _step_back(
    gates: np.ndarray,
    before: np.ndarray,
    squashed: np.ndarray,
    of_output: np.ndarray,
    of_cell: np.ndarray,
    of_gates: np.ndarray,
) -> None:
    """Write one row's gradient `of_gates`, and turn `of_cell` into that of the cell `before`."""
    width = len(of_cell)
    entering, kept, candidate, leaving = _each_gate(gates)
    of_entering, of_kept, of_candidate, of_leaving = _each_gate(of_gates)
    # A loop is vectorised only if it has few arrays that might overlap.
    for index in range(width):
        slope = _ONE - squashed[index] * squashed[index]
        of_cell[index] += of_output[index] * leaving[index] * slope
    for index in range(width):
        slope = leaving[index] * (_ONE - leaving[index])
        of_leaving[index] = of_output[index] * squashed[index] * slope
    for index in range(width):
        slope = entering[index] * (_ONE - entering[index])
        of_entering[index] = of_cell[index] * candidate[index] * slope
    for index in range(width):
        slope = _ONE - candidate[index] * candidate[index]
        of_candidate[index] = of_cell[index] * entering[index] * slope
    for index in range(width):
        of_kept[index] = of_cell[index] * before[index] * kept[index] * (_ONE - kept[index])
    for index in range(width):
        of_cell[index] *= kept[index]
