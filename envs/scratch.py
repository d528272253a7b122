"""Temporary folders that do not pile up, however their processes end.

A process removes its folders when it exits. It also holds a lock in each, which the system frees if
it is killed. Whoever next makes a folder removes those whose locks are free.
"""

import atexit
import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

PREFIX = "harness-"
_LOCK = ".in-use"
# Only a folder with this file is ever removed by another process. Machines may share a temporary
# folder without seeing each other's locks.
_DISPOSABLE = f".disposable-on-{socket.gethostname()}"

_locks: dict[Path, filelock.BaseFileLock] = {}
_kept: set[Path] = set()


def make(kind: str = "", parent: str | None = None) -> Path:
    """Return a new private folder, whose name begins with `PREFIX` and `kind`. Raise `OSError`."""
    folder = Path(tempfile.mkdtemp(prefix=PREFIX + kind, dir=parent))
    _locks[folder] = filelock.FileLock(folder / _LOCK, thread_local=False)
    with contextlib.suppress(OSError, NotImplementedError):  # Some clusters' disks have no locks.
        _locks[folder].acquire()
        keep(folder, False)
    for other in set(folder.parent.glob(f"{PREFIX}*")) - _locks.keys():
        with contextlib.suppress(OSError):
            # A system's cleaner may delete the old lock of a folder that is still in use.
            is_marked = (other / _DISPOSABLE).exists() and (other / _LOCK).exists()
            if is_marked and other.lstat().st_uid == folder.stat().st_uid:
                filelock.FileLock(other / _LOCK, blocking=False).acquire().lock.release()
                shutil.rmtree(other)
    return folder


@contextlib.contextmanager
def temporary(kind: str = "") -> Iterator[Path]:
    """Yield a new folder, and remove it after the block."""
    folder = make(kind)
    try:
        yield folder
    finally:
        remove(folder)


def keep(folder: Path, is_kept: bool = True) -> None:
    """Have a folder outlast this process, however that ends, or take that back."""
    (_kept.add if is_kept else _kept.discard)(folder)
    with contextlib.suppress(OSError):
        if is_kept:
            (folder / _DISPOSABLE).unlink()
        elif _locks[folder].is_locked:
            (folder / _DISPOSABLE).touch()


def remove(folder: Path) -> None:
    """Remove one of this process's folders."""
    if lock := _locks.pop(folder, None):
        lock.release()
    shutil.rmtree(folder, ignore_errors=True)


def remove_all() -> None:
    """Remove this process's folders, but for those that are kept. Call it before `os._exit`."""
    for folder in _locks.keys() - _kept:
        remove(folder)


atexit.register(remove_all)
if hasattr(os, "register_at_fork"):  # A forked child that exits must leave its parent's alone.
    os.register_at_fork(after_in_child=lambda: _kept.update(_locks))
