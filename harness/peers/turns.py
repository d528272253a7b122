"""Asks Linux to switch seldom between a run's processes where they share a core."""

import contextlib
import ctypes
import os
import platform
import struct
import sys
from pathlib import Path

# Python has no `sched_setattr`, nor has glibc before 2.41.
_SYSTEM_CALLS = {"x86_64": 314, "aarch64": 274}
# The most that Linux grants. Before 6.12, it ignores this.
_NANOSECONDS = 100_000_000


def take_long_turns(process: int | str = "self") -> None:
    """Let a process's threads, and later ones, keep a core until they wait and take none on waking.

    Each switch costs a worker its games and weights in the CPU's cache, and keeps the others
    waiting. gloo's and Ray's threads wake hundreds of times a second, and one of gloo's spins on a
    lock that the sender holds. The process's share of the machine stays the same.
    """
    if sys.platform != "linux" or not (number := _SYSTEM_CALLS.get(platform.machine())):
        return
    threads = []
    with contextlib.suppress(OSError):  # The process may have ended.
        threads = [int(each.name) for each in Path(f"/proc/{process}/task").iterdir()]
    for thread in threads:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(thread) in (os.SCHED_OTHER, os.SCHED_BATCH):
                niceness = os.getpriority(os.PRIO_PROCESS, thread)
                fields = os.SCHED_BATCH, 0, niceness, 0, _NANOSECONDS, 0, 0
                ctypes.CDLL(None).syscall(number, thread, struct.pack("IIQiIQQQ", 48, *fields), 0)
