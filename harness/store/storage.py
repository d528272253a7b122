"""All access to a run's files. A file is replaced atomically or appended to, never edited."""

import contextlib
import errno
import mmap
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from harness.errors import InputError, RunError
from harness.redaction import has_remembered

_PARTIAL = ".partial"
_RETRY_PAUSES = (0.01, 0.05, 0.2, 1.0, 3.0) if os.name == "nt" else ()


# A file's bytes, or their pieces, which spares a large file a copy.
Content = bytes | Sequence[bytes | memoryview]


def pieces_of(content: Content) -> Sequence[bytes | memoryview]:
    """Return a file's content as pieces."""
    return [content] if isinstance(content, bytes) else content


class StorageError(RunError):
    """A file could not be written."""


class Storage:
    """A local folder. Failed reads raise `InputError`, and failed writes `StorageError`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def child(self, name: str) -> "Storage":
        """Return a subfolder, which need not exist."""
        return Storage(self.root / name)

    def exists(self, name: str = "") -> bool:
        """Return whether a file or subfolder exists, or without a name, this folder."""
        return os.path.exists(self.root / name)  # noqa: PTH110 - Path's raises on bad names

    def names(self) -> list[str]:
        """Return the sorted names in this folder, without unfinished files."""
        try:
            return sorted(p.name for p in self.root.iterdir() if not p.match(f".*{_PARTIAL}"))
        except OSError:
            return []

    def read(self, name: str) -> bytes:
        """Return a file's content."""
        with _reading(self.root / name):
            return (self.root / name).read_bytes()

    def lines(self, name: str) -> Iterator[bytes]:
        """Yield a file's lines, or none if it is missing. A log can be too large to read whole."""
        if self.exists(name):
            with _reading(self.root / name), (self.root / name).open("rb") as file:
                yield from file

    @contextlib.contextmanager
    def mapped(self, name: str) -> Iterator[mmap.mmap | bytes]:
        """Give a file's content, of which only the parts that are looked at are read."""
        with _reading(self.root / name), (self.root / name).open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                yield b""
                return
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                yield content

    def write(self, name: str, content: Content) -> None:
        """Replace a file atomically. After a crash or a power cut, it is the old or the new one."""
        with self.replacing(name) as file:
            # A spec's written-out key is for its owner alone.
            is_text = name.endswith((".yaml", ".json"))
            if is_text and isinstance(content, bytes) and has_remembered(content):
                Path(file.name).chmod(0o600)
            file.writelines(pieces_of(content))

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[BinaryIO]:
        """Give a file to write into, which takes the name's place once the block has ended."""
        path = self.root / name
        partial = path.with_name(f".{path.name}{_PARTIAL}")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                retrying(Path.replace, partial, path)
            finally:
                partial.unlink(missing_ok=True)

    def write_if_changed(self, name: str, content: bytes) -> None:
        """Write a file, unless it already has this content."""
        if not self.exists(name) or self.read(name) != content:
            self.write(name, content)

    def append(self, name: str, content: bytes) -> None:
        """Append to a file. If the disk is full, nothing is added.

        A crash can still leave the last line cut short, which readers allow for.
        """
        path = self.root / name
        with writing(path), path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while content:
                    content = content[file.write(content) :]
            except OSError:
                file.truncate(size)
                raise

    def truncate(self, name: str, size: int) -> None:
        """Cut a file to this many bytes."""
        with writing(self.root / name):
            os.truncate(self.root / name, size)

    def sync(self, name: str) -> None:
        """Flush a file to the disk, so that what was appended survives a power cut."""
        with writing(self.root / name), (self.root / name).open("ab") as file:
            os.fsync(file.fileno())

    def rename(self, name: str, new_name: str) -> None:
        """Rename a file or subfolder, replacing any file of the new name."""
        with writing(self.root / new_name):
            retrying(Path.replace, self.root / name, self.root / new_name)

    def move(self, name: str, target: "Storage") -> None:
        """Move a file or subfolder into another folder on the same disk."""
        with writing(target.root / name):
            target.root.mkdir(parents=True, exist_ok=True)
            retrying(Path.replace, self.root / name, target.root / name)

    def remove(self, name: str) -> None:
        """Delete a file or subfolder, if it exists."""
        path = self.root / name
        with writing(path):
            if path.is_dir():
                retrying(shutil.rmtree, path)
            else:
                retrying(lambda file: file.unlink(missing_ok=True), path)


def retrying(action: Callable[..., object], *paths: Path) -> None:
    """Rename or delete, and try again for some seconds if Windows refuses.

    It does so while a reader or a virus scanner has a file open.
    """
    for pause in _RETRY_PAUSES:
        with contextlib.suppress(PermissionError):
            action(*paths)
            return
        time.sleep(pause)
    action(*paths)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `StorageError` with the path and a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            problem = "the disk is full. Free some space, or move the run's folder"
        else:
            problem = f"{error.strerror or error}. Check the folder and your right to write there"
        raise StorageError(f"Cannot write {path}: {problem}.") from None
