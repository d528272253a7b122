"""The kinds of stored file: JSON, JSON lines and arrays. Each carries the format's version."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from harness import migrations
from harness.errors import InputError
from harness.migrations import FORMAT_VERSION, Kind

Arrays = dict[str, np.ndarray]


class DamagedError(InputError):
    """A stored file cannot be decoded."""

    def __init__(self, origin: object, problem: str) -> None:
        super().__init__(f"{origin} is damaged: {problem}.")


class NewerFormatError(InputError):
    """A stored file was written by a release with a newer format."""

    def __init__(self, origin: object, version: int) -> None:
        super().__init__(
            f"{origin} has format version {version}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade marl-harness to open it."
        )


@dataclass(frozen=True)
class ArrayFile:
    """The contents of a safetensors file: arrays, and notes about them."""

    arrays: Arrays
    notes: dict[str, Any]
    # Whether it was read from a file that has a checksum, which it then matched.
    is_verified: bool = False


def encode_json(data: Mapping[str, Any], indent: int | None = 2) -> bytes:
    """Return strict JSON that has the format's version, with a newline at its end."""
    text = json.dumps({"format_version": FORMAT_VERSION, **data}, indent=indent, allow_nan=False)
    return f"{text}\n".encode()


def encode_lines(records: Iterable[Mapping[str, Any]]) -> bytes:
    """Return the records as JSON lines, each with the format's version."""
    return b"".join(encode_json(record, indent=None) for record in records)


def decode_json(content: bytes | str, origin: object, kind: Kind | None = None) -> dict[str, Any]:
    """Return what `encode_json` was given, in today's format for a file of this `kind`.

    `origin` names the file in error messages.
    """
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        raise DamagedError(origin, "it is not valid JSON") from None
    version = data.pop("format_version", None) if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise DamagedError(origin, "it has no format_version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(origin, version)
    if kind:
        try:
            migrations.upgrade(data, kind, version)
        except (AttributeError, KeyError, TypeError):
            raise DamagedError(origin, f"it is not in the format of version {version}") from None
    return dict(data)


def encode_arrays(arrays: Arrays, notes: Mapping[str, Any]) -> bytes:
    """Return a safetensors file. The notes are JSON in its metadata, so both change together."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = encode_json({**notes, "sha256": checksum(contiguous)}, None).decode()
    return safetensors.numpy.save(contiguous, {"harness": text})


def decode_arrays(content: bytes, origin: object) -> ArrayFile:
    """Return what `encode_arrays` was given. `origin` names the file in error messages."""
    try:
        arrays = safetensors.numpy.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        text = header["__metadata__"]["harness"]
    except (safetensors.SafetensorError, KeyError):
        raise DamagedError(origin, "it is not a whole safetensors file of ours") from None
    notes = decode_json(text, origin, "arrays")
    if (stated := notes.pop("sha256", "")) not in (None, checksum(arrays)):
        raise DamagedError(origin, "its arrays do not match their checksum")
    return ArrayFile(arrays, notes, is_verified=stated is not None)


def checksum(arrays: Arrays) -> str:
    """Return the SHA-256 of arrays, with their names, types and shapes."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()
