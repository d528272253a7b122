"""Makes a body's machine code for a GPU, and keeps it in the user's cache. This needs no GPU."""

import contextlib
import hashlib
import importlib.metadata
import json
import re
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envs import compiling
from envs.cuda import numba_private
from envs.cuda.arguments import type_of, words_of

ENTRY = "kernel"
# With so few registers for each thread, a multiprocessor holds `RESIDENT_WARPS`.
_REGISTERS = 64
RESIDENT_WARPS = 32
# The words of `error`, `count` and `lanes`.
_OWN_WORDS = 9
# The packages of the extra `gpu` that decide the machine code.
COMPILERS = ("numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink")


@dataclass(frozen=True)
class Cubin:
    """The machine code of one kernel, and what its errors say, by their numbers."""

    code: bytes
    messages: dict[int, str]


def version() -> str:
    """Return a text that changes with this package's source and with NVIDIA's compilers."""
    versions = map(importlib.metadata.version, COMPILERS)
    return " ".join([compiling.folder_for(version).name, *versions])


def cubin_for(
    body: Callable[..., None],
    arguments: tuple[Any, ...],
    capability: tuple[int, int],
    label: str | None = None,
) -> Cubin:
    """Return `numba_private.to_ptx`'s kernel for arguments like these.

    If it has to be compiled, a line with any `label` says so.
    """
    key = hashlib.sha256(repr((version(), str(type_of(arguments)), capability)).encode())
    path = compiling.folder_for(body) / f"{body.__name__}-{key.hexdigest()[:16]}.zip"
    # A file may be half written, by a power cut or by another process, which its checksums show.
    if_unreadable = contextlib.suppress(OSError, KeyError, zipfile.BadZipFile)
    with if_unreadable:
        return _read(path)
    with compiling.locked(path.parent) as (can_keep, outcome):
        with if_unreadable:
            return _read(path)
        if label:
            print(f"Compiling {label} for the GPU. {outcome}", file=sys.stderr, flush=True)
        ptx, _ = numba_private.to_ptx(body, type_of(arguments), capability)
        cubin = Cubin(assemble(ptx, arguments, capability), dict(numba_private.MESSAGES))
        if can_keep:
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("cubin", cubin.code)
                archive.writestr("messages", json.dumps(list(cubin.messages.items())))
    return cubin


def assemble(ptx: str, arguments: tuple[Any, ...], capability: tuple[int, int]) -> bytes:
    """Return the machine code of a kernel, which must take the `words_of` these arguments."""
    from cuda.bindings import nvjitlink

    ((name, parameters),) = re.findall(r"\.entry (\w+)\(([^)]*)\)", ptx)
    found, expected = re.findall(r"\.param (\S+)", parameters), len(words_of(arguments))
    if found != [".u64"] * (_OWN_WORDS + expected):
        raise RuntimeError(
            f"numba-cuda has given a kernel {len(found)} parameters, and not "
            f"{_OWN_WORDS + expected} of 64 bits. Install its version from the extra `gpu`."
        )
    source = ptx.replace(name, ENTRY).encode()
    options = ["-arch=sm_{}{}".format(*capability), f"-maxrregcount={_REGISTERS}"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
    finally:
        nvjitlink.destroy(linker)
    return bytes(code)


def _read(path: Path) -> Cubin:
    with zipfile.ZipFile(path) as archive:
        return Cubin(archive.read("cubin"), dict(json.loads(archive.read("messages"))))
