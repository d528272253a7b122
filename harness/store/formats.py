"""The kinds of stored file: JSON, JSON lines and arrays. Each carries the format's version."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from harness.errors import InputError

FORMAT_VERSION = 1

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


def encode_json(data: Mapping[str, Any], indent: int | None = 2) -> bytes:
    """Return strict JSON that has the format's version, with a newline at its end."""
    text = json.dumps({"format_version": FORMAT_VERSION, **data}, indent=indent, allow_nan=False)
    return f"{text}\n".encode()


def encode_lines(records: Iterable[Mapping[str, Any]]) -> bytes:
    """Return the records as JSON lines, each with the format's version."""
    return b"".join(encode_json(record, indent=None) for record in records)


def decode_json(content: bytes | str, origin: object) -> dict[str, Any]:
    """Return what `encode_json` was given. `origin` names the file in error messages."""
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        raise DamagedError(origin, "it is not valid JSON") from None
    version = data.pop("format_version", None) if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise DamagedError(origin, "it has no format_version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(origin, version)
    return dict(data)


def encode_arrays(arrays: Arrays, notes: Mapping[str, Any]) -> bytes:
    """Return a safetensors file. The notes are JSON in its metadata, so both change together."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, {"harness": encode_json(notes, None).decode()})


def decode_arrays(content: bytes, origin: object) -> ArrayFile:
    """Return what `encode_arrays` was given. `origin` names the file in error messages."""
    try:
        arrays = safetensors.numpy.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        notes = header["__metadata__"]["harness"]
    except (safetensors.SafetensorError, KeyError):
        raise DamagedError(origin, "it is not a whole safetensors file of ours") from None
    return ArrayFile(arrays, decode_json(notes, origin))
