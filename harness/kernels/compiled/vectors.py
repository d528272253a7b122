"""The innermost loops, written for LLVM in whole vector registers, which Numba cannot express.

Each takes addresses and strides in bytes, and checks nothing.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.core.types.containers import StarArgUniTuple
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

_FEATURES = numba.config.CPU_FEATURES
_HAS_AVX512 = "+avx512f" in (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES)
# The floats in a vector, and the shape of the tile of sums that fills the registers.
LANES = 16 if _HAS_AVX512 else 8
TILE_ROWS, TILE_VECTORS = 6, 4 if _HAS_AVX512 else 2
EDGE_ROWS = 8

_INT, _INDEX, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_VECTOR, _BYTES = ir.VectorType(_FLOAT, LANES), ir.IntType(8).as_pointer()


def _instruction(write: Callable[..., None]) -> Any:
    """Make `write(builder, *integers)` a function that compiled code calls with the integers."""

    def typed(typing: Any, *integers: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            write(builder, *cgutils.unpack_tuple(builder, arguments[0]))

        return types.void(StarArgUniTuple(types.int64, len(integers))), generate

    return intrinsic(typed)


def _at(builder: Any, kind: ir.Type, address: Any, *steps: tuple[Any, Any]) -> Any:
    """Return a pointer to `kind` at an address plus the sum of each (index × stride)."""
    pointer = builder.inttoptr(address, _BYTES)
    for step in steps:
        factors = (_INT(each) if isinstance(each, int) else each for each in step)
        pointer = builder.gep(pointer, [builder.mul(*factors)])
    return builder.bitcast(pointer, kind.as_pointer())


def _shuffled(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, LANES)(lanes))


def _repeated(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INDEX(0))
    return _shuffled(builder, vector, vector, [0] * LANES)


def _call(builder: Any, name: str, result: ir.Type, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _tile_product(height: int, vectors: int) -> Any:
    """Return a function that adds left [rows, depth] @ right [depth, columns] to a tile of `out`.

    The tile has up to `height` rows. One that is a single vector wide may have fewer columns.
    """

    def write(builder: Any, *integers: Any) -> None:
        left, left_row, left_column, right, right_row, out, out_row, rows, depth, columns = integers
        lanes = ir.VectorType(_INDEX, LANES)(list(range(LANES)))
        mask = builder.icmp_signed("<", lanes, _repeated(builder, builder.trunc(columns, _INDEX)))
        masked = f"llvm.masked.{{}}.v{LANES}f32.p0".format

        def load(pointer: Any) -> Any:
            if vectors > 1:
                return builder.load(pointer, align=4)
            return _call(builder, masked("load"), _VECTOR, pointer, _INDEX(4), mask, _VECTOR(None))

        def vectors_of(address: Any, row: tuple[Any, Any]) -> list[Any]:
            return [_at(builder, _VECTOR, address, row, (n, 4 * LANES)) for n in range(vectors)]

        # In place of rows that are missing, the last is computed again.
        last = builder.sub(rows, _INT(1))
        lines = [_call(builder, "llvm.smin.i64", _INT, _INT(row), last) for row in range(height)]
        places = [vectors_of(out, (line, out_row)) for line in lines]
        sums = [[cgutils.alloca_once_value(builder, load(each)) for each in own] for own in places]
        with cgutils.for_range(builder, depth) as loop:
            factors = [load(each) for each in vectors_of(right, (loop.index, right_row))]
            for line, own in zip(lines, sums, strict=True):
                number = _at(builder, _FLOAT, left, (line, left_row), (loop.index, left_column))
                scale = _repeated(builder, builder.load(number))
                for total, factor in zip(own, factors, strict=True):
                    product = builder.fmul(scale, factor, flags=["contract"])
                    builder.store(
                        builder.fadd(builder.load(total), product, flags=["contract"]), total
                    )
        for own, totals in zip(places, sums, strict=True):
            for place, total in zip(own, map(builder.load, totals), strict=True):
                if vectors > 1:
                    builder.store(total, place, align=4)
                else:
                    _call(builder, masked("store"), ir.VoidType(), total, place, _INDEX(4), mask)

    return _instruction(write)


add_tile = _tile_product(TILE_ROWS, TILE_VECTORS)
add_edge = _tile_product(EDGE_ROWS, 1)


@_instruction
def transpose_square(builder: Any, source: Any, source_row: Any, out: Any, out_row: Any) -> None:
    """Write the transpose of a matrix [LANES, LANES], by interleaving its halves repeatedly."""
    places = [_at(builder, _VECTOR, source, (row, source_row)) for row in range(LANES)]
    rows, half = [builder.load(each, align=4) for each in places], LANES // 2
    orders = [[start + n // 2 + n % 2 * LANES for n in range(LANES)] for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [_shuffled(builder, *pair, order) for pair in pairs for order in orders]
    for index, row in enumerate(rows):
        builder.store(row, _at(builder, _VECTOR, out, (index, out_row)), align=4)


@_instruction
def prefetch(builder: Any, address: Any) -> None:
    """Start to bring the memory at an address into the cache."""
    reading_data = _INDEX(0), _INDEX(3), _INDEX(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), _at(builder, _FLOAT, address), *reading_data)


@intrinsic
def floats_at(typing: Any, address: Any) -> Any:
    """Return an address as a pointer to float32, for `numba.carray`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _at(builder, _FLOAT, arguments[0])

    return CPointer(types.float32)(types.int64), generate
