"""Asks Linux to switch seldom between workers that share a core."""

import ctypes
import os
import platform
import struct
import sys

# Python has no `sched_setattr`, nor has glibc before 2.41.
_SYSTEM_CALLS = {"x86_64": 314, "aarch64": 274}
# The most that Linux grants. Before 6.12, it ignores this.
_NANOSECONDS = 100_000_000


def take_long_turns() -> None:
    """Let this thread, and those that it starts, keep a core until they wait.

    Each switch costs a worker its games and weights in the CPU's cache. Its share of the machine
    stays the same.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) in (os.SCHED_OTHER, os.SCHED_BATCH):
        fields = os.SCHED_BATCH, 0, os.nice(0), 0, _NANOSECONDS, 0, 0
        if number := _SYSTEM_CALLS.get(platform.machine()):
            ctypes.CDLL(None).syscall(number, 0, struct.pack("IIQiIQQQ", 48, *fields), 0)
