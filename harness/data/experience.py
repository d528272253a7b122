"""What a run holds besides its policies and counters: games in play, samples and replay buffers."""

import io
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from harness import migrations
from harness.data.user_state import decode_state, encode_state
from harness.spec.blocks.resources import ResourcesSpec
from harness.store import formats
from harness.store.formats import Arrays
from harness.store.storage import Content

_STATE = "state.json"
# Saved games may be what kills a process, so it goes on from the same ones only so often.
RETRIES_OF_SAVED_GAMES = 2


@dataclass(frozen=True)
class ReplayRows:
    """The newest rows of a replay buffer: those since the last report, or all that it holds."""

    # By column, oldest first.
    columns: Arrays
    # By column: how many rows the buffer holds now.
    held: dict[str, int]
    # The rows that the buffer has been given in all.
    added: int


@dataclass(frozen=True)
class Experience:
    """All that makes a resumed run equal to one that never stopped. A run can do without it."""

    # The state of the runners and the workers, as data that `encode_state` takes.
    in_play: dict[str, Any] = field(default_factory=dict)
    # By the keys of `Updater.replay_buffers`.
    replay: dict[str, ReplayRows] = field(default_factory=dict)

    @property
    def has_games(self) -> bool:
        """Whether the games go on where they were."""
        return all(self.in_play.get("runners") or [None])

    def without_games(self) -> "Experience":
        """Return the same experience, but with games that begin new episodes."""
        return Experience(self.in_play and {**self.in_play, "runners": []}, self.replay)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the run's experience from all workers'. What all of them share is taken once."""
        replay = {key: rows for part in parts for key, rows in part.replay.items()}
        return cls(_joined([part.in_play for part in parts]), replay)

    def part_of(self, rank: int, resources: ResourcesSpec) -> "Experience":
        """Return what one worker goes on from, also if another number of workers has left it."""
        count, runners = resources.learner_count, resources.runners_of(rank)
        own = {"runners": self.in_play.get("runners", [])[runners.start : runners.stop]}
        if waiting := self.in_play.get("waiting"):
            tables = waiting["fragments"]  # Each worker has left two.
            starts = range(2 * rank, len(tables), 2 * count)
            own["waiting"] = waiting | {"fragments": [t for at in starts for t in tables[at:][:2]]}
        owner = f", learner {rank + 1} of {count},"
        replay = {key: rows for key, rows in self.replay.items() if owner in key}
        return Experience(self.in_play | own, replay)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        """Return what `ExperienceCopy.files` has stored."""
        if not files:
            return cls()
        state = decode_state(formats.decode_json(files[_STATE], _STATE)["state"])
        version = json.loads(files[_STATE])["format_version"]
        migrations.upgrade_runners(state["in_play"].get("runners", ()), version, decode_state)
        replay = {}
        for key, (added, names) in state["replay"].items():
            columns = {n: np.load(io.BytesIO(files[file])) for n, file in names.items()}
            replay[key] = ReplayRows(columns, {n: len(c) for n, c in columns.items()}, added)
        return cls(state["in_play"], replay)


class ExperienceCopy:
    """The driver's copy, which each report adds to. It can be saved even after Ray has died."""

    def __init__(self, start: Experience) -> None:
        self._in_play: dict[str, Any] = {}
        # By buffer: its latest `held` and `added`, and by column its rows in pieces.
        self._latest: dict[str, ReplayRows] = {}
        self._pieces: dict[str, dict[str, deque[np.ndarray]]] = {}
        self._lengths: dict[tuple[str, str], int] = defaultdict(int)
        self.add(start)

    def add(self, changes: Experience) -> None:
        """Take in what is in play now, and the rows that the replay buffers have gained."""
        self._in_play = changes.in_play
        for key in self._latest.keys() - set(changes.in_play.get("buffers", ())):
            del self._latest[key], self._pieces[key]
        for key, rows in changes.replay.items():
            self._latest[key] = ReplayRows({}, rows.held, rows.added)
            for name, column in rows.columns.items():
                pieces = self._pieces.setdefault(key, {}).setdefault(name, deque())
                pieces.append(column)
                self._lengths[key, name] += len(column)
                while (
                    len(pieces) > 1 and self._lengths[key, name] - len(pieces[0]) >= rows.held[name]
                ):
                    self._lengths[key, name] -= len(pieces.popleft())

    def whole(self) -> Experience:
        """Return all of it, for a trainer that starts again."""
        replay = {
            key: ReplayRows({n: np.concatenate(p) for n, p in self._held(key)}, at.held, at.added)
            for key, at in self._latest.items()
        }
        return Experience(self._in_play, replay)

    def files(self) -> dict[str, Content]:
        """Return its files by name. A column is a `.npy` file, in pieces that are not copied."""
        files: dict[str, Content] = {}
        listed = {}
        for key, latest in self._latest.items():
            names = {}
            for name, pieces in self._held(key):
                names[name] = f"replay-{len(files)}.npy"
                files[names[name]] = [_npy_header(pieces), *map(_memory_of, pieces)]
            listed[key] = latest.added, names
        state = encode_state({"in_play": self._in_play, "replay": listed}, "the run")
        return {**files, _STATE: formats.encode_json({"state": state})} if self._in_play else {}

    def _held(self, key: str) -> Iterator[tuple[str, list[np.ndarray]]]:
        for name, pieces in self._pieces.get(key, {}).items():
            first, *others = pieces
            excess = max(0, self._lengths[key, name] - self._latest[key].held[name])
            yield name, [first[excess:], *others]


def _joined(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    joined = dict(parts[0])
    for key, first in joined.items():
        if isinstance(first, list):
            joined[key] = [each for part in parts for each in part[key]]
        elif key == "waiting":
            joined[key] = _joined([part[key] for part in parts])
        elif key == "kept":
            joined[key] = {owner: kept for part in parts for owner, kept in part[key].items()}
    return joined


def _npy_header(pieces: list[np.ndarray]) -> bytes:
    shape = sum(map(len, pieces)), *pieces[0].shape[1:]
    file = io.BytesIO()
    header = {"descr": pieces[0].dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def _memory_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
