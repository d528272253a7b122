"""What this user has made or has allowed to run, as a file of digests outside of every run.

A run carries no mark, so there is nothing in it to forge or to reuse, and the file holds no secret.
"""

import contextlib
import hashlib
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from envs.cache import user_folder

FOLDER_VARIABLE = "HARNESS_TRUST_DIR"
FILE = "trusted.txt"

# One thing that may run, such as ("call", "game:Maze") or ("file", "game.py", its digest).
Grant = tuple[str, ...]

# By file: its digests, and how many of its bytes they are from.
_read: dict[Path, tuple[set[str], int]] = {}
_unwritable: set[Path] = set()


def file() -> Path:
    """Return the file, which need not exist."""
    return user_folder(FOLDER_VARIABLE, platformdirs.user_data_dir) / FILE


def allows(grant: Grant) -> bool:
    """Return whether this has been remembered."""
    return _digest(grant) in _digests()


def remember(grants: Iterable[Grant]) -> None:
    """Allow these from now on. Where the file cannot be written, that lasts for this process."""
    if not (wanted := set(map(_digest, grants))) or not (new := wanted - _digests()):
        return
    _digests().update(new)
    try:
        file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with file().open("ab", buffering=0) as stream:  # One write, as other processes add too.
            stream.write("".join(f"\n{each}" for each in sorted(new)).encode() + b"\n")
    except OSError as error:
        if file() in _unwritable:
            return
        _unwritable.add(file())
        print(
            f"Warning: cannot write {file()}: {error.strerror}. Later commands will ask whether "
            f"to trust this code. Set {FOLDER_VARIABLE} to a folder of your own.",
            file=sys.stderr,
        )


def for_job() -> bytes:
    """Return the file for a job, which so trusts what its submitter does, on whichever node."""
    return "".join(f"{each}\n" for each in sorted(_digests())).encode()


def place(path: str | Path) -> Grant:
    """Return the grant for whatever is at one of the user's own paths, now and later."""
    return "place", str(Path(path).absolute())


def _digests() -> set[str]:
    path = file()
    known, size = _read.setdefault(path, (set(), 0))
    with contextlib.suppress(OSError):
        if path.stat().st_size != size:
            content = path.read_bytes()
            known.update(content.decode(errors="replace").split())
            _read[path] = known, len(content)
    return known


def _digest(grant: Grant) -> str:
    return hashlib.sha256(json.dumps(grant).encode()).hexdigest()[:32]
