"""What this machine offers, and how many Melting Pot games suit it."""

import math
import os
from pathlib import Path

import psutil

# Linux's limits on this container, if it is one.
_CGROUP = Path("/sys/fs/cgroup")
_BYTES_PER_RUNNER = 10**9
_BYTES_BESIDE_RUNNERS = 2 * 10**9
# With less of an update for each environment, most advantages would rest on the critic alone.
_ENV_STEPS_PER_ENV = 128
# Further engines in one process lose more in the CPU's cache than larger batches gain.
_MOST_ENVS_PER_RUNNER = 4


def available_cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _limit("cpu.max")
    return min(count or 1, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else count or 1


def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_limit("memory.max")])


def runners_for(env_steps_per_update: int) -> int:
    """One for each core, as far as memory and the size of an update allow."""
    room = (memory_bytes() - _BYTES_BESIDE_RUNNERS) // _BYTES_PER_RUNNER
    return max(1, min(available_cores(), room, env_steps_per_update // _ENV_STEPS_PER_ENV))


def envs_for_small_batches(env_steps_per_update: int, runners: int) -> int:
    """For each runner, where one game would give each policy a single row."""
    fitting = env_steps_per_update // (runners * _ENV_STEPS_PER_ENV)
    return max(1, min(_MOST_ENVS_PER_RUNNER, fitting))


def _limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # Without a limit, it says "max".
        return []
