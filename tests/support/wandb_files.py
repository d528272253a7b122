"""Reads back what W&B's client recorded offline."""

import json
import math
import struct

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK = 32768
_HEADER = 7
# The kinds of fragment that end a record.
_WHOLE = 1
_LAST = 4


def records(file):
    """Yield the records of a `.wandb` file.

    The format is LevelDB's log, after a header of seven bytes. A record can span blocks.
    """
    content = file.read_bytes()
    at = _HEADER
    parts = b""
    while at + _HEADER <= len(content):
        if (left := _BLOCK - at % _BLOCK) < _HEADER:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        parts += content[at + _HEADER : at + _HEADER + size]
        at += _HEADER + size
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(parts)
            parts = b""


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _start_time(file):
    """Return when a file's run began, in nanoseconds, or infinity if that is not written yet."""
    runs = (record.run for record in records(file) if record.HasField("run"))
    return next((run.start_time.ToNanoseconds() for run in runs), math.inf)


class Recorded:
    """The records of all of a run folder's offline W&B runs, in order and by kind.

    The order is that of `wandb sync`. Folder names have only the local time, to the second.
    """

    def __init__(self, folder):
        files = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=_start_time)
        every = [record for file in files for record in records(file)]
        kinds = {record.WhichOneof("record_type") for record in every}
        by_kind = {k: [getattr(r, k) for r in every if r.HasField(k)] for k in kinds}
        self.runs = by_kind.get("run", [])
        self.artifacts = by_kind.get("artifact", [])
        self.exits = [each.exit_code for each in by_kind.get("exit", [])]
        self.history = [_values(each.item) for each in by_kind.get("history", [])]
        self.summary = _values(item for each in by_kind.get("summary", []) for item in each.update)
        self.config = _values(item for run in self.runs for item in run.config.update)
        self.system = _values(item for each in by_kind.get("stats", []) for item in each.item)
