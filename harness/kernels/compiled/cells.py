"""The forward and backward pass of `harness.policy.layers.CellEncoder`.

A few hundred views have few different pairs of a cell's colour and the own cell's. So the encoder
runs once for each pair, a cell looks its result up, and its gradient is added to its pair's.
"""

from typing import Any

import numpy as np

from envs.compiling import array_view, compiled
from harness.kernels.compiled import activations
from harness.kernels.compiled.arrays import (
    Block,
    add_product,
    add_rows,
    copy,
    matrix,
    matrix_at,
    part,
    transpose,
    vectorised,
)
from harness.policy.description import CELL_WAVES, CELL_WIDTH

# So many cells are taken at a time. All of them may differ.
_CELLS = 32_000
_SLOT_BITS = 16
_SLOTS = 1 << _SLOT_BITS
_WAVES = len(CELL_WAVES)
_INPUTS = 6 * _WAVES
# The waves of each value of a channel, one after another.
_WAVES_OF = np.sin([v * speed + phase for v in range(256) for speed, phase in CELL_WAVES])
_WAVES_OF = _WAVES_OF.astype(np.float32)
# In the scratch memory, these columns follow the slots and the transposed matrices.
_CODES, _PAIRS, _ENCODED = 0, 1, 3
_HIDDEN = _ENCODED + _INPUTS
_SLOPES, _OF_HIDDEN, _RESULTS = (_HIDDEN + n * CELL_WIDTH for n in (1, 2, 3))


@compiled
def room(features: int) -> int:
    """Return the size of the scratch memory, for so many features of each cell."""
    return _SLOTS + CELL_WIDTH * (_INPUTS + features) + _CELLS * (_RESULTS + features)


@array_view
def _parameters(layer: np.void, addresses: np.ndarray, features: int) -> tuple[np.ndarray, ...]:
    """Return the matrix and the bias [1, outputs] of each of its two layers."""
    first = layer["parameter"]
    return (
        matrix_at(addresses[first], CELL_WIDTH, _INPUTS),
        matrix_at(addresses[first + 1], 1, CELL_WIDTH),
        matrix_at(addresses[first + 2], features, CELL_WIDTH),
        matrix_at(addresses[first + 3], 1, features),
    )


@array_view
def _scratch(work: np.ndarray, features: int) -> tuple[np.ndarray, ...]:
    """Return the end of `work` as the slots, two transposed matrices, and all the columns."""
    own = work[len(work) - room(features) :]
    second = _SLOTS + CELL_WIDTH * _INPUTS
    return (
        own[:_SLOTS],
        matrix(own, _SLOTS, _INPUTS, CELL_WIDTH),
        matrix(own, second, CELL_WIDTH, features),
        own[second + CELL_WIDTH * features :],
    )


@compiled
def _colour(pixels: np.ndarray, cell: int) -> Any:
    return pixels[3 * cell] << 16 | pixels[3 * cell + 1] << 8 | pixels[3 * cell + 2]


@compiled
def _number_pairs(
    pixels: np.ndarray, rows: np.ndarray, own_cell: int, slots: np.ndarray, columns: np.ndarray
) -> int:
    """List the different pairs in these rows, give each cell its pair's number, and count them.

    A float32 holds a colour exactly. A slot of the hash table holds a pair's number plus 1.
    """
    cells, count = pixels.shape[1] // 3, 0
    codes, pairs = columns[_CODES * _CELLS :], columns[_PAIRS * _CELLS :]
    slots[:] = 0
    for row in range(len(rows)):
        view = pixels[rows[row]]
        own = np.int64(_colour(view, own_cell))
        for cell in range(cells):
            colour = np.int64(_colour(view, cell))
            slot = ((own << 24 | colour) * 0x1E3779B97F4A7C15 >> 64 - _SLOT_BITS) & _SLOTS - 1
            while True:
                code = int(slots[slot]) - 1
                if code < 0:
                    code, count = count, count + 1
                    slots[slot], pairs[2 * code], pairs[2 * code + 1] = count, colour, own
                    break
                if pairs[2 * code] == np.float32(colour) and pairs[2 * code + 1] == np.float32(own):
                    break
                slot = (slot + 1) & _SLOTS - 1
            codes[row * cells + cell] = code
    return count


