"""Decoding of a compressed observation: RGB PNG files back to back, three planes to a file."""

import io
import struct
from collections.abc import Sequence

import numpy as np
from PIL import Image

from envs.unity.errors import MalformedError

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# A chunk is its length, its kind, its data and a checksum.
_CHUNK = struct.Struct(">I4s")
_SIZE = struct.Struct(">II")


def split_files(data: bytes) -> list[bytes]:
    """Return the PNG files that are concatenated in `data`.

    This walks the chunks, since the bytes of a signature can also occur inside a file.
    """
    files: list[bytes] = []
    end = 0
    while end < len(data) or not files:
        start = end
        kind = b""
        if not data.startswith(_SIGNATURE, start):
            raise MalformedError("a picture that is not a PNG")
        end += len(_SIGNATURE)
        while kind != b"IEND":
            fits = end + _CHUNK.size <= len(data)
            length, kind = _CHUNK.unpack_from(data, end) if fits else (0, b"")
            if (end := end + _CHUNK.size + length + 4) > len(data):
                raise MalformedError("a PNG that is cut short")
        files.append(data[start:end])
    return files


def size_of(file: bytes) -> tuple[int, int]:
    """Return a PNG's (height, width), from its header."""
    width, height = _SIZE.unpack_from(file.ljust(24), len(_SIGNATURE) + _CHUNK.size)
    return height, width


def decode_planes(data: bytes, size: tuple[int, ...], count: int) -> np.ndarray:
    """Return the colour planes of all the files, as uint8 [height, width, count].

    At an episode's start, a stacking sensor sends one black file for each frame that it lacks,
    even where a frame takes several files. The missing files are taken as black too.
    """
    files = split_files(data)
    pictures = []
    for file in files[: count // 3]:
        if size_of(file) != size:
            raise MalformedError(f"a PNG of height and width {size_of(file)}, not {size}")
        try:
            with Image.open(io.BytesIO(file), formats=["PNG"]) as picture:
                pictures.append(np.asarray(picture.convert("RGB")))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            raise MalformedError("a damaged PNG") from None
    if (missing := count // 3 - len(files)) < 0 or (missing and pictures[0].any()):
        raise MalformedError(f"{len(files)} PNGs where it sent {count // 3} before")
    pictures[:0] = pictures[:1] * missing
    return pictures[0] if len(pictures) == 1 else np.concatenate(pictures, axis=2)


def channel_sources(mapping: Sequence[int], planes: int, channels: int) -> list[list[int]]:
    """Return, for each channel, the indices of the planes whose mean it is."""
    if not mapping:
        sources = [[0, 1, 2]] if channels == 1 else [[i] for i in range(min(planes, channels))]
    elif len(mapping) == planes and min(mapping) >= -1 and max(mapping) < min(planes, channels):
        sources = [[i for i in range(planes) if mapping[i] == c] for c in range(max(mapping) + 1)]
    else:
        sources = []
    if len(sources) != channels or not all(sources):
        mapped = f" with the channel mapping {list(mapping)}" if mapping else ""
        raise MalformedError(f"{planes} colour planes{mapped} for {channels} channels")
    return sources
