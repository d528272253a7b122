"""Events as compiled code logs them, and their conversion to the form that dmlab2d gives."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from envs.meltingpot.events import Event

# A "player" is logged counting from 0, a "name" as its number, and a "vector" after its length.
# A "one_hot" matrix is logged as its width, and then a vector of the columns that hold a 1.
# A key whose value Melting Pot has left out is of the kind "nothing".
FieldKind = Literal["player", "number", "name", "vector", "one_hot", "nothing"]

# By an event's code: its name, any further names under which it is counted, and its fields.
EVENT_TYPES: dict[int, tuple[tuple[str, ...], Mapping[str, FieldKind]]] = {}


def declare_event(*names: str, **fields: FieldKind) -> int:
    """Return the code with which rules `emit` an event. Players must be in its first 4 values.

    The first name is Melting Pot's. The event is counted under each of them.
    """
    # The code is compiled into the rules, so it must not depend on which levels are imported.
    code = zlib.crc32(repr((names, fields)).encode())
    EVENT_TYPES[code] = names, fields
    return code


def official_event(code: int, values: np.ndarray, names: Sequence[str]) -> Event:
    """Return a logged event as `(name, [b'dict', key, value, ...])`, with players from 1."""
    (name, *_), fields = EVENT_TYPES[code]
    parts: list[Any] = [b"dict"]
    position = 0
    for key, kind in fields.items():
        if kind == "nothing":
            parts.append(key.encode())
            continue
        value = values[position]
        position += 1
        if kind == "name":
            parts += [key.encode(), names[int(value)].encode()]
        elif kind == "vector":
            parts += [key.encode(), values[position : position + int(value)].copy()]
            position += int(value)
        elif kind == "one_hot":
            columns = values[position + 1 :][: int(values[position])].astype(int)
            parts += [key.encode(), np.eye(int(value))[columns]]
            position += 1 + len(columns)
        else:
            parts += [key.encode(), np.array(value + 1 if kind == "player" else value)]
    return name, parts
