"""One run's folder: making it, finding it, locking it, and its summary and logs."""

import contextlib
import datetime
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from harness.errors import InputError
from harness.spec import yaml_text
from harness.store import formats, remote
from harness.store.checkpoints import Checkpoints
from harness.store.formats import DamagedError
from harness.store.policies import PolicyFiles
from harness.store.storage import Storage, StorageError, writing

SPEC = "spec.yaml"
# The experiment as it was read, before flags and defaults. Resuming looks for edits against it.
SOURCE = "source.yaml"
# The flags that changed an ML-Agents file before it became that source.
SOURCE_FLAGS = "source-flags.json"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
EPISODES = "episodes.jsonl"
TIMERS = "timers.json"
LOGS = "logs"
EXPORTS = "exports"
REPORT = "report.html"
# In the folder of several seeds or of a sweep: its runs, and the spec of the best.
TRIALS = "trials.json"
WINNER = "winner.yaml"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.storage = Storage(path)
        self.checkpoints = Checkpoints(self.storage.child("checkpoints"))

    @classmethod
    def create(cls, parent: Path, run_id: str | None, files: Mapping[str, bytes]) -> "RunFolder":
        """The folder appears with its first files in it, and never takes another's place."""
        stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
        if remote.url_of(parent):  # Other machines may start a run in the same second.
            stamp += f"-{uuid.uuid4().hex[:4]}"
        later = (f"{stamp}-{number}" for number in itertools.count(2))
        staging = Storage(parent / f".{uuid.uuid4().hex}.partial")
        try:
            with writing(parent):
                staging.root.mkdir(parents=True)
            for file, content in files.items():
                staging.write(file, content)
            for name in [run_id] if run_id else itertools.chain([stamp], later):
                with writing(parent / name):
                    if _move_unless_taken(staging.root, parent / name):
                        return cls(parent / name)
        except StorageError as error:
            raise InputError(f"{error} --results-dir chooses another place.") from None
        finally:
            shutil.rmtree(staging.root, ignore_errors=True)
        raise already_exists(parent / str(run_id))

    def exists(self) -> bool:
        return self.storage.exists(SPEC) and any(
            map(self.storage.exists, [SUMMARY, METRICS, SOURCE])
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees this lock when its holder dies, so it is never stale."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing {self.path}. Stop it or wait for it to end."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot lock {self.path}: {error.strerror}. Copy it to where you can write."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def move_aside(self) -> Path:
        """Frees the run's name, and deletes nothing."""
        with self.locked():
            pass  # Windows moves no folder in which a file is open, so the lock cannot be held.
        for number in itertools.count(1):
            aside = self.path.with_name(f"{self.path.name}.old-{number}")
            remote.fetch_outlines(aside, depth=0)
            with writing(aside):
                if not os.path.lexists(aside) and _move_unless_taken(self.path, aside):
                    break
        if remote.url_of(aside):
            with remote.reaching(aside, InputError):
                remote.move(self.path, aside)
        return aside

    @property
    def inherited(self) -> Checkpoints:
        """What population-based training has put in the place of this run's own state."""
        return Checkpoints(self.storage.child("inherited"))

    def policy(self, name: str) -> PolicyFiles:
        return PolicyFiles(self.storage.child("policies").child(name))

    def guest(self, name: str) -> PolicyFiles:
        return PolicyFiles(self.storage.child("guests").child(name))

    def policy_names(self) -> list[str]:
        names = self.storage.child("policies").names()
        return [name for name in names if self.policy(name).has_weights("latest")]

    def exports(self) -> dict[str, Path]:
        files = {name: self.path / EXPORTS / f"{name}.onnx" for name in self.policy_names()}
        return {name: file for name, file in files.items() if file.exists()}

    def phase(self, index: int, name: str) -> "RunFolder":
        return RunFolder(self.path / f"{index + 1}-{name}")

    def phases(self) -> list["RunFolder"]:
        """Those that have begun, in order."""
        numbered = [name for name in self.storage.names() if name.partition("-")[0].isdecimal()]
        numbered.sort(key=lambda name: int(name.partition("-")[0]))
        return [run for name in numbered if (run := RunFolder(self.path / name)).exists()]

    def members(self) -> list["RunFolder"]:
        """The seeds or trials that have begun, if this is the folder of several."""
        names = [name for name in self.storage.names() if name.startswith(("seed-", "trial-"))]
        names.sort(key=lambda name: [part.zfill(20) for part in name.split("-")])
        return [run for name in names if (run := RunFolder(self.path / name)).exists()]

    def summary(self) -> dict[str, Any]:
        """Empty if it is missing or damaged: all that resuming needs is in the checkpoints."""
        if self.storage.exists(SUMMARY):
            with contextlib.suppress(DamagedError):
                return formats.decode_json(self.storage.read(SUMMARY), self.path / SUMMARY)
        return {}

    def python_path(self) -> list[str]:
        """Where the run found its user's modules. Empty if its spec cannot be read."""
        with contextlib.suppress(InputError):
            spec = yaml_text.read_file(self.path / SPEC).data
            folders = spec.get("python_path") if isinstance(spec, dict) else None
            return list(map(str, folders)) if isinstance(folders, list) else []
        return []

    def write_json(self, name: str, data: Mapping[str, Any]) -> None:
        self.storage.write(name, formats.encode_json(data))

    def records(self, name: str, most: int | None = None) -> Iterator[dict[str, Any]]:
        """A log's whole lines. With `most`, about so many: evenly spaced, and each evaluation."""
        count = sum(line.endswith(b"\n") for line in self.storage.lines(name)) if most else 0
        stride = -(-count // most) if most and count else 1
        for number, line in enumerate(self.storage.lines(name)):
            is_due = number == 0 or (count - 1 - number) % stride == 0 or b'"evaluation"' in line
            if is_due and line.endswith(b"\n"):
                with contextlib.suppress(DamagedError):
                    yield formats.decode_json(line, self.path / name)

    def size_up_to(self, name: str, env_steps: int) -> int:
        """The bytes of a log that hold its whole lines up to that point of the run."""
        size = end = 0
        for line in self.storage.lines(name):
            end += len(line)
            with contextlib.suppress(DamagedError):
                record = formats.decode_json(line, self.path / name)
                if record.get("env_steps", 0) > env_steps or not line.endswith(b"\n"):
                    break
                size = end
        return size


def already_exists(path: Path) -> InputError:
    return InputError(
        f"{path} already exists, and a run is never overwritten. "
        "Choose another --run-id, continue it with --resume, or move it aside with --force."
    )


def open_run(place: str) -> RunFolder:
    """For reading, from a folder or a URL."""
    run = RunFolder(remote.fetch(remote.locate(place)).resolve())
    if not place or not run.exists():
        inner = runs_in(run.path)[-1:] if place else []
        hint = f"Its latest run is {inner[0].path}." if inner else "Name one that has a spec.yaml."
        raise InputError(f"'{place}' is not a run's folder. {hint}")
    return run


def runs_in(parent: Path) -> list[RunFolder]:
    """Oldest first, by when each was last started."""
    runs = [run for name in Storage(parent).names() if (run := RunFolder(parent / name)).exists()]

    def started(run: RunFolder) -> str:
        with contextlib.suppress(InputError):
            if attempts := run.summary().get("attempts"):
                return str(attempts[-1]["started"])
        modified = (run.path / SPEC).stat().st_mtime
        return datetime.datetime.fromtimestamp(modified, datetime.UTC).isoformat()

    return sorted(runs, key=started)


def _move_unless_taken(staging: Path, target: Path) -> bool:
    try:
        staging.rename(target)
    except OSError:
        if os.path.lexists(target):
            return False
        raise
    return True
