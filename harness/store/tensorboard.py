"""A writer of TensorBoard's event file.

TensorBoard's writer is not used, because it has a thread, hides a full disk and cannot trim.
"""

import io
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
            storage.truncate(self._name, _size_up_to(storage.read(self._name), env_steps))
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


def _size_up_to(content: bytes, env_steps: int) -> int:
    """Return the size in bytes of the whole records up to these env steps.

    A record is a length of 8 bytes and the event, each followed by a checksum of 4.
    """
    size = 0
    while len(content) >= size + 16:
        end = size + 16 + struct.unpack_from("<Q", content, size)[0]
        try:
            if (
                end > len(content)
                or Event.FromString(content[size + 12 : end - 4]).step > env_steps
            ):
                break
        except DecodeError:
            break
        size = end
    return size
