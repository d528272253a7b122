"""Object storage. A URL stands for a local copy, which is fetched from it and uploaded to it.

All other code works on local paths. Each process has separate copies, so a reader never disturbs a
run. In this module, a path names both a local copy and the stored object that it stands for.
"""

import contextlib
import fnmatch
import itertools
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from envs import scratch
from harness.errors import InputError
from harness.store import object_client, object_server, parts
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
    names = [name for name in rest.split("/") if name]
    if "@" in rest.partition("/")[0] or "?" in rest or (names and ":" in names[0]):
        raise InputError(
            "A storage URL cannot hold keys or options, as it is written to logs. Use "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    if scheme not in SCHEMES or not names or {".", ".."} & set(names):
        raise InputError(
            f"{text} is not a place for runs. Use s3://BUCKET/..., gs://... or a folder."
        )
    return _copies_root().joinpath(scheme, *names)


def url_of(path: Path) -> str | None:
    """Return the URL that a local copy stands for, or None for any other path."""
    if _root is None or not path.is_relative_to(_root):
        return None
    scheme, *names = path.relative_to(_root).parts or ("",)
    return f"{scheme}://{'/'.join(names)}" if names else None


def shown(text: object) -> str:
    """Return the text with the path of each local copy replaced by its URL."""
    text = str(text)
    if _root is None:
        return text
    for scheme in SCHEMES:
        text = text.replace(f"{_root}{os.sep}{scheme}{os.sep}", f"{scheme}://")
    return text


def keep_copies(is_kept: bool = True) -> Path:
    """Say whether the local copies hold work that the store lacks, and return their folder."""
    scratch.keep(_copies_root(), is_kept)
    return _copies_root()


def fetch(folder: Path, without: Collection[str] = BULK) -> Path:
    """Bring a folder's local copy up to date, and return the folder. A local folder is left alone.

    Files and folders whose names match a pattern in `without` are not fetched.
    """
    if not url_of(folder):
        return folder
    with reaching(folder, InputError), ThreadPoolExecutor(8) as pool:
        files = listing(folder)
        for pattern in [*without, ".*"]:
            files = [f for f in files if not fnmatch.filter(_named_parts(f, folder), pattern)]
        files = [f for f in files if (parts.log_of(f) or f) not in known or f.name in _OUTLINE]
        fetched = set(itertools.compress(files, list(pool.map(_download, files))))
        for log in set(filter(None, map(parts.log_of, files))):
            parts.join(log)
            if log in fetched:
                known[log] = signature(log)
    return folder


def fetch_outlines(folder: Path, depth: int) -> None:
    """Fetch the specs and summaries of the runs that lie `depth` levels below a folder."""
    if not url_of(folder) or ".." in folder.parts:
        return
    runs = [folder]
    for _ in range(depth):
        runs = [inner for each in runs for inner in subfolders(each)]
    with reaching(folder, InputError), ThreadPoolExecutor(8) as pool:
        list(pool.map(_download, [run / name for run in runs for name in _OUTLINE]))


def check_writable(folder: Path) -> None:
    """Raise `InputError` if a folder is in object storage and cannot be written to."""
    if url_of(folder):
        with reaching(folder, InputError):
            put(probe := folder / f".probe-{uuid.uuid4().hex}", b"")
            delete(probe)


def listing(folder: Path) -> list[Path]:
    """Return the paths of all the objects under a folder."""
    keys = _call(object_server.listing, folder)
    return _paths(folder, keys)


def subfolders(folder: Path) -> list[Path]:
    """Return the sorted folders in a folder, which may be local. Nothing is fetched."""
    if not url_of(folder):
        return sorted(folder.glob("*/"))
    with reaching(folder, InputError):
        found = _paths(folder, _call(object_server.folders, folder))
    return sorted(path for path in found if not path.name.startswith("."))


def get(path: Path) -> bytes | None:
    """Return an object's content, or None if it does not exist."""
    content: bytes | None = _call(object_server.get, path)
    return content


def put(path: Path, content: bytes) -> None:
    """Create or replace an object."""
    _call(object_server.put, path, content)


def put_file(path: Path, file: Path, start: int, end: int) -> None:
    """Do as `put` with these bytes of a local file, which are not read into memory."""
    _call(object_server.upload, path, str(file), start, end)


def get_file(path: Path, file: Path) -> bool:
    """Write an object into a local file, and return whether that object exists."""
    return bool(_call(object_server.download, path, str(file)))


def delete(path: Path) -> None:
    """Delete an object, if it exists."""
    _call(object_server.delete, path)


def delete_folder(folder: Path) -> None:
    """Delete all the objects under a folder, if there are any."""
    _call(object_server.delete_folder, folder)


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
        _root = scratch.make("copies-", os.path.realpath(tempfile.gettempdir()))
    return _root


def _download(path: Path) -> bool:
    """Fetch a file, unless its copy was changed here or it has been deleted. Return if it was."""
    is_changed_here = path.exists() and known.get(path) != signature(path)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    if is_changed_here or not get_file(path, partial):
        return False
    partial.replace(path)
    if not parts.log_of(path):
        known[path] = signature(path)
    return True


def _named_parts(path: Path, folder: Path) -> list[str]:
    """Return the parts of a path that the harness named. Users name policies and their code."""
    names = (parts.log_of(path) or path).relative_to(folder).parts
    return list(itertools.takewhile(lambda name: name not in ("policies", "code"), names))


def _paths(folder: Path, keys: list[str]) -> list[Path]:
    """Return the paths of keys under a folder. A key is any text, and must not lead out of it."""
    listed = [key.removeprefix(_key(folder)).strip("/").split("/") for key in keys]
    return [folder.joinpath(*names) for names in listed if ".." not in names]


def _key(path: Path) -> str:
    """Return a path's bucket and its key in that."""
    return str(url_of(path)).partition("://")[2]


def _call(action: Callable[..., Any], path: Path, *arguments: Any) -> Any:
    return object_client.call(action, str(url_of(path)), *arguments)
