"""Stand-ins for a GPU, on which `DeviceGames` runs without one.

`OnCpu` runs the bodies as Numba compiles them for a CPU. `emulated_gpu` runs the product's own
launcher against a stand-in for NVIDIA's driver, which executes the very LLVM code that numba-cuda
hands to NVIDIA's compiler. Neither shows races, speed, or what that compiler and the card do.
"""

import contextlib
import ctypes
import functools
import re
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import llvmlite.binding as llvm
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from envs.compiling import Loop
from envs.cuda import cubins, launching, numba_private
from envs.cuda.arguments import Records, mapped, type_of
from envs.meltingpot.device import games

H100 = {"name": "emulated H100", "major": 9, "minor": 0, "multi_processor_count": 1}

# Two workers' threads that patch one name at once would leave the patch in place.
_PATCHING = threading.Lock()


class OnCpu:
    """A `Launcher` that runs each body in a loop. A `raise` comes through at once."""

    device = torch.device("cpu")
    description = "CPU"

    def __call__(self, body, count, arguments, error, label=None):
        with torch._C._DisableTorchDispatch():
            types = mapped(lambda each: getattr(each, "dtype", None), arguments)
            _loop_for(body, label, types)(count, *mapped(_on_host, arguments))

    def games(self, substrate, count, **options):
        """Return games whose worlds have the CPU engine's type, so that they share its code."""
        with _PATCHING, mock.patch.object(games, "fitted", lambda world, _: world):
            return games.DeviceGames(substrate, count, self, **options)


@functools.cache
def _loop_for(body, label, types):
    return Loop(body, label)


def _on_host(argument):
    return argument.numpy() if isinstance(argument, Records | torch.Tensor) else argument


class Graph(TorchDispatchMode):
    """Records torch's operations and a launcher's launches, to replay them as a CUDA graph would.

    A replay runs none of the Python that made them, and uses the same memory. Unlike a capture,
    recording also does the work.
    """

    # These wait for the device, or copy from the host.
    FORBIDDEN = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal")

    def __init__(self, games):
        super().__init__()
        self._games, self._launcher, self._work = games, games._launcher, []

    def __enter__(self):
        self._games._launcher = self._launch
        return super().__enter__()

    def __exit__(self, *details):
        self._games._launcher = self._launcher
        return super().__exit__(*details)

    def _launch(self, *arguments):
        self._work.append((self._launcher, arguments, {}, None))
        self._launcher(*arguments)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        assert name not in self.FORBIDDEN, f"{name} cannot be captured"
        if name.startswith("index"):
            assert all(each is None or each.dtype != torch.bool for each in arguments[1])
        result = function(*arguments, **options or {})
        # A view needs no work, and new memory keeps what it holds.
        if not function.is_view and "empty" not in name:
            self._work.append((function, arguments, options or {}, result))
        return result

    def replay(self):
        for function, arguments, options, result in self._work:
            found = function(*arguments, **options)
            if result is not None:
                for old, new in zip(tree_leaves(result), tree_leaves(found), strict=True):
                    old.copy_(new)


_REGISTERS = [f"{name}.{axis}" for name in ("tid", "ctaid", "ntid") for axis in "xyz"]
# A thread that exits jumps back to the loop over the threads.
_LAUNCH = """
@exit_point = global [64 x i64] zeroinitializer
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32)
define void @stand_in.exit() {{
  call void @_longjmp(ptr @exit_point, i32 1)
  unreachable
}}
define void @stand_in.membar.gl() {{ ret void }}
declare void @"{name}"({kinds})
define void @launch(i32 %blocks, i32 %threads, ptr %pointers) {{
entry:
  store i32 %threads, ptr @ntid.x
  store i32 0, ptr @ctaid.x
  store i32 0, ptr @tid.x
  br label %thread
thread:
  %exited = call i32 @_setjmp(ptr @exit_point)
  %is_new = icmp eq i32 %exited, 0
  br i1 %is_new, label %run, label %next
run:
{loads}
  call void @"{name}"({arguments})
  br label %next
next:
  %tid = load volatile i32, ptr @tid.x
  %block = load volatile i32, ptr @ctaid.x
  %following = add i32 %tid, 1
  %carry = udiv i32 %following, %threads
  %new_tid = urem i32 %following, %threads
  %new_block = add i32 %block, %carry
  store i32 %new_tid, ptr @tid.x
  store i32 %new_block, ptr @ctaid.x
  %more = icmp ult i32 %new_block, %blocks
  br i1 %more, label %thread, label %end
end:
  ret void
}}
"""
_REGISTER = """
@{0} = global i32 0
define i32 @stand_in.read.ptx.sreg.{0}() {{
  %value = load i32, ptr @{0}
  ret i32 %value
}}
"""
# What the C library has in place of NVIDIA's. Any other function of theirs is refused.
_LIBRARY = {"log", "exp", "sqrt", "lgamma", "fabs", "floor", "pow", "fmod", "fmin", "fmax"}
_IS_NAN = """
define i32 @isnand(double %number) {
  %is_nan = fcmp uno double %number, %number
  %result = zext i1 %is_nan to i32
  ret i32 %result
}
"""


