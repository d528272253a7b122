"""The process in which pyarrow talks to S3 and GCS. It runs as a script, until its input closes.

Those clients call `getenv` from threads of their own, which crashes if another thread adds a
variable at that moment. Imports and users' code add variables at any time, but none runs here.
"""

import contextlib
import functools
import os
import pickle
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

_PIECE_BYTES = 16 * 2**20
_READS = 10
T = TypeVar("T")
# By bucket, for those that are not in the user's default region.
_regions: dict[str, str] = {}


def get(system: Any, key: str) -> bytes | None:
    """Return an object's content, or None if it does not exist."""
    return _read(system, key, lambda source: bytes(source.read()))


def put(system: Any, key: str, content: bytes) -> None:
    """Create or replace an object."""
    with system.open_output_stream(key, compression=None) as file:
        file.write(content)


def upload(system: Any, key: str, file: str, start: int, end: int) -> None:
    """Do as `put` with these bytes of a local file, piece by piece."""
    with (
        Path(file).open("rb") as source,
        system.open_output_stream(key, compression=None) as target,
    ):
        source.seek(start)
        while piece := source.read(min(_PIECE_BYTES, end - source.tell())):
            target.write(piece)


def download(system: Any, key: str, file: str) -> bool:
    """Write an object into a local file, piece by piece. Return whether that object exists."""

    def save(source: BinaryIO) -> bool:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        with Path(file).open("wb") as target:
            shutil.copyfileobj(source, target, _PIECE_BYTES)
        return True

    return bool(_read(system, key, save))


def delete(system: Any, key: str) -> None:
    """Delete an object, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        system.delete_file(key)


def copy(system: Any, key: str, target: str) -> None:
    """Copy an object."""
    system.copy_file(key, target)


def listing(system: Any, key: str) -> list[str]:
    """Return the keys of all the objects under a folder."""
    return [entry.path for entry in _entries(system, key, recursive=True) if entry.is_file]


def folders(system: Any, key: str) -> list[str]:
    """Return the keys of the folders in a folder."""
    if system.type_name == "s3":
        return [entry.path for entry in _entries(system, key, recursive=False) if not entry.is_file]
    # On GCS, pyarrow's listing of one level leaves out the folders.
    inner = (each.removeprefix(f"{key}/").partition("/") for each in listing(system, key))
    return list({f"{key}/{name}" for name, slash, _ in inner if slash})


def delete_folder(system: Any, key: str) -> None:
    """Delete all the objects under a folder, if there are any."""
    from pyarrow import fs

    if system.get_file_info(key).type == fs.FileType.Directory:  # GCS would raise a plain OSError.
        with contextlib.suppress(FileNotFoundError):
            system.delete_dir(key)


def drop_if_empty(system: Any, key: str) -> None:
    """Delete the empty object with which pyarrow marks a folder after a deletion in it."""
    if not listing(system, key):
        delete_folder(system, key)


def main() -> None:
    """Answer each pickled request in a thread, so that an upload does not hold up the lease."""
    # Ray stops a job by signalling all its descendants, and the last upload comes after that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import pyarrow.fs  # noqa: F401 - whatever it sets must be set before there are threads

    lock = threading.Lock()

    def answer(number: int, action: str, scheme: str, key: str, *arguments: Any) -> None:
        reply: tuple[int, Any, str | None]
        try:
            reply = number, _perform(globals()[action], scheme, key, *arguments), None
        except Exception as error:
            reply = number, None, str(error) or type(error).__name__
        with lock, contextlib.suppress(OSError):
            pickle.dump(reply, replies)
            replies.flush()

    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            threading.Thread(target=answer, args=pickle.load(sys.stdin.buffer)).start()
    os._exit(0)  # Nobody waits for the requests that are still open.


def _read(system: Any, key: str, take: Callable[[BinaryIO], T]) -> T | None:
    """Return what `take` makes of one version of an object, or None if there is no object.

    On S3, pyarrow asks for an object's size and then for so many bytes. If a running writer
    replaces it in between, they are cut short or end in garbage.
    """
    with contextlib.suppress(FileNotFoundError):
        for _ in range(_READS):
            with system.open_input_stream(key, compression=None) as source:
                version, taken = source.metadata(), take(source)
            if system.type_name != "s3":
                return taken
            with system.open_input_stream(key, compression=None) as again:
                if again.metadata() == version:
                    return taken
        raise OSError("it changes faster than it can be read")
    return None


def _entries(system: Any, key: str, recursive: bool) -> Any:
    from pyarrow import fs

    return system.get_file_info(fs.FileSelector(key, allow_not_found=True, recursive=recursive))


def _perform(action: Callable[..., Any], scheme: str, key: str, *arguments: Any) -> Any:
    """Do an action, and follow S3 to a bucket's own region, which pyarrow does not."""
    bucket = key.partition("/")[0]
    region = _regions.get(bucket) or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    try:
        return action(_filesystem(scheme, bucket, region), key, *arguments)
    except OSError as error:
        if "HTTP status 301" not in str(error):
            raise
    import requests

    server = _endpoint() or f"https://s3.{region}.amazonaws.com"
    answer = requests.head(f"{server}/{bucket}", timeout=10)
    _regions[bucket] = answer.headers.get("x-amz-bucket-region", "")
    return action(_filesystem(scheme, bucket, _regions[bucket] or region), key, *arguments)


def _endpoint() -> str | None:
    """Return the URL of the S3 server, with any path, or None for Amazon's."""
    given = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    return given and (given if "://" in given else f"https://{given}").rstrip("/")


@functools.cache
def _filesystem(scheme: str, bucket: str, region: str | None) -> Any:
    from pyarrow import fs

    if scheme != "s3":
        return fs.FileSystem.from_uri(f"{scheme}://{bucket}?retry_limit_seconds=30")[0]
    options: dict[str, Any] = {"connect_timeout": 10, "request_timeout": 60}
    options["background_writes"] = False  # Those would queue all of a large file in memory.
    options["allow_delayed_open"] = True  # A small object then takes one request, and not three.
    if endpoint := _endpoint():
        options["scheme"], options["endpoint_override"] = endpoint.split("://", 1)
    region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
    return fs.S3FileSystem(region=region, **options)


if __name__ == "__main__":
    main()
