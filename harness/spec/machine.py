"""The cores, memory and instructions that this process may use."""

import contextlib
import math
import os
from pathlib import Path

import psutil

# Linux's limits on this container, if it is one.
_CPU_INFO = Path("/proc/cpuinfo")
_CGROUP = Path("/sys/fs/cgroup")


def available_cores() -> int:
    """Return the number of cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup_limit("cpu.max")
    return min(count or 1, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else count or 1


def memory_bytes() -> int:
    """Return the machine's memory, or the container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *_cgroup_limit("memory.max")])


def _cgroup_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # Without a limit, the file says "max".
        return []


def has_bfloat16() -> bool:
    """Return whether Linux reports that the CPU has instructions for products in bfloat16."""
    with contextlib.suppress(OSError):
        return bool({"avx512_bf16", "amx_bf16"} & set(_CPU_INFO.read_text().split()))
    return False
