"""Compiles a body to PTX. Every private name of numba-cuda that we rely on is in this file.

That is why the extra `gpu` allows only one `VERSION` of it.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.core.cgutils import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

VERSION = "0.30.4"
WARP = 32
_WORD = ir.IntType(64)
_SHARED_MEMORY = 3

# What the errors in all code so far say, by their numbers. Kernels share compiled functions.
MESSAGES: dict[int, str] = {}


def to_ptx(
    body: Callable[..., None], arguments: types.Type, capability: tuple[int, int]
) -> tuple[str, list[str]]:
    """Return a kernel `(error, count, lanes, arguments)` as PTX, and its modules of LLVM code.

    It calls `body(index, *arguments)` for each index below `count`, in the first `lanes` threads of
    each warp. A `raise` writes its number into `error`, int64 [1], and no body runs after that.
    """
    with global_compiler_lock, _adapted(capability) as modules:
        from numba import cuda

        def kernel(error: np.ndarray, count: int, lanes: int, arguments: tuple[Any, ...]) -> None:
            thread = np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
            warp, lane = divmod(thread, WARP)
            index = warp * lanes + lane
            if lane < lanes and index < count and error[0] == 0:
                _report_errors_to(error)
                body(index, *arguments)

        signature = types.int64[::1], types.int64, types.int64, arguments
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability)
    return ptx, modules


@contextlib.contextmanager
def _adapted(capability: tuple[int, int]) -> Iterator[list[str]]:
    """Change numba-cuda within the block. Yield a list that gets the LLVM code that it makes."""
    modules: list[str] = []
    with contextlib.ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if not hasattr(np, "row_stack"):  # It names this function, which NumPy 2.5 has dropped.
            vars(np)["row_stack"] = np.vstack
            stack.callback(delattr, np, "row_stack")
        from numba.cuda import dispatcher
        from numba.cuda.core.callconv import MinimalCallConv
        from numba.cuda.cudadrv import nvvm

        compile_ir = nvvm.compile_ir

        def compile_exactly(code: list[str], **options: Any) -> bytes:
            modules.extend(code)
            # A fused multiply-add rounds once where a CPU rounds twice, which changes games.
            return compile_ir(code, **options | {"fma": False})

        replace(nvvm, "compile_ir", compile_exactly)
        # Each function that a kernel calls asks for the current device, though `cc` is given.
        card = SimpleNamespace(compute_capability=capability)
        replace(dispatcher, "get_current_device", lambda: card)
        replace(MinimalCallConv, "return_user_exc", _report_and_exit)
        yield modules


def _report_and_exit(
    _: Any, builder: Any, exc: Any, exc_args: Any = None, *__: Any, **___: Any
) -> None:
    """Compile a `raise`. Returning through all callers can make a warp three times slower."""
    message = str(exc_args[0] if exc_args else exc)
    number = 1 + zlib.crc32(message.encode())
    MESSAGES[number] = message
    builder.store(_WORD(number), builder.load(_error_pointer(builder)))
    kind = ir.FunctionType(ir.VoidType(), [])
    builder.call(ir.InlineAsm(kind, "exit;", "~{memory}", side_effect=True), [])
    builder.unreachable()


@intrinsic
def _report_errors_to(_: Any, error: types.Array) -> Any:
    def write(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        array = context.make_array(error)(context, builder, arguments[0])
        builder.store(array.data, _error_pointer(builder))
        return context.get_dummy_value()

    return types.none(error), write


def _error_pointer(builder: Any) -> Any:
    """Return the variable that points to a launch's `error`. Each block of threads has its own."""
    name, kind = "error_pointer", _WORD.as_pointer()
    if name not in builder.module.globals:
        variable = cgutils.add_global_variable(builder.module, kind, name, _SHARED_MEMORY)
        variable.linkage, variable.align = "linkonce_odr", 8
        variable.initializer = ir.Constant(kind, ir.Undefined)
    return builder.module.globals[name]
