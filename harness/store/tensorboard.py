"""A writer of TensorBoard's event file.

TensorBoard's writer is not used, because it has a thread, hides a full disk and cannot trim.
"""

import contextlib
import io
import itertools
import mmap
import struct
import time
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from harness.store.storage import Storage

_PREFIX = "events.out.tfevents."


class EventFile:
    """A run's event file. It continues from `env_steps`, and any later events are dropped."""

    def __init__(self, storage: Storage, env_steps: int) -> None:
        self._storage = storage
        # A running TensorBoard rereads a file only under a new name.
        self._name = f"{_PREFIX}{time.time():.6f}"
        earlier = [name for name in storage.names() if name.startswith(_PREFIX)]
        if earlier:
            storage.rename(earlier[-1], self._name)
            with storage.mapped(self._name) as content:
                size = _size_up_to(content, env_steps)
            storage.truncate(self._name, size)
        self._append(Event(file_version="brain.Event:2"))
        if earlier:
            self._append(Event(step=env_steps + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, metrics: Mapping[str, Any]) -> None:
        """Append every number in a line of metrics.jsonl, at the line's env steps."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(metrics)]
        self._append(Event(step=metrics["env_steps"], summary=Summary(value=values)))

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        self._storage.append(self._name, record.getvalue())


def scalars(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield (name, number) for every number in nested mappings. Names are paths, such as `a/b`."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}", value


def _size_up_to(content: mmap.mmap | bytes, env_steps: int) -> int:
    """Return the size in bytes of the whole records up to these env steps.

    A record is a length of 8 bytes and the event, each followed by a checksum of 4.
    """
    ends = [0]
    while len(content) >= ends[-1] + 16:
        end = ends[-1] + 16 + struct.unpack_from("<Q", content, ends[-1])[0]
        if end > len(content):
            break
        ends.append(end)
    # Only the last records are parsed, since a long run has a hundred thousand.
    for end, start in itertools.pairwise(reversed(ends)):
        with contextlib.suppress(DecodeError):
            event = Event.FromString(content[start + 12 : end - 4])
            if event.HasField("summary") and event.step <= env_steps:
                return end
    return 0
