"""The cores, threads, memory and instructions that this process may use.

Ray and joblib read only the top of the cgroup tree. Slurm and systemd put their limits further
down, so this module follows the process's own cgroups.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# Where Linux's /proc and /sys are.
_ROOT = Path("/")


def available_cores() -> int:
    """Return the number of cores within the process's affinity, its cgroups and its Slurm job."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [count or 1, _variable("SLURM_CPUS_PER_TASK") or _variable("SLURM_CPUS_ON_NODE")]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if quota := _numbers(folder, *names):
                limits.append(math.ceil(quota[0] / quota[1]))
    return min(filter(None, limits))


def memory_bytes() -> int:
    """Return the machine's memory, or the limit of a cgroup or a Slurm job if that is lower."""
    job_cores = _variable("SLURM_CPUS_ON_NODE") or available_cores()
    megabytes = _variable("SLURM_MEM_PER_NODE") or _variable("SLURM_MEM_PER_CPU") * job_cores
    limits = [psutil.virtual_memory().total, megabytes * 2**20]
    for folder in _cgroups("memory"):
        limits += [*_numbers(folder, "memory.max"), *_numbers(folder, "memory.limit_in_bytes")]
    return min(filter(None, limits))


def thread_limit() -> int | None:
    """Return the threads that `OMP_NUM_THREADS` allows a process, if it is set.

    Ray sets it in its workers and jobs, so only a command that trains on its own machine may ask.
    """
    return _variable("OMP_NUM_THREADS") or None


def has_bfloat16() -> bool:
    """Return whether Linux reports that the CPU has instructions for products in bfloat16."""
    return bool({"avx512_bf16", "amx_bf16"} & set(_read(_ROOT / "proc/cpuinfo").split()))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folder of each cgroup of either version that the process is in, at every depth.

    A container may see its own cgroup as the top, so some of these folders need not exist.
    """
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            top = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            own = PurePosixPath(name.lstrip("/"))
            yield from (top / each for each in [own, *own.parents])


def _numbers(folder: Path, *names: str) -> list[int]:
    """Return the numbers in these files, or none where they say "max" or -1 for no limit."""
    words = [word for name in names for word in _read(folder / name).split() or [""]]
    return list(map(int, words)) if all(word.isdecimal() for word in words) else []


def _variable(name: str) -> int:
    """Return the number in an environment variable, or the first of a list, or else 0."""
    first = os.environ.get(name, "").partition(",")[0].strip()
    return int(first) if first.isdecimal() else 0


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    return ""
