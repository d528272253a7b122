"""Keeps LuaJIT from running 20 times slower in a crowded address space.

LuaJIT must place compiled code within about 1 GB of the engine's library. Where other mappings
have filled that range, it retries `mmap` without end. A library that is loaded early lies next to
the gap below the stack, which stays free; failing that, the interpreter is much the lesser evil.
"""

import contextlib
from pathlib import Path

from envs.errors import EnvSetupError
from envs.meltingpot import imports, install

_REACH = 2**30 - 2**21
# LuaJIT tries 32 random addresses, so with this share free it finds room 999 times in 1,000.
_ENOUGH_FREE = 0.2


def load_engine_early() -> None:
    """Loads the engine if it is installed. Call this before importing torch or RLlib."""
    if install.find_package("dmlab2d") is not None:
        # Whoever goes on to build an environment gets the error; other users are not concerned.
        with contextlib.suppress(EnvSetupError):
            imports.import_dmlab2d()


def has_room_for_compiled_code() -> bool:
    try:
        maps = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return True
    return free_share(maps) >= _ENOUGH_FREE


def free_share(maps: str) -> float:
    """The unmapped share of the range around the engine, from the text of `/proc/PID/maps`."""
    lines = maps.splitlines()
    spans = [[int(address, 16) for address in line.split()[0].split("-")] for line in lines]
    engine = [span[0] for span, line in zip(spans, lines, strict=True) if "dmlab2d_pybind" in line]
    if not engine:
        return 1.0
    low, high = engine[0] - _REACH, engine[0] + _REACH
    mapped = sum(max(0, min(end, high) - max(start, low)) for start, end in spans)
    return 1 - mapped / (high - low)
