"""Launches bodies on one GPU, through NVIDIA's driver."""

import ctypes
import functools
import importlib.metadata
import os
import re
from collections.abc import Callable
from typing import Any, Protocol

import torch

from envs.cuda import cubins
from envs.cuda.arguments import type_of, words_of
from envs.cuda.cards import problem_for_torch
from envs.cuda.numba_private import VERSION, WARP
from envs.errors import EnvSetupError

Body = Callable[..., None]

_BLOCK = 128
# What CUDA 13 needs.
_OLDEST_CAPABILITY = (7, 5)
_OLDEST_DRIVER = 13000
_OUT_OF_MEMORY = 2
_OR_THE_CPU = "To play on the CPU, set the device to cpu."


class Launcher(Protocol):
    """Runs bodies on a device's tensors, in order with torch's work there and without waiting."""

    device: torch.device
    # Says which card and which compilers these are.
    description: str

    def __call__(
        self,
        body: Body,
        count: int,
        arguments: tuple[Any, ...],
        error: torch.Tensor,
        label: str | None = None,
    ) -> None:
        """Call `body(index, *arguments)` for each index below `count`.

        An error that it raises sets `error`, int64 [1], to its number. Until that is 0 again, no
        body runs. A `label` is for a long body, whose indices take different branches.
        """

    def message_of(self, error: int) -> str:
        """Return what the error that has this number says."""


class Gpu:
    """The `Launcher` of one GPU. Launch a body once before capturing it, as that loads it."""

    def __init__(self, name: str) -> None:
        """Take a name such as `cuda` or `cuda:1`. Raise `EnvSetupError` if it cannot be used."""
        if not (found := re.fullmatch(r"cuda(?::(\d{1,3}))?", name)):
            raise EnvSetupError(f"The device must be auto, cpu, cuda or cuda:N, not '{name}'.")
        if problem := problem_for_torch(int(found[1] or 0)) or _missing_extra():
            raise EnvSetupError(f"{problem} {_OR_THE_CPU}")
        index = int(found[1] or torch.cuda.current_device())
        self.device = torch.device("cuda", index)
        card = torch.cuda.get_device_properties(index)
        self._capability = card.major, card.minor
        self._resident_warps = cubins.RESIDENT_WARPS * card.multi_processor_count
        if torch.version.hip or self._capability < _OLDEST_CAPABILITY:
            raise EnvSetupError(
                f"Games need one of NVIDIA's cards from Turing on, such as a T4 or an RTX 2060, "
                f"and not the {card.name}. {_OR_THE_CPU}"
            )
        driver = ctypes.c_int()
        _call("cuDriverGetVersion", ctypes.byref(driver))
        if driver.value < _OLDEST_DRIVER:
            raise EnvSetupError(
                f"Games on a GPU need NVIDIA's driver 580 or newer, for CUDA 13. This one is for "
                f"CUDA {driver.value // 1000}. Update it. {_OR_THE_CPU}"
            )
        versions = f"driver {driver.value}, torch {torch.__version__}, {cubins.version()}"
        self.description = f"{card.name} ({versions})"
        self._functions: dict[tuple[Body, Any], ctypes.c_void_p] = {}
        self._messages: dict[int, str] = {}

    def __call__(
        self,
        body: Body,
        count: int,
        arguments: tuple[Any, ...],
        error: torch.Tensor,
        label: str | None = None,
    ) -> None:
        # Threads of a warp wait for each other's branches, so long bodies get few to a warp.
        lanes = min(WARP, -(-count // self._resident_warps)) if label else WARP
        blocks = -(-count // (lanes * _BLOCK // WARP))
        words = words_of((error, count, lanes, arguments))
        values = (ctypes.c_int64 * len(words))(*words)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
        with torch.cuda.device(self.device):
            if (key := (body, type_of(arguments))) not in self._functions:
                cubin = cubins.cubin_for(body, arguments, self._capability, label)
                self._functions[key] = _load(cubin.code, self.device)
                self._messages |= cubin.messages
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            shape = blocks, 1, 1, _BLOCK, 1, 1
            _call("cuLaunchKernel", self._functions[key], *shape, 0, stream, pointers, None)

    def message_of(self, error: int) -> str:
        return self._messages[error]


def _missing_extra() -> str | None:
    try:
        cubins.version()
    except importlib.metadata.PackageNotFoundError as error:
        lack = f"{error.name} is not installed"
    else:
        if (found := importlib.metadata.version("numba-cuda")) == VERSION:
            return None
        lack = f"numba-cuda is at {found}, and not at {VERSION}"
    remedy = 'In the checkout, run: pip install ".[gpu]".'
    return f"Games on a GPU need the extra gpu, but {lack}. {remedy}"


@functools.cache
def _load(code: bytes, device: torch.device) -> ctypes.c_void_p:
    torch.cuda.synchronize(device)  # This makes torch's context current in this thread.
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), code)
    _call("cuModuleGetFunction", ctypes.byref(function), module, cubins.ENTRY.encode())
    return function


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_driver(), name)(*arguments):
        kind = torch.OutOfMemoryError if code == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"NVIDIA's driver has answered {name} with the error {code}.")
