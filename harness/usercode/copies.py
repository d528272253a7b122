"""`code/`: a run's copy of the user's files, with their earlier versions."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import redaction
from harness.store.run_folder import RunFolder
from harness.store.storage import Storage, retrying, writing
from harness.usercode import files
from harness.usercode.files import Digests, Files
from harness.usercode.naming import inner_runs

CODE = "code"
# No module can have this name.
EARLIER = "earlier-versions"
_MOST_BYTES = 2**20


def identity(found: Files) -> Digests:
    """Return the record of these files. A new key in a file of credentials is no other code."""
    return files.digests(
        {n: p for n, p in found.items() if n.endswith(".py") or not redaction.is_credential_file(p)}
    )


def keep(run: RunFolder, found: Files) -> list[str]:
    """Copy these files into the run, and return sentences on what was taken and what was not.

    A file that has changed keeps its earlier text in `code/earlier-versions/<n>`.
    """
    store = run.storage.child(CODE)
    earlier = store.child(EARLIER)
    displaced = earlier.child(str(len(earlier.names()) + 1))
    taken, large = [], []
    secret: list[str] = []
    exposed: list[str] = []
    for name, path in found.items():
        target = store.root / name
        if files.is_file(target) and os.name != "nt":
            with contextlib.suppress(OSError):  # The file may have been made private since.
                target.chmod(stat.S_IMODE(target.stat().st_mode & path.stat().st_mode))
        if redaction.is_credential_file(path):
            is_there = files.is_file(target) and redaction.is_credential_file(target)
            (exposed if is_there else secret).append(name)
        elif path.stat().st_size > _MOST_BYTES:
            large.append(name)
        elif not files.is_file(target) or files.digest(target) != files.digest(path):
            if files.is_file(target):
                _copy(target, displaced, name)
            _copy(path, store, name)
            taken.append(name)
    parts = [
        (taken, f"Copied into the run's {CODE}/"),
        (secret, "Not copied, as they hold credentials"),
        (exposed, f"In {CODE}/ from before, with credentials, so delete them before you share it"),
        (large, "Not copied, as they are larger than 1 MB"),
    ]
    return [f"{what}: {', '.join(names)}." for names, what in parts if names]


def recorded(run: RunFolder) -> Digests | None:
    """Return the files that a run was last trained with, or None if it does not say."""
    lasts = [each for inner in _holders(run) for each in inner.summary().get("attempts", [])[-1:]]
    records = [
        each.get("code") for each in sorted(lasts, key=lambda each: str(each.get("started")))
    ]
    known = [record for record in records if isinstance(record, dict)]
    return {name: each for record in known for name, each in record.items()} if known else None


def record_of(run: RunFolder, wanted: Sequence[str]) -> Digests:
    """Return `recorded`. Without a record, the copy of the `wanted` files stands for one."""
    if (record := recorded(run)) is not None:
        return record
    return identity(files.gather(wanted, lambda name: newest(run, name)))


def newest(run: RunFolder, name: str) -> Path | None:
    """Return the run's copy of a file, unless that would stand in for a library."""
    found = next(versions(run, name), None)
    return None if found and name.endswith(".py") and files.library_root(name) else found


def versions(run: RunFolder, name: str) -> Iterator[Path]:
    """Yield the copies of a file in a run and in its phases, seeds or trials, the newest first."""
    for holder in reversed(_holders(run)):
        store = holder.storage.child(CODE)
        numbers = sorted(filter(str.isdecimal, store.child(EARLIER).names()), key=int, reverse=True)
        folders = [store.root, *(store.root / EARLIER / number for number in numbers)]
        yield from filter(files.is_file, (folder.absolute() / name for folder in folders))


def _holders(run: RunFolder) -> list[RunFolder]:
    return [run, *inner_runs(run)]


def _copy(source: Path, folder: Storage, name: str) -> None:
    """Copy a file atomically. At no moment can more people read the copy than the file."""
    target = folder.root / name
    partial = target.with_name(f".{target.name}.partial")
    mode = stat.S_IMODE(source.stat().st_mode) & 0o666
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        mode |= stat.S_IWUSR if os.name == "nt" else 0  # Windows replaces no read-only file.
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            file.write(source.read_bytes())
        retrying(Path.replace, partial, target)
