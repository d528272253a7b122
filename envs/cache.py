"""The user's cache folder, which holds what is installed or compiled on first use."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

_SILENT_SECONDS = 2.0


def cache_root() -> Path:
    """Return the folder in `HARNESS_CACHE_DIR`, or else the platform's usual one."""
    root = os.environ.get("HARNESS_CACHE_DIR") or platformdirs.user_cache_dir("marl-harness")
    return Path(root).expanduser().absolute()


@contextlib.contextmanager
def holding(lock_file: Path, activity: str, seconds: float) -> Iterator[None]:
    """Hold a lock in the cache, and say so if another process's `activity` keeps this one waiting.

    Raise `TimeoutError` after so many `seconds`, since that process may be suspended.
    """
    import filelock  # It loads asyncio, which most commands do without.

    lock = filelock.FileLock(lock_file)
    try:
        lock.acquire(timeout=_SILENT_SECONDS)
    except filelock.Timeout:
        notice = f"Waiting up to {seconds:g} seconds for another process, which is {activity}."
        print(notice, file=sys.stderr, flush=True)
        try:
            lock.acquire(timeout=seconds)
        except filelock.Timeout:
            raise TimeoutError(
                f"another process still holds {lock_file}. If it is suspended, resume or end it"
            ) from None
    try:
        yield
    finally:
        lock.release()
