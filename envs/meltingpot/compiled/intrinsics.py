"""Operations that Numba cannot express for both a CPU and a GPU, written in LLVM."""

from typing import Any

from numba.core import cgutils, types
from numba.core.cgutils import ir
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array


@intrinsic
def items(_: Any, entries: Any) -> Any:
    """Return the items of a list that are in use. On a GPU no function can return a slice."""
    item = entries.typeof("items").dtype
    result = types.Array(item, 1, "C")

    def write(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        def member(name: str, kind: types.Type) -> Any:
            offset, data_type = entries.offset(name), context.get_data_type(kind)
            return cgutils.get_record_member(builder, arguments[0], offset, data_type)

        array = context.make_array(result)(context, builder)
        size = builder.load(member("size", types.int64))
        step = context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(item)))
        populate_array(array, member("items", item), [size], [step], step, meminfo=None)
        return array._getvalue()  # noqa: SLF001 - Numba's guide to extensions does the same

    return result(entries), write


@intrinsic
def set_to_zero(_: Any, record: types.Record) -> Any:
    """Set all of a record's fields to zero."""

    def write(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        cgutils.memset(builder, arguments[0], context.get_constant(types.intp, record.size), 0)
        return context.get_dummy_value()

    return types.none(record), write


@intrinsic
def lowest_bit(_: Any, bits: types.Integer) -> Any:
    """Return the place of the lowest bit that is set. There must be one."""

    def write(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.int64), write


@intrinsic
def compare_and_swap(_: Any, array: types.Array, index: Any, old: Any, new: Any) -> Any:
    """Replace an item if it is `old`, and return what it was. No other thread can come between."""

    def write(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = _item_pointer(context, builder, array, *arguments[:2])
        pair = builder.cmpxchg(pointer, *arguments[2:], "monotonic", "monotonic")
        return builder.extract_value(pair, 0)

    return array.dtype(array, types.intp, array.dtype, array.dtype), write


@intrinsic
def fetch_and_add(_: Any, array: types.Array, index: Any, amount: Any) -> Any:
    """Add to an item, and return what it was. No other thread can come between."""

    def write(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = _item_pointer(context, builder, array, *arguments[:2])
        return builder.atomic_rmw("add", pointer, arguments[2], "monotonic")

    return array.dtype(array, types.intp, array.dtype), write


@intrinsic
def fence(_: Any) -> Any:
    """Order this thread's reads and writes of memory, as all other threads see them."""

    def write(context: Any, builder: Any, *_: Any) -> Any:
        if builder.module.triple.startswith("nvptx"):
            kind = ir.FunctionType(ir.VoidType(), [])
            barrier = cgutils.get_or_insert_function(builder.module, kind, "llvm.nvvm.membar.gl")
            builder.call(barrier, [])
        else:
            builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), write


def _item_pointer(context: Any, builder: Any, kind: types.Array, value: Any, index: Any) -> Any:
    array = context.make_array(kind)(context, builder, value)
    return cgutils.get_item_pointer(context, builder, kind, array, [index])
