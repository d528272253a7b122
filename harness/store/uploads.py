"""Uploading a run's local copy to object storage, and the lease that keeps other writers away."""

import contextlib
import itertools
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.errors import HarnessError, InputError
from harness.store import parts, remote
from harness.store.checkpoints import MANIFEST
from harness.store.run_folder import RunFolder
from harness.store.storage import StorageError

_LATEST = "latest.safetensors"
_LEASE = ".writer"
_SUPERSEDED = re.compile(r"/superseded/\d+/")
_LARGE_BYTES = 32 * 2**20
_BEAT_SECONDS = 3.0
_UPLOAD_SECONDS = 30.0
_HURRIED_SECONDS = 5.0
# How long a run that has ended waits for the store to come back, and how often it tries.
_PATIENT_SECONDS = 600.0
_RETRY_SECONDS = 5.0
# A log of up to this size is always sent whole.
_SMALL_LOG_BYTES = 2**18


@dataclass(frozen=True)
class _StoredLog:
    """How much of a log this process has stored: in one object, and together with its parts."""

    whole: int
    size: int
    next_part: Path


_logs: dict[Path, _StoredLog] = {}
# Those whose runs have work that is only in the local copies.
_behind: set["Uploader"] = set()


def upload(folder: Path, with_ray_logs: bool = True) -> None:
    """Upload a folder's changes, in an order that leaves a resumable run wherever it is cut off.

    What a resume has set aside goes first, as the rest overwrites it in the store. A manifest
    follows its files and the logs. The latest weights come next, and then summaries. Old
    checkpoints are deleted only if all newer ones arrived whole. Last, each log of a run that has
    ended becomes one object again.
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
            try:
                _put(path, read[0][0], read[1])
            except OSError:
                if path.exists():
                    raise
                incomplete.add(path.parent)
            else:
                remote.known[path] = read[0]
        if incomplete:
            return
        present = set(files)
        gone = [p for p in list(remote.known) if p.is_relative_to(folder) and p not in present]
        for path in sorted(gone, key=lambda p: p.name != MANIFEST):
            if not path.exists():
                _delete_parts(path)
                remote.delete(path)
                del remote.known[path]
        parents = {each for path in gone for each in path.parents if not each.exists()}
        for emptied in sorted(parents, reverse=True):
            remote.drop_if_empty(emptied)
        for path, log in list(_logs.items()):
            if log.size > log.whole and path.is_relative_to(folder) and _has_ended(path):
                _put(path, path.stat().st_size, None, is_whole=True)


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
        self._is_stopped: Callable[[], bool] = lambda: False
        self._problem: str | None = "The last upload was not waited for."
        self._thread = threading.Thread(target=self._run, name="harness-uploader", daemon=True)
        self._thread.start()

    def soon(self) -> None:
        """Start the next upload without waiting for the interval to pass."""
        self._due.set()

    def finish(self, is_stopped: Callable[[], bool], is_hurried: Callable[[], bool]) -> None:
        """Wait for the last upload, and release the lease.

        If the stored run is incomplete, keep the local copy and raise `StorageError`. An upload
        that fails is tried again until `is_stopped`, and the wait is short once `is_hurried`.
        """
        copies = _note_lag(self, is_behind=True)  # This process may be killed while it waits.
        self._is_stopped, self._is_over = is_stopped, True
        start = time.monotonic()
        self._due.set()
        while self._thread.is_alive():
            if is_hurried() and time.monotonic() - start > _HURRIED_SECONDS:
                break
            self._thread.join(0.1)
        self.lease.release()
        _note_lag(self, is_behind=self._problem is not None)
        if self._problem:
            raise StorageError(f"{self._problem} All its work is kept under {copies}.")

    def _run(self) -> None:
        problem = None
        while not self._is_over:
            before, problem = problem, self._upload(with_ray_logs=False)
            copies = _note_lag(self, is_behind=problem is not None)
            if problem and not before:
                self._warn(f"{problem} Uploading is tried again. The run is safe under {copies}.")
            elif before and not problem:
                self._warn("Uploading works again, and has caught up.")
            self._due.wait(_UPLOAD_SECONDS)
            self._due.clear()
        _note_lag(self, is_behind=True)  # The last round may have undone what `finish` noted.
        deadline = time.monotonic() + _PATIENT_SECONDS
        for tries in itertools.count():
            self._problem = self._upload(with_ray_logs=False) or self._upload(with_ray_logs=True)
            is_hopeless = self.lease.is_lost or time.monotonic() > deadline
            if not self._problem or is_hopeless or self._is_stopped():
                return
            if not tries:
                minutes = f"{_PATIENT_SECONDS / 60:g} minutes"
                self._warn(f"{self._problem} The last upload is tried again for {minutes}.")
            time.sleep(_RETRY_SECONDS)

    def _upload(self, with_ray_logs: bool) -> str | None:
        """Upload once, and return the problem if that failed."""
        if self.lease.is_lost:
            return f"Another process has taken over {self._folder}."
        try:
            upload(self._folder, with_ray_logs)
        except HarnessError as error:
            return str(error)
        return None


def _note_lag(uploader: Uploader, is_behind: bool) -> Path:
    """Have the local copies kept for as long as any run's upload is behind. Return their folder."""
    (_behind.add if is_behind else _behind.discard)(uploader)
    return remote.keep_copies(bool(_behind))


def _put(path: Path, size: int, content: bytes | None, is_whole: bool = False) -> None:
    """Store a file, whose `content` may be at hand. Of a log of `size` bytes, store what is new.

    A log is stored whole once it has doubled, so all its uploads come to a few times its size.
    """
    log = _logs.get(path) if path in remote.known else None  # --force moves a run away.
    next_part = parts.after(path, size) if parts.is_log(path) else None
    is_part = log and _SMALL_LOG_BYTES < size < 2 * log.whole and size >= log.size and not is_whole
    if log and next_part and is_part and parts.after(path, log.size) == log.next_part:
        if size > log.size:
            remote.put_file(log.next_part, path, log.size, size)
        _logs[path] = _StoredLog(log.whole, size, next_part)
        return
    if content is None:
        remote.put_file(path, path, 0, size if next_part else sys.maxsize)
    else:
        remote.put(path, content)
    if next_part:
        _delete_parts(path)
        _logs[path] = _StoredLog(size, size, next_part)


def _delete_parts(path: Path) -> None:
    """Delete the parts that a log may have in the store, from this process or from an earlier."""
    log = _logs.get(path)
    if log.size > log.whole if log else parts.is_log(path) and path in remote.known:
        remote.delete_folder(parts.folder_of(path))
    _logs.pop(path, None)


def _has_ended(log: Path) -> bool:
    """Return whether the innermost run that holds a log has ended."""
    run = next((run for run in map(RunFolder, log.parents) if run.exists()), None)
    return run is None or run.summary().get("status") != "running"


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
        size = (signature := remote.signature(path))[0]
        if parts.is_log(path):  # It may be growing.
            return signature, path.read_bytes()[:size] if size <= _SMALL_LOG_BYTES else None
        return signature, path.read_bytes() if size < _LARGE_BYTES else None
    except OSError:
        return None
