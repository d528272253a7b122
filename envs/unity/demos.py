"""Reads a `.demo` file, in which Unity has recorded one agent's play."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import proto
from google.protobuf.message import DecodeError

from envs.errors import EnvSetupError
from envs.unity import schema
from envs.unity.behaviours import Behaviour
from envs.unity.errors import MalformedError

# The header is padded to this many bytes.
_HEADER_SIZE = 33
_NEWEST_VERSION = 1


@dataclass(frozen=True)
class Recording:
    """A behaviour, and what its agent reported. Arrays are [records, ...]."""

    behaviour: Behaviour
    # In the behaviour's observation space.
    observations: list[Any]
    # The actions that led to each record. So those chosen on one record are in the next.
    continuous: np.ndarray
    discrete: np.ndarray
    rewards: np.ndarray
    # Whether the episode ended there, and whether it was only cut short.
    done: np.ndarray
    cut_short: np.ndarray


def read_demo(path: Path) -> Recording:
    """Return the recording in a file, or raise `EnvSetupError`."""
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise EnvSetupError(f"{path} is only a pointer of Git LFS. Run `git lfs pull`.")
    try:
        return _parse(content)
    except (DecodeError, EOFError, IndexError, ValueError, MalformedError) as error:
        is_cut = isinstance(error, EOFError | IndexError)
        cause = "it ends too early" if is_cut else str(error).rstrip(".")
        raise EnvSetupError(f"{path} is damaged: {cause}. Copy or record it again.") from None


def read_messages(content: bytes) -> tuple[Any, list[Any]]:
    """Return a file's `Announcement` and its `DemoRecord`s. What follows those is not read.

    Unity writes their number only when it closes the file. Without one, all whole records count.
    """
    file = io.BytesIO(content)
    header = _message("DemoHeader", file)
    if not 0 <= header.version <= _NEWEST_VERSION:
        raise ValueError(f"it has the unknown version {header.version}")
    file.seek(_HEADER_SIZE)
    announcement = _message("Announcement", file)
    records = [_message("DemoRecord", file) for _ in range(header.records)]
    with contextlib.suppress(EOFError):
        while header.records == 0 and (record := _message("DemoRecord", file)).HasField("report"):
            records.append(record)
    if len(records) < 2:
        raise ValueError("it holds no whole step")
    return announcement, records


def _parse(content: bytes) -> Recording:
    announcement, records = read_messages(content)
    reports = [record.report for record in records]
    behaviour = Behaviour(announcement, reports[0], package="")
    actions = np.array([_action(record.action, behaviour) for record in records])
    continuous, discrete = np.split(actions, [behaviour.continuous], axis=1)
    if not np.isfinite(actions).all() or ((discrete < 0) | (discrete >= behaviour.branches)).any():
        raise ValueError("it has actions that its behaviour cannot take")
    return Recording(
        behaviour,
        behaviour.observations(behaviour.decode(reports), reports),
        continuous,
        discrete.astype(np.int64),
        np.array([each.reward + each.group_reward for each in reports], np.float32),
        np.array([each.done for each in reports]),
        np.array([each.cut_short for each in reports]),
    )


def _message(name: str, file: io.BytesIO) -> Any:
    """Return the next message, which follows its length. Raise `EOFError` if it is not whole."""
    try:
        message = proto.parse_length_prefixed(schema.message_class(name), file)
    except (DecodeError, OverflowError, ValueError) as error:
        raise DecodeError(str(error)) if file.read(1) else EOFError from None
    if message is None:
        raise EOFError
    return message


def _action(action: Any, behaviour: Behaviour) -> np.ndarray:
    """Return the continuous actions and then the discrete ones. Old files have one list for all."""
    values = np.array([*np.frombuffer(action.continuous, "<f4"), *action.discrete], np.float32)
    values = values if len(values) else np.frombuffer(action.legacy, "<f4")
    size = behaviour.continuous + len(behaviour.branches)
    if len(values) not in (0, size):
        raise ValueError(f"it has {len(values)} actions in a step, for a behaviour with {size}")
    return values if len(values) else np.zeros(size, np.float32)
