"""Digests of a game's files, which do not depend on where the files lie."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypedDict

from envs.cache import cache_root

# A file that is younger may still change without its times showing it.
_SETTLED_SECONDS = 2


class GameIdentity(TypedDict):
    """Which fork or build is played. Only `digest` tells two apart, and `name` is for people."""

    name: str
    digest: str


def files_under(folder: Path, is_left_out: Callable[[str], object]) -> dict[str, Path]:
    """Return a folder's files by relative name, without hidden ones and Python's caches.

    `is_left_out` is given the relative name of each file and folder. Links are followed.
    """
    found: dict[str, Path] = {}

    def walk(parent: Path, prefix: str, above: frozenset[Path]) -> None:
        if (real := parent.resolve()) in above:
            return
        for entry in os.scandir(parent):
            name = prefix + entry.name
            if entry.name.startswith(".") or entry.name == "__pycache__" or is_left_out(name):
                continue
            if entry.is_dir():
                walk(Path(entry), f"{name}/", above | {real})
            elif entry.is_file():
                found[name] = Path(entry)

    if folder.is_dir():
        walk(folder, "", frozenset())
    return found


def source_digest(files: Mapping[str, Path]) -> str:
    """Return a digest of named source files, in which line ends do not count."""
    texts = {name: path.read_bytes().replace(b"\r\n", b"\n") for name, path in files.items()}
    return _joined({name: hashlib.sha256(text).hexdigest() for name, text in texts.items()})


def cached_digest(owner: Path, files: Mapping[str, Path]) -> str:
    """Return a digest of named files. Only those that changed since `owner` last asked are read."""
    memo = cache_root() / "digests" / f"{hashlib.sha256(os.fsencode(owner)).hexdigest()}.json"
    try:
        known = dict(json.loads(memo.read_bytes()))
    except (OSError, ValueError, TypeError):
        known = {}
    digests, settled = {}, {}
    for name, path in files.items():
        stat = path.stat()
        stamp = f"{name} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        is_settled = time.time() - max(stat.st_mtime, stat.st_ctime) > _SETTLED_SECONDS
        digests[name] = known.get(stamp) or _file_digest(path)
        if is_settled:
            settled[stamp] = digests[name]
    if settled != known:
        with contextlib.suppress(OSError):  # Without a cache, it only takes longer.
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps(settled), encoding="utf-8")
    return _joined(digests)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _joined(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
