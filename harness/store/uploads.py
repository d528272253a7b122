"""Uploading a run's local copy to object storage, and the lease that keeps other writers away."""

import contextlib
import os
import re
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from harness.errors import HarnessError, InputError
from harness.store import remote
from harness.store.checkpoints import MANIFEST
from harness.store.storage import StorageError

_LATEST = "latest.safetensors"
_LEASE = ".writer"
_SUPERSEDED = re.compile(r"/superseded/\d+/")
_LARGE_BYTES = 32 * 2**20
_BEAT_SECONDS = 3.0
_UPLOAD_SECONDS = 30.0
_HURRIED_SECONDS = 5.0
# Between checkpoints, the pause after an upload is at least so many times its length.
_PAUSE_PER_UPLOAD = 10


def upload(folder: Path, with_ray_logs: bool = True) -> None:
    """Upload a folder's changes, in an order that leaves a resumable run wherever it is cut off.

    What a resume has set aside goes first, as the rest overwrites it in the store. A manifest
    follows its files and the logs. The latest weights come next, and then summaries. Old
    checkpoints are deleted last, and only if all newer ones arrived whole.
    """
    if not remote.url_of(folder):
        return
    files = _files(folder, with_ray_logs)
    # A folder may have gained files, which its manifest needs, while it was being listed.
    files += [path for path in _files(folder, with_ray_logs) if _upload_order(path)[0] <= 0]
    changed = [path for path in dict.fromkeys(files) if _has_changed(path)]
    summaries = {path: _read(path) for path in changed if path.name == "summary.json"}
    incomplete: set[Path] = set()
    with remote.reaching(folder):
        for path in sorted(changed, key=_upload_order):
            read = summaries[path] if path in summaries else _read(path)
            if read is None and _upload_order(path)[0] < 0:
                return
            is_early = _upload_order(path)[0] > 1 and incomplete
            if read is None or is_early or (path.name == MANIFEST and path.parent in incomplete):
                incomplete.add(path.parent)
                continue
            if read[1] is not None:
                remote.put(path, read[1])
            elif not remote.put_copy(path):
                incomplete.add(path.parent)
                continue
            remote.known[path] = read[0]
        if incomplete:
            return
        present = set(files)
        gone = [p for p in list(remote.known) if p.is_relative_to(folder) and p not in present]
        for path in sorted(gone, key=lambda p: p.name != MANIFEST):
            if not path.exists():
                remote.delete(path)
                del remote.known[path]
        parents = {each for path in gone for each in path.parents if not each.exists()}
        for emptied in sorted(parents, reverse=True):
            remote.drop_if_empty(emptied)


class Lease:
    """A writer's claim on a run in object storage, which has no locks.

    The lease is an object whose content changes every few seconds while the writer lives.
    """

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        """Take the lease, or raise `InputError` if a living writer holds it."""
        self._folder = folder
        self._name = uuid.uuid4().hex.encode()
        self._over = threading.Event()
        # Another writer took this one for dead.
        self.is_lost = False
        with remote.reaching(folder, InputError):
            if mark := remote.get(folder / _LEASE):
                say(f"{folder} was not closed. Checking that its last writer is gone.")
                time.sleep(3 * _BEAT_SECONDS + 1)
                if remote.get(folder / _LEASE) not in (mark, None):
                    raise InputError(
                        f"Another process is writing {folder}. Stop it or wait for it to end."
                    )
            self._renew()
        self._thread = threading.Thread(target=self._heartbeat, name="harness-lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        """Stop the heartbeat and delete the lease, unless another writer has taken it."""
        if not self._over.is_set():
            self._over.set()
            self._thread.join(_BEAT_SECONDS)
            with contextlib.suppress(OSError):
                if not self.is_lost:
                    remote.delete(self._folder / _LEASE)

    def _renew(self) -> None:
        remote.put(self._folder / _LEASE, b"%s %d" % (self._name, time.monotonic_ns()))

    def _heartbeat(self) -> None:
        while not self.is_lost and not self._over.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                mark = remote.get(self._folder / _LEASE)
                self.is_lost = bool(mark and not mark.startswith(self._name))
                if not self.is_lost:
                    self._renew()


class Uploader:
    """A thread that uploads a run, so that slow or absent storage does not hold up training."""

    def __init__(self, folder: Path, lease: Lease, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self.lease = lease
        self._warn = warn
        self._due = threading.Event()
        self._is_over = False
        self._problem: str | None = "The last upload was not waited for."
        self._thread = threading.Thread(target=self._run, name="harness-uploader", daemon=True)
        self._thread.start()

    def soon(self) -> None:
        """Start the next upload without waiting for the interval to pass."""
        self._due.set()

    def finish(self, is_hurried: Callable[[], bool]) -> None:
        """Wait for the last upload, and release the lease.

        If the stored run is incomplete, keep the local copy and raise `StorageError`. The wait is
        short once `is_hurried` returns True.
        """
        self._is_over = True
        start = time.monotonic()
        self._due.set()
        while self._thread.is_alive():
            if is_hurried() and time.monotonic() - start > _HURRIED_SECONDS:
                break
            self._thread.join(0.1)
        self.lease.release()
        if self._problem:
            raise StorageError(
                f"{self._problem} All its work is kept under {remote.keep_copies()}."
            )

    def _run(self) -> None:
        is_failing = False
        while not self._is_over:
            start = time.monotonic()
            if (problem := self._upload(with_ray_logs=False)) and not is_failing:
                self._warn(f"{problem} Uploading is tried again.")
            is_failing = problem is not None
            # An object cannot be appended to, so a long run's logs take ever longer to upload.
            self._due.wait(max(_UPLOAD_SECONDS, _PAUSE_PER_UPLOAD * (time.monotonic() - start)))
            self._due.clear()
        self._problem = self._upload(with_ray_logs=False) or self._upload(with_ray_logs=True)

    def _upload(self, with_ray_logs: bool) -> str | None:
        """Upload once, and return the problem if that failed."""
        if self.lease.is_lost:
            return f"Another process has taken over {self._folder}."
        try:
            upload(self._folder, with_ray_logs)
        except HarnessError as error:
            return str(error)
        return None


def _files(folder: Path, with_ray_logs: bool) -> list[Path]:
    """Return the files to upload. Hidden files stay local."""
    found = []
    for parent, inner, names in os.walk(folder):
        is_logs = Path(parent).name == "logs"
        inner[:] = [
            name
            for name in inner
            if not name.startswith(".") and (with_ray_logs or not is_logs or name[:4] != "ray-")
        ]
        paths = [Path(parent, name) for name in names if not name.startswith(".")]
        found += [path for path in paths if path.is_file()]
    return found


def _upload_order(path: Path) -> tuple[int, bool]:
    """Return a file's sort key. source.yaml goes first, as spec.yaml makes a folder a run."""
    if _SUPERSEDED.search(path.as_posix()):
        return -1, False
    is_policy = path.name == _LATEST and path.parents[1].name == "policies"
    rank = 2 if is_policy else {MANIFEST: 1, "summary.json": 3}.get(path.name, 0)
    return rank, path.name != "source.yaml"


def _has_changed(path: Path) -> bool:
    try:
        return remote.known.get(path) != remote.signature(path)
    except OSError:
        return True


def _read(path: Path) -> tuple[tuple[int, int], bytes | None] | None:
    """Return a file's signature and, unless it is large, its content. None if it has gone."""
    try:
        signature = remote.signature(path)
        return signature, path.read_bytes() if signature[0] < _LARGE_BYTES else None
    except OSError:
        return None
