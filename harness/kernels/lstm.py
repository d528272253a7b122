"""The forward and backward pass of an LSTM, with the gates in torch's order.

The rows are those of several sequences: the first step of each, then the second of each, and so on.
"""

import numpy as np

from envs.compiling import array_view, inlined
from harness.kernels.activations import sigmoid, tanh
from harness.kernels.arrays import add, block, matrix, multiply, vectorised

GATES = 4
_ONE = np.float32(1)


def scratch_columns(inputs: int, width: int) -> int:
    """Return the columns that `_blocks` needs, for this many inputs with the previous action."""
    return inputs + (4 + 2 * GATES) * width


@array_view
def _blocks(layer: np.void, scratch: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Return a layer's part of `scratch`, as arrays [rows, ...].

    They are its outputs, its cells, the cells' tanh, the outputs of the step before, its gates,
    the share that those outputs have in the gates, and its inputs with the previous action.
    """
    width, start = layer["outputs"], layer["target"]
    return (
        block(scratch, start, count, width),
        block(scratch, start + width, count, width),
        block(scratch, start + 2 * width, count, width),
        block(scratch, start + 3 * width, count, width),
        block(scratch, start + 4 * width, count, GATES * width),
        block(scratch, start + 8 * width, count, GATES * width),
        block(scratch, start + 12 * width, count, layer["inputs"] + layer["previous"]),
    )


@array_view
def _parameters(layer: np.void, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the matrices for the inputs and for the last outputs, and torch's two biases."""
    width, inputs = layer["outputs"], layer["inputs"] + layer["previous"]
    gates, start = GATES * width, layer["matrix"]
    return (
        matrix(weights, start, gates, inputs),
        matrix(weights, start + gates * inputs, gates, width),
        matrix(weights, start + gates * (inputs + width), 2, gates),
    )


@inlined
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = source[index]


@vectorised
def forward(
    layer: np.void,
    weights: np.ndarray,
    previous: np.ndarray,
    memories: np.ndarray,
    rows: np.ndarray,
    units: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Compute the layer for these `rows` of `previous`, from these `units` of `memories`."""
    count, sequences, width = len(rows), len(units), layer["outputs"]
    outputs, cells, squashed, before, gates, recurrent, inputs = _blocks(layer, scratch, count)
    of_inputs, of_outputs, biases = _parameters(layer, weights)
    source = block(scratch, layer["source"], count, layer["inputs"])
    for row in range(count):
        _copy(source[row], inputs[row, : layer["inputs"]])
        _copy(previous[rows[row]], inputs[row, layer["inputs"] :])
    multiply(inputs, of_inputs.T, gates)
    for start in range(0, count, sequences):
        for index, unit in enumerate(units):
            last = (
                outputs[start + index - sequences] if start else memories[unit, layer["memory"] :]
            )
            _copy(last, before[start + index])
        multiply(before[start : start + sequences], of_outputs.T, recurrent[:sequences])
        for index, unit in enumerate(units):
            row = start + index
            cell = cells[row - sequences] if start else memories[unit, layer["memory"] + width :]
            _open_gates(gates[row], recurrent[index], biases[0], biases[1])
            _step(gates[row], cell, cells[row], squashed[row], outputs[row])


@vectorised
def _open_gates(gates: np.ndarray, more: np.ndarray, bias: np.ndarray, other: np.ndarray) -> None:
    """Add the other three to one row's `gates`, and apply each gate's activation."""
    width = len(gates) // GATES
    candidates = gates[2 * width : 3 * width]
    for index in range(len(gates)):
        gates[index] += more[index] + bias[index] + other[index]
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
    entering, kept, candidate, leaving = (
        gates,
        gates[width:],
        gates[2 * width :],
        gates[3 * width :],
    )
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
    memories: np.ndarray,
    count: int,
    units: np.ndarray,
    scratch: np.ndarray,
    deltas: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Write the gradient for the layer's weights, and into `deltas` that for its source."""
    sequences, width = len(units), layer["outputs"]
    _, cells, squashed, before, gates, _, inputs = _blocks(layer, scratch, count)
    of_outputs, of_cells, _, of_before, of_gates, _, of_inputs = _blocks(layer, deltas, count)
    input_matrix, output_matrix, _ = _parameters(layer, weights)
    # These two hold what each sequence's later steps pass back.
    of_cells, of_before = of_cells[:sequences], of_before[:sequences]
    of_cells[:] = 0
    of_before[:] = 0
    for start in range(count - sequences, -1, -sequences):
        for index, unit in enumerate(units):
            row = start + index
            cell = cells[row - sequences] if start else memories[unit, layer["memory"] + width :]
            add(of_outputs[row], of_before[index])
            _step_back(
                gates[row], cell, squashed[row], of_outputs[row], of_cells[index], of_gates[row]
            )
        multiply(of_gates[start : start + sequences], output_matrix, of_before)
    for_inputs, for_outputs, for_biases = _parameters(layer, gradient)
    multiply(of_gates.T, inputs, for_inputs)
    multiply(of_gates.T, before, for_outputs)
    for_biases[0] = 0
    for row in range(count):
        add(for_biases[0], of_gates[row])
    _copy(for_biases[0], for_biases[1])
    multiply(of_gates, input_matrix, of_inputs)
    earlier = block(deltas, layer["source"], count, layer["inputs"])
    for row in range(count):
        _copy(of_inputs[row], earlier[row])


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
    entering, kept, candidate, leaving = (
        gates,
        gates[width:],
        gates[2 * width :],
        gates[3 * width :],
    )
    of_kept, of_candidate = of_gates[width:], of_gates[2 * width :]
    of_leaving = of_gates[3 * width :]
    # A loop is vectorised only if it has few arrays that might overlap.
    for index in range(width):
        slope = _ONE - squashed[index] * squashed[index]
        of_cell[index] += of_output[index] * leaving[index] * slope
    for index in range(width):
        slope = leaving[index] * (_ONE - leaving[index])
        of_leaving[index] = of_output[index] * squashed[index] * slope
    for index in range(width):
        slope = entering[index] * (_ONE - entering[index])
        of_gates[index] = of_cell[index] * candidate[index] * slope
    for index in range(width):
        slope = _ONE - candidate[index] * candidate[index]
        of_candidate[index] = of_cell[index] * entering[index] * slope
    for index in range(width):
        of_kept[index] = of_cell[index] * before[index] * kept[index] * (_ONE - kept[index])
    for index in range(width):
        of_cell[index] *= kept[index]


@vectorised
def write_memories(layer: np.void, scratch: np.ndarray, out: np.ndarray) -> None:
    """Write the layer's share of `out` [rows, state size], after a `forward` of one step."""
    outputs, cells = _blocks(layer, scratch, len(out))[:2]
    width = layer["outputs"]
    for row in range(len(out)):
        state = out[row, layer["memory"] :]
        _copy(outputs[row], state[:width])
        _copy(cells[row], state[width : 2 * width])
