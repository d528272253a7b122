"""The user's cache folder, which holds what is installed or compiled on first use."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

_SILENT_SECONDS = 2.0


def cache_root() -> Path:
    """Return the folder in `HARNESS_CACHE_DIR`, or else the platform's usual one."""
    return user_folder("HARNESS_CACHE_DIR", platformdirs.user_cache_dir)


def user_folder(variable: str, usual: Callable[[str], str]) -> Path:
    """Return the folder in a variable, or else the `usual` one of `platformdirs`.

    A user id without a home gets one that cannot be made, as a read-only home does.
    """
    try:
        return Path(os.environ.get(variable) or usual("marl-harness")).expanduser().absolute()
    except RuntimeError:
        return Path(os.devnull, "no-home-folder").absolute()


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
