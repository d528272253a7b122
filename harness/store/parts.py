"""Logs in object storage, where nothing can be appended to.

What a log `NAME` has gained since it was last stored whole lies in `NAME.parts/`. A part is named
after the bytes that it follows, so the parts of a log that has since been cut fit nowhere.
"""

import hashlib
import re
import shutil
from pathlib import Path

from harness.store.storage import Storage

SUFFIX = ".parts"
_LOG = re.compile(r".*\.(jsonl|log|wandb)|events\.out\..*")
_COMPARED_BYTES = 2**16


def is_log(path: Path) -> bool:
    """Return whether a file of this name grows at its end."""
    return _LOG.fullmatch(path.name) is not None


def folder_of(log: Path) -> Path:
    """Return the folder of a log's parts."""
    return log.with_name(log.name + SUFFIX)


def log_of(path: Path) -> Path | None:
    """Return the log that this is a part of, if it is one."""
    log = path.parent.with_suffix("")
    return log if path.parent.suffix == SUFFIX and is_log(log) else None


def after(log: Path, size: int) -> Path:
    """Return the path of the part that follows the first `size` bytes of a local log."""
    with log.open("rb") as file:
        file.seek(max(0, size - _COMPARED_BYTES))
        tail = file.read(min(size, _COMPARED_BYTES))
    return folder_of(log) / f"{size:015d}-{hashlib.sha256(tail).hexdigest()[:16]}"


def join(log: Path) -> None:
    """Append to a local log the parts that follow it, and remove all of its parts."""
    while log.exists() and (part := after(log, log.stat().st_size)).exists():
        Storage(log.parent).append(log.name, part.read_bytes())
        part.unlink()
    shutil.rmtree(folder_of(log), ignore_errors=True)


def join_all(folder: Path) -> None:
    """Join the logs of a run that someone has copied out of a bucket while they were in parts."""
    for inner in list(folder.rglob(f"*{SUFFIX}")):
        if log := log_of(inner / "part"):
            join(log)