def _for_host(text):
    text = re.sub(r"^target (triple|datalayout).*$", "", text, flags=re.MULTILINE)
    text = text.replace("llvm.nvvm.", "stand_in.").replace("linkonce_odr", "weak_odr")
    text = re.sub(r'call void asm sideeffect "exit;".*', "call void @stand_in.exit()", text)
    text = re.sub(r" ?addrspace\(3\)", "", text).replace('@"__nv_', '@"')
    return llvm.parse_assembly(f"{text}\ndeclare void @stand_in.exit()")


def _executable(modules):
    """Return `launch(blocks, threads, pointers to the parameters)` for a kernel's LLVM code."""
    module = _for_host(modules[0])
    for text in modules[1:]:
        module.link_in(_for_host(text))
    (kernel,) = (each for each in module.functions if "to_ptx" in each.name)
    kinds = [str(each.type) for each in kernel.arguments]
    loads = "\n".join(
        f"%s{n} = getelementptr ptr, ptr %pointers, i64 {n}\n"
        f"%p{n} = load ptr, ptr %s{n}\n%a{n} = load {kind}, ptr %p{n}"
        for n, kind in enumerate(kinds)
    )
    passed = ", ".join(f"{kind} %a{n}" for n, kind in enumerate(kinds))
    launch = _LAUNCH.format(name=kernel.name, loads=loads, arguments=passed, kinds=", ".join(kinds))
    module.link_in(
        llvm.parse_assembly(launch + _IS_NAN + "".join(map(_REGISTER.format, _REGISTERS)))
    )
    declared = {each.name for each in module.functions if each.is_declaration}
    unknown = {name for name in declared if not name.startswith("llvm.")} - _LIBRARY
    assert unknown == {"_setjmp", "_longjmp"}, unknown
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    kind = ctypes.CFUNCTYPE(None, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)
    launch = kind(engine.get_function_address("launch"))
    launch.engine = engine
    return launch


class Driver:
    """Stands in for NVIDIA's library. A function's handle is its place in `kernels`, plus one."""

    def __init__(self):
        self.version = 13000
        # For each body that has been compiled: its name, its cubin and its LLVM code.
        self.kernels = []
        self._cubins = {}
        self._executable = functools.cache(lambda handle: _executable(self.kernels[handle - 1][2]))

    def cubin_for(self, body, arguments, capability, label=None):
        if (key := (body, type_of(arguments))) not in self._cubins:
            ptx, modules = numba_private.to_ptx(*key, capability)
            self._cubins[key] = cubins.assemble(ptx, arguments, capability)
            self.kernels.append((body.__name__, self._cubins[key], modules))
        return cubins.Cubin(self._cubins[key], dict(numba_private.MESSAGES))

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version

    def cuModuleLoadData(self, module, code):
        assert code.startswith(b"\x7fELF")
        module._obj.value = 1 + [each[1] for each in self.kernels].index(code)

    def cuModuleGetFunction(self, function, module, name):
        assert b"\0.text." + name + b"\0" in self.kernels[module.value - 1][1]
        function._obj.value = module.value

    def cuLaunchKernel(self, function, *rest):
        blocks, *_, threads, _, _, _, _, pointers, _ = rest
        assert blocks > 0
        self._executable(function.value)(blocks, threads, pointers)


DRIVER = Driver()


@contextlib.contextmanager
def emulated_gpu(**card):
    """Within the block, `Gpu("cuda")` works, on tensors that are in the host's memory."""
    card = SimpleNamespace(**H100 | card)
    original = launching.Gpu.__init__

    def on_the_host(gpu, name):
        original(gpu, name)
        gpu.device = torch.device("cpu")

    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            device_count=lambda: 1,
            current_device=lambda: 0,
            get_arch_list=lambda: ["sm_75", "sm_90a", "compute_120"],
            get_device_properties=lambda _: card,
            get_device_capability=lambda _: (card.major, card.minor),
            get_device_name=lambda _: card.name,
            device=contextlib.nullcontext,
            current_stream=lambda: SimpleNamespace(cuda_stream=0),
            synchronize=lambda _: None,
            is_current_stream_capturing=lambda: False,
        ),
        mock.patch.object(launching.Gpu, "__init__", on_the_host),
        mock.patch.object(launching, "_driver", lambda: DRIVER),
        mock.patch.object(cubins, "cubin_for", DRIVER.cubin_for),
    ):
        yield


needs_the_extra = pytest.mark.skipif(
    sys.platform != "linux", reason="the extra gpu is not installed"
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