@vectorised
def _table_of(layer: np.void, mlp: Any, seen: Any, work: np.ndarray, rows: np.ndarray) -> Block:
    """Return the pairs in these rows, with their waves, hidden activations and slopes."""
    features = layer["outputs"] // (seen.pixels.shape[1] // 3)
    first, bias, _, _ = _parameters(layer, mlp.weights, features)
    slots, transposed, _, columns = _scratch(work, features)
    transpose(first, transposed)
    count = _number_pairs(seen.pixels, rows, layer["own_cell"], slots, columns)
    table = Block(columns, _CELLS, 0, count)
    pairs, encoded = part(table, _PAIRS, 2), part(table, _ENCODED, _INPUTS)
    hidden = part(table, _HIDDEN, CELL_WIDTH)
    for code in range(table.size):
        for channel in range(6):
            value = np.int64(pairs[code, channel // 3]) >> 8 * (2 - channel % 3) & 255
            for wave in range(_WAVES):
                encoded[code, channel * _WAVES + wave] = _WAVES_OF[value * _WAVES + wave]
        copy(bias[0], hidden[code])
    add_product(encoded, transposed, hidden)
    slopes = part(table, _SLOPES, CELL_WIDTH)
    activations.apply(mlp.activation, hidden.reshape(-1), slopes.reshape(-1))
    return table


@vectorised
def forward(layer: np.void, mlp: Any, seen: Any, work: np.ndarray, kept: Block) -> None:
    """Write the features [rows, cells × features] of a block's rows."""
    cells = seen.pixels.shape[1] // 3
    features, out = layer["outputs"] // cells, part(kept, layer["target"], layer["outputs"])
    _, _, second, second_bias = _parameters(layer, mlp.weights, features)
    _, _, of_hidden, columns = _scratch(work, features)
    transpose(second, of_hidden)
    for start in range(0, kept.size, _CELLS // cells):
        stop = min(start + _CELLS // cells, kept.size)
        rows = seen.pixel_rows[kept.first + start : kept.first + stop]
        table = _table_of(layer, mlp, seen, work, rows)
        results = part(table, _RESULTS, features)
        for code in range(table.size):
            copy(second_bias[0], results[code])
        add_product(part(table, _HIDDEN, CELL_WIDTH), of_hidden, results)
        _look_up(columns[_CODES * _CELLS :], results, out[start:stop].reshape(-1, features))


@compiled
def _look_up(codes: np.ndarray, results: np.ndarray, out: np.ndarray) -> None:
    # With the cells inside, so that the inner loop is a long one.
    for feature in range(out.shape[1]):
        for cell in range(len(out)):
            out[cell, feature] = results[np.uint32(codes[cell]), feature]


@compiled
def _add_by_pair(codes: np.ndarray, of_cells: np.ndarray, of_results: np.ndarray) -> None:
    # With the features inside, as most cells add to one pair and would wait for each other.
    for cell in range(len(of_cells)):
        code = np.uint32(codes[cell])
        for feature in range(of_cells.shape[1]):
            of_results[code, feature] += of_cells[cell, feature]


@vectorised
def backward(
    layer: np.void,
    mlp: Any,
    seen: Any,
    work: np.ndarray,
    kept: Block,
    deltas: Block,
    gradients: np.ndarray,
) -> None:
    """Add the gradient for the encoder's weights, from that for a block's features."""
    cells = seen.pixels.shape[1] // 3
    features, given = layer["outputs"] // cells, part(deltas, layer["target"], layer["outputs"])
    second, columns = _parameters(layer, mlp.weights, features)[2], _scratch(work, features)[3]
    for_first, for_first_bias, for_second, for_second_bias = _parameters(layer, gradients, features)
    for start in range(0, kept.size, _CELLS // cells):
        stop = min(start + _CELLS // cells, kept.size)
        rows = seen.pixel_rows[kept.first + start : kept.first + stop]
        table = _table_of(layer, mlp, seen, work, rows)
        of_results, of_hidden = part(table, _RESULTS, features), part(table, _OF_HIDDEN, CELL_WIDTH)
        of_results[:] = 0
        of_hidden[:] = 0
        of_cells = given[start:stop].reshape(-1, features)
        _add_by_pair(columns[_CODES * _CELLS :], of_cells, of_results)
        add_product(of_results.T, part(table, _HIDDEN, CELL_WIDTH), for_second)
        add_rows(of_results, for_second_bias[0])
        add_product(of_results, second, of_hidden)
        slopes = part(table, _HIDDEN if mlp.activation == activations.RELU else _SLOPES, CELL_WIDTH)
        activations.through(mlp.activation, of_hidden.reshape(-1), slopes.reshape(-1))
        add_product(of_hidden.T, part(table, _ENCODED, _INPUTS), for_first)
        add_rows(of_hidden, for_first_bias[0])
