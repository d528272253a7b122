"""A guard against LuaJIT's running 20 times slower in a crowded address space.

LuaJIT must place compiled code within about 1 GB of the engine's library. Where other mappings
have filled that range, as they do in a Ray worker, it retries `mmap` without end. So the engine is
loaded beside a range that we keep clear. Failing that, the interpreter is used, which costs less.
"""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path

_REACH = 2**30 - 2**21
_MEGABYTE = 2**20
# LuaJIT tries 32 random addresses, so with this share free it finds room 999 times in 1,000.
_ENOUGH_FREE = 0.2
_MAP_FAILED = ctypes.c_void_p(-1).value


@contextlib.contextmanager
def room_for_compiled_code() -> Iterator[None]:
    """Keep addresses free beside a library that is loaded in the block. This takes no memory."""
    if sys.platform != "linux":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

    def reserve(size: int) -> int:
        return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

    if (room := reserve(_REACH)) == _MAP_FAILED:
        yield
        return
    # Linux fills the highest gap first. With those plugged, the library lands just below the room.
    plugs = [reserve(_MEGABYTE)]
    while room < plugs[-1] != _MAP_FAILED and len(plugs) < 10_000:
        plugs.append(reserve(_MEGABYTE))
    try:
        yield
    finally:
        for plug in plugs:
            libc.munmap(plug, _MEGABYTE)
        # A page stays in each megabyte. Compiled code fits between them; libraries and heaps don't.
        for start in range(room, room + _REACH, _MEGABYTE):
            libc.munmap(start + mmap.PAGESIZE, _MEGABYTE - mmap.PAGESIZE)


def has_room_for_compiled_code() -> bool:
    """Return whether enough addresses near the engine are free for LuaJIT to compile."""
    try:
        maps = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return True
    return free_share(maps) >= _ENOUGH_FREE


def free_share(maps: str) -> float:
    """Return the unmapped share of the range around the engine, from `/proc/PID/maps`."""
    lines = maps.splitlines()
    spans = [[int(address, 16) for address in line.split()[0].split("-")] for line in lines]
    engine = [span[0] for span, line in zip(spans, lines, strict=True) if "dmlab2d_pybind" in line]
    if not engine:
        return 1.0
    low, high = engine[0] - _REACH, engine[0] + _REACH
    mapped = sum(max(0, min(end, high) - max(start, low)) for start, end in spans)
    return 1 - mapped / (high - low)
