"""One run's folder: making it, finding it, locking it, and its summary and logs."""

import contextlib
import datetime
import itertools
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from envs.meltingpot.names import SUBSTRATES
from harness import migrations
from harness.errors import InputError
from harness.spec import yaml_text
from harness.store import formats, remote
from harness.store.checkpoints import Checkpoints
from harness.store.formats import DamagedError
from harness.store.policies import PolicyFiles
from harness.store.storage import Storage, StorageError, retrying, writing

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
# In a suite's folder: the table of all its evaluations.
SUITE = "suite.json"
_LOCK = ".lock"
_MEMBERS = ("seed-", "trial-", *(f"{name}-seed-" for name in SUBSTRATES))


class RunFolder:
    """The folder of a run, of one of its phases, or of a sweep."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.storage = Storage(path)
        self.checkpoints = Checkpoints(self.storage.child("checkpoints"))

    @classmethod
    def create(
        cls,
        parent: Path,
        run_id: str | None,
        files: Mapping[str, bytes],
        free_name: Callable[[], None] | None = None,
    ) -> "RunFolder":
        """Create a run's folder with its first files, atomically, and never over another.

        Without `run_id`, the folder is named by the time. `free_name` is called only once the
        files are written, so that a full disk leaves a run that has the name where it is.
        """
        stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
        if remote.url_of(parent):  # Other machines may start a run in the same second.
            stamp += f"-{uuid.uuid4().hex[:4]}"
        later = (f"{stamp}-{number}" for number in itertools.count(2))
        staging = Storage(parent / f".{uuid.uuid4().hex}.partial")
        try:
            try:
                with writing(parent):
                    staging.root.mkdir(parents=True)
                for file, content in {**files, _LOCK: b""}.items():
                    staging.write(file, content)
            except StorageError as error:
                raise InputError(f"{error} --results-dir chooses another place.") from None
            if free_name:
                free_name()
            for name in [run_id] if run_id else itertools.chain([stamp], later):
                with writing(parent / name):
                    if _move_unless_taken(staging.root, parent / name):
                        return cls(parent / name)
        finally:
            shutil.rmtree(staging.root, ignore_errors=True)
        raise already_exists(parent / str(run_id))

    def exists(self) -> bool:
        """Return whether the folder holds a run."""
        return self.storage.exists(SPEC) and any(
            map(self.storage.exists, [SUMMARY, METRICS, SOURCE])
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the writer's lock, or raise `InputError` if another process has it.

        The system frees the lock when its holder dies, so it is never stale.
        """
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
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
        """Rename the run to `<name>.old-N`, which frees its name, and return the new path."""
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
        """The checkpoints that population-based training has copied from another trial."""
        return Checkpoints(self.storage.child("inherited"))

    def policy(self, name: str) -> PolicyFiles:
        """Return the files of one of the run's policies."""
        return PolicyFiles(self.storage.child("policies").child(name))

    def guest(self, name: str) -> PolicyFiles:
        """Return the files of the run's copy of a guest."""
        return PolicyFiles(self.storage.child("guests").child(name))

    def policy_names(self) -> list[str]:
        """Return the names of the policies that have saved weights."""
        names = self.storage.child("policies").names()
        return [name for name in names if self.policy(name).has_weights("latest")]

    def exports(self) -> dict[str, Path]:
        """Return the ONNX file of each policy that has been exported, by name."""
        files = {name: self.path / EXPORTS / f"{name}.onnx" for name in self.policy_names()}
        return {name: file for name, file in files.items() if file.exists()}

    def phase(self, index: int, name: str) -> "RunFolder":
        """Return the folder of a phase. `index` counts from 0."""
        return RunFolder(self.path / f"{index + 1}-{name}")

    def phases(self) -> list["RunFolder"]:
        """Return the folders of the phases that have begun, in order."""
        numbered = [name for name in self.storage.names() if name.partition("-")[0].isdecimal()]
        numbered.sort(key=lambda name: int(name.partition("-")[0]))
        return [run for name in numbered if (run := RunFolder(self.path / name)).exists()]

    def members(self) -> list["RunFolder"]:
        """Return the folders of a sweep's seeds, trials or substrates that have begun, in order."""
        names = [name for name in self.storage.names() if name.startswith(_MEMBERS)]
        names.sort(key=lambda name: [p.zfill(20 * p.isdecimal()) for p in name.split("-")])
        return [run for name in names if (run := RunFolder(self.path / name)).exists()]

    def is_suite(self) -> bool:
        """Return whether its members are the runs of one spec on several substrates."""
        spec = self.spec_data()
        return any(each.get("substrates") for each in spec.get("phases", [spec]))

    def summary(self) -> dict[str, Any]:
        """Return the contents of summary.json, or an empty dict if it is missing or damaged.

        That is no error, because all that resuming needs is in the checkpoints.
        """
        if self.storage.exists(SUMMARY):
            with contextlib.suppress(DamagedError):
                content = self.storage.read(SUMMARY)
                return formats.decode_json(content, self.path / SUMMARY, "summary")
        return {}

    def spec_data(self) -> dict[str, Any]:
        """Return its spec as it is stored, unchecked. One that cannot be read is empty."""
        with contextlib.suppress(InputError):
            if isinstance(data := yaml_text.read_file(self.path / SPEC).data, dict):
                migrations.upgrade_spec(data)
                return data
        return {}

    def python_path(self) -> list[str]:
        """Return the folders in which the run found the user's modules, if its spec is readable."""
        folders = self.spec_data().get("python_path")
        return list(map(str, folders)) if isinstance(folders, list) else []

    def write_json(self, name: str, data: Mapping[str, Any]) -> None:
        """Replace a JSON file atomically."""
        self.storage.write(name, formats.encode_json(data))

    def records(self, name: str, limit: int | None = None) -> Iterator[dict[str, Any]]:
        """Yield the records of a log, skipping damaged and unfinished lines.

        With `limit`, yield about that many, evenly spaced, and every line that has an evaluation.
        """
        count = sum(line.endswith(b"\n") for line in self.storage.lines(name)) if limit else 0
        stride = -(-count // limit) if limit and count else 1
        for number, line in enumerate(self.storage.lines(name)):
            is_due = number == 0 or (count - 1 - number) % stride == 0 or b'"evaluation"' in line
            if is_due and line.endswith(b"\n"):
                with contextlib.suppress(DamagedError):
                    yield self._record(line, name)

    def check_log_format(self, name: str) -> None:
        """Raise `InputError` if a log was begun by a release with a newer format."""
        with contextlib.suppress(DamagedError):
            for line in itertools.islice(self.storage.lines(name), 1):
                formats.decode_json(line, self.path / name)

    def size_up_to(self, name: str, env_steps: int) -> int:
        """Return the size in bytes of a log's whole lines up to these env steps."""
        if not self.storage.exists(name):
            return 0
        with self.storage.mapped(name) as content:
            # From the end, because a long run's log has hundreds of megabytes.
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                with contextlib.suppress(DamagedError):
                    if self._record(content[start:end], name)["env_steps"] <= env_steps:
                        break
                end = start
        return end

    def _record(self, line: bytes, name: str) -> dict[str, Any]:
        kind: migrations.Kind | None = "episode" if name == EPISODES else None
        record = formats.decode_json(line, self.path / name, kind)
        if not isinstance(record.get("env_steps"), int):
            raise DamagedError(self.path / name, "a line has no env_steps")
        return record


def already_exists(path: Path) -> InputError:
    """Return the error for a run id that is taken."""
    return InputError(
        f"{path} already exists, and a run is never overwritten. "
        "Choose another --run-id, continue it with --resume, or move it aside with --force."
    )


def open_run(place: str) -> RunFolder:
    """Open a run for reading, from a folder or a URL. Raise `InputError` if it is not one."""
    run = RunFolder(remote.fetch(remote.locate(place)).resolve())
    if not place or not run.exists():
        inner = runs_in(run.path)[-1:] if place else []
        hint = f"Its latest run is {inner[0].path}." if inner else "Name one that has a spec.yaml."
        raise InputError(f"'{place}' is not a run's folder. {hint}")
    return run


def runs_in(parent: Path) -> list[RunFolder]:
    """Return the runs in a folder, ordered by the start of their last attempt."""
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
        retrying(Path.rename, staging, target)
    except OSError:
        if os.path.lexists(target):
            return False
        raise
    return True
