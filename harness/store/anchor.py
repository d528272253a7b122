"""Follows a run's folder when someone moves it while the run is writing."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from harness.store.storage import StorageError


class FolderAnchor:
    """Holds a folder open. If it moves, a link at its old place leads the run's writes to it.

    Windows does not let a folder with open files be moved, so there this does nothing.
    """

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path = path
        self._warn = warn
        self._descriptor = None if sys.platform == "win32" else os.open(path, os.O_RDONLY)
        # Where the folder is now.
        self.place = path

    def follow(self) -> None:
        """Link the old place to the folder, if it has moved. Raise if that place is taken."""
        if self._descriptor is None:
            return
        held = os.fstat(self._descriptor)
        with contextlib.suppress(OSError):
            if os.path.samestat(held, self._path.stat()):
                return
        if not (place := _path_of(self._descriptor)).exists():
            return  # It was deleted, and the next checkpoint makes it anew.
        self.place = place
        try:
            self._unlink()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.symlink_to(place, target_is_directory=True)
        except OSError as error:
            raise StorageError(f"The run's folder was moved to {place}. Resume that.") from error
        self._warn(f"The run's folder was moved to {place}. The run goes on there.")

    def close(self) -> None:
        """Remove any link, and let go of the folder."""
        self._unlink()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _unlink(self) -> None:
        if self.place != self._path and self._path.is_symlink():
            self._path.unlink()


def _path_of(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        name = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
        return Path(os.fsdecode(name.rstrip(b"\0")))
    return Path(f"/proc/self/fd/{descriptor}").resolve()
