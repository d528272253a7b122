"""Object storage. A URL stands for a local copy, which is fetched from it and uploaded to it.

All other code works on local paths. Each process has separate copies, so a reader never disturbs a
run. In this module, a path names both a local copy and the stored object that it stands for.
"""

import atexit
import contextlib
import fnmatch
import itertools
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.store import object_client, object_server
from harness.store.storage import StorageError

_REMEDIES = {
    "s3": "this machine's credentials and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
}
_PREAMBLE = re.compile("AWS Error |The underlying error message was:? ")
SCHEMES = tuple(_REMEDIES)
# Patterns for the files that a reader of a run does not need.
BULK = (
    "checkpoints",
    "episodes.jsonl",
    "events.out.*",
    "guests",
    "inherited",
    "logs",
    "wandb",
    "superseded",
)
# The files that tell whether a folder is a run, and its status.
_OUTLINE = ("spec.yaml", "source.yaml", "summary.json")

# The temporary folder of this process's copies.
_root: Path | None = None
_is_kept = False
# The `signature` that each local file had when it last equalled the stored object.
known: dict[Path, tuple[int, int]] = {}


def is_url(text: object) -> bool:
    """Return whether a value is a URL of object storage, and not a local path."""
    return isinstance(text, str) and "://" in text and not text.startswith("file://")


def locate(place: str | os.PathLike[str]) -> Path:
    """Return the absolute local path for a folder or a URL. Nothing is fetched."""
    text = os.fspath(place)
    if not is_url(text):
        return Path(os.path.expanduser(text.removeprefix("file://"))).absolute()  # noqa: PTH111
    scheme, _, rest = text.partition("://")
    parts = [part for part in rest.split("/") if part]
    if "@" in rest.partition("/")[0] or "?" in rest or (parts and ":" in parts[0]):
        raise InputError(
            "A storage URL cannot hold keys or options, as it is written to logs. Use "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    if scheme not in SCHEMES or not parts or {".", ".."} & set(parts):
        raise InputError(
            f"{text} is not a place for runs. Use s3://BUCKET/..., gs://... or a folder."
        )
    return _copies_root().joinpath(scheme, *parts)


def url_of(path: Path) -> str | None:
    """Return the URL that a local copy stands for, or None for any other path."""
    if _root is None or not path.is_relative_to(_root):
        return None
    scheme, *parts = path.relative_to(_root).parts or ("",)
    return f"{scheme}://{'/'.join(parts)}" if parts else None


def shown(text: object) -> str:
    """Return the text with the path of each local copy replaced by its URL."""
    text = str(text)
    if _root is None:
        return text
    for scheme in SCHEMES:
        text = text.replace(f"{_root}{os.sep}{scheme}{os.sep}", f"{scheme}://")
    return text


def keep_copies() -> str:
    """Keep the local copies at exit, as an upload has failed, and return their folder."""
    global _is_kept
    _is_kept = True
    return str(_copies_root())


def drop_copies() -> None:
    """Delete the local copies, unless `keep_copies` was called."""
    if _root is not None and not _is_kept:
        shutil.rmtree(_root, ignore_errors=True)


def fetch(folder: Path, without: Collection[str] = BULK) -> Path:
    """Bring a folder's local copy up to date, and return the folder. A local folder is left alone.

    Files and folders whose names match a pattern in `without` are not fetched.
    """
    if url_of(folder):
        with reaching(folder, InputError):
            files = [path for path in listing(folder) if path not in known or path.name in _OUTLINE]
            for pattern in [*without, ".*"]:
                files = [f for f in files if not fnmatch.filter(_named_parts(f, folder), pattern)]
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(_download, files))
    return folder


def fetch_outlines(folder: Path, depth: int) -> None:
    """Fetch the specs and summaries of the runs that lie `depth` levels below a folder."""
    if not url_of(folder):
        return
    with reaching(folder, InputError), ThreadPoolExecutor(8) as pool:
        paths = listing(folder) if depth else [folder / name for name in _OUTLINE]
        paths = [path for path in paths if len(path.relative_to(folder).parts) == depth + 1]
        list(pool.map(_download, [path for path in paths if path.name in _OUTLINE]))


def check_writable(folder: Path) -> None:
    """Raise `InputError` if a folder is in object storage and cannot be written to."""
    if url_of(folder):
        with reaching(folder, InputError):
            put(probe := folder / f".probe-{uuid.uuid4().hex}", b"")
            delete(probe)


def listing(folder: Path) -> list[Path]:
    """Return the paths of all the objects under a folder."""
    keys = _call(object_server.listing, folder)
    names = [key.removeprefix(_key(folder)).strip("/").split("/") for key in keys]
    # A key is any text, and must not lead out of the copy.
    return [folder.joinpath(*parts) for parts in names if ".." not in parts]


def get(path: Path) -> bytes | None:
    """Return an object's content, or None if it does not exist."""
    content: bytes | None = _call(object_server.get, path)
    return content


def put(path: Path, content: bytes) -> None:
    """Create or replace an object."""
    _call(object_server.put, path, content)


def put_copy(path: Path) -> bool:
    """Do as `put` with the local copy, which is not read into memory. Return whether it exists."""
    return bool(_call(object_server.upload, path, str(path)))


def delete(path: Path) -> None:
    """Delete an object, if it exists."""
    _call(object_server.delete, path)


def drop_if_empty(folder: Path) -> None:
    """Leave no trace of a folder whose objects have all been deleted."""
    _call(object_server.drop_if_empty, folder)


def move(folder: Path, target: Path) -> None:
    """Move all the objects under a folder. Everything is copied before anything is deleted."""
    files = listing(folder)
    for path in files:
        _call(object_server.copy, path, _key(target / path.relative_to(folder)))
    for path in files:
        delete(path)
        known.pop(path, None)


def signature(path: Path) -> tuple[int, int]:
    """Return a local file's size and time of modification."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def reaching(path: Path, kind: type[Exception] = StorageError) -> Iterator[None]:
    """Turn an `OSError` in the block into an error of class `kind`, with the URL and a remedy."""
    try:
        yield
    except OSError as error:
        cause = _PREAMBLE.split(" ".join(str(error).split()))[-1][:300].rstrip(".")
        remedy = _REMEDIES[str(url_of(path)).partition(":")[0]]
        raise kind(
            f"Cannot reach {url_of(path)}: {cause}. Check that the bucket exists, and {remedy}."
        ) from None


def _copies_root() -> Path:
    global _root
    if _root is None:
        _root = Path(tempfile.mkdtemp(prefix="harness-copies-")).resolve()
        atexit.register(drop_copies)
    return _root


def _download(path: Path) -> None:
    """Fetch one file, unless its copy was changed here or a running writer has since deleted it."""
    is_changed_here = path.exists() and known.get(path) != signature(path)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    if not is_changed_here and _call(object_server.download, path, str(partial)):
        partial.replace(path)
        known[path] = signature(path)


def _named_parts(path: Path, folder: Path) -> list[str]:
    """Return the parts of a path that the harness named. Users name policies and their code."""
    parts = path.relative_to(folder).parts
    return list(itertools.takewhile(lambda part: part not in ("policies", "code"), parts))


def _key(path: Path) -> str:
    """Return a path's bucket and its key in that."""
    return str(url_of(path)).partition("://")[2]


def _call(action: Callable[..., Any], path: Path, *arguments: Any) -> Any:
    return object_client.call(action, str(url_of(path)), *arguments)
