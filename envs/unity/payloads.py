"""The values inside a side channel's message: little-endian, with no padding."""

import numbers
import struct
from collections.abc import Sequence
from typing import Any


def pack(*values: bool | int | float | str | Sequence[float]) -> bytes:
    """Return the values as a game's `IncomingMessage` reads them. Their types choose the form."""
    return b"".join(map(_pack, values))


def _pack(value: Any) -> bytes:
    if isinstance(value, bool):
        return struct.pack("<?", value)
    if isinstance(value, numbers.Integral):
        return struct.pack("<i", value)
    if isinstance(value, numbers.Real):
        return struct.pack("<f", value)
    if isinstance(value, str):
        return struct.pack("<i", len(value)) + value.encode("ascii")
    return struct.pack(f"<i{len(value)}f", len(value), *value)


class Reader:
    """A reader of a message's values. Past the end, every value is zero or empty, as in Unity."""

    def __init__(self, payload: bytes) -> None:
        self.payload = payload
        self._position = 0

    def read_bool(self) -> bool:
        """Read one byte as a bool."""
        return bool(self._unpack("<?", 1))

    def read_int(self) -> int:
        """Read a 32-bit integer."""
        return int(self._unpack("<i", 4))

    def read_float(self) -> float:
        """Read a 32-bit float."""
        return float(self._unpack("<f", 4))

    def read_string(self) -> str:
        """Read a length, and that many ASCII characters."""
        return self._take(self.read_int()).decode("ascii", errors="replace")

    def read_floats(self) -> list[float]:
        """Read a length, and that many 32-bit floats."""
        data = self._take(4 * self.read_int())
        return list(struct.unpack_from(f"<{len(data) // 4}f", data))

    def _take(self, size: int) -> bytes:
        start = self._position
        self._position += max(0, size)
        return self.payload[start : self._position]

    def _unpack(self, form: str, size: int) -> float:
        data = self._take(size)
        return struct.unpack(form, data)[0] if len(data) == size else 0
