"""What this machine offers."""

import math
import os
from pathlib import Path

import psutil

# Linux's limits on this container, if it is one.
_CGROUP = Path("/sys/fs/cgroup")


def available_cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _limit("cpu.max")
    return min(count or 1, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else count or 1


def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_limit("memory.max")])


def _limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # Without a limit, it says "max".
        return []
