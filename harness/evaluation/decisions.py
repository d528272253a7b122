"""Records an evaluation's decisions, with a row for each, and hands them on in pieces."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import numpy as np
import pyarrow as pa

from harness.rollout.columns import Columns, resized
from harness.rollout.episode import Episode
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop
from harness.rollout.seats import Behaviour, Group
from harness.store.trajectories import Piece

_NOWHERE = -1
# A recorder hands its rows on once they take this much memory.
_MOST_BYTES = 16 * 2**20


class _Rows(Columns):
    """The decisions of one behaviour's agents, in the order in which they were taken."""

    def __init__(self) -> None:
        self.count = 0
        # By seat: its agent's latest row, which gets the rewards and events until the next.
        self.latest: dict[int, int] = {}

    def take_closed(self) -> dict[str, np.ndarray]:
        """Remove all rows but the latest, and return them."""
        kept = sorted(self.latest.values())
        closed = {name: np.delete(each[: self.count], kept, 0) for name, each in self.items()}
        for column in self.values():
            column[: len(kept)] = column[kept]
        places = {row: place for place, row in enumerate(kept)}
        self.latest = {seat: places[row] for seat, row in self.latest.items()}
        self.count = len(kept)
        return closed


class Recorder(Listener):
    """Records the decisions in the episodes that are `counted`, until each one's `end`."""

    def __init__(self, loop: Loop, counted: Container[Episode], with_observations: bool) -> None:
        self._loop = loop
        self._counted = counted
        self._with_observations = with_observations
        self._rows: dict[Behaviour, _Rows] = defaultdict(_Rows)
        # A key for each episode in progress, and by key the number of each that has ended.
        self._keys: dict[Episode, int] = defaultdict(itertools.count().__next__)
        self._numbers: dict[int, int] = {}
        self._pieces: list[Piece] = []

    def before_step(self, groups: Sequence[Group]) -> None:
        for group in groups:
            episodes = [self._loop.seats.episodes[seat] for seat in group.numbers]
            if places := [n for n, episode in enumerate(episodes) if episode in self._counted]:
                new = self._columns_of(group)
                new["key"] = np.array(
                    [self._keys[e] if e in self._counted else -1 for e in episodes]
                )
                rows = self._rows[group.behaviour]
                added = range(rows.count, rows.count + len(places))
                rows.reserve(added.stop)
                for name, values in new.items():
                    rows.write(name, slice(added.start, added.stop), values[places])
                rows.latest.update(zip(group.array[places].tolist(), added, strict=True))
                rows.count = added.stop
        size = sum(c[: rows.count].nbytes for rows in self._rows.values() for c in rows.values())
        if size >= _MOST_BYTES:
            self._pieces += self._cut()

    def after_step(self) -> None:
        seats = self._loop.seats
        for rows in self._rows.values():
            waiting, latest = list(rows.latest), list(rows.latest.values())
            rows["reward"][latest] += seats.rewards[waiting]
            if rows["events"].shape[1] < seats.events.shape[1]:  # The game has named a new one.
                rows["events"] = resized(rows["events"], (rows.size, seats.events.shape[1]))
            rows["events"][latest] += seats.events[waiting]

    def end(self, episode: Episode, number: int) -> None:
        """Close an episode, which is the batch's episode of this number."""
        self._numbers[self._keys[episode]] = number
        del self._keys[episode]
        for rows, seat in itertools.product(self._rows.values(), episode.seats.values()):
            if seat in rows.latest:
                rows["is_last"][rows.latest.pop(seat)] = True

    def take(self, is_last: bool) -> tuple[Piece, ...]:
        """Return the pieces that are ready, or at the batch's end all that are left."""
        pieces, self._pieces = self._pieces, []
        return (*pieces, *(self._cut() if is_last else ()))

    def _columns_of(self, group: Group) -> dict[str, np.ndarray]:
        """Return the rows [seats, ...] for what these seats have just decided."""
        loop, behaviour, count = self._loop, group.behaviour, len(group.numbers)
        seats, description = loop.seats, behaviour.description
        players = [seats.players[seat] for seat in group.numbers]
        columns = {
            "agent": np.array([str(seats.agents[seat]) for seat in group.numbers], object),
            "policy": np.array([player.name for player in players], object),
            "is_focal": np.array([not player.is_guest for player in players]),
            "step": seats.ticks[group.index].astype(np.int64),
            "is_last": np.zeros(count, bool),
        }
        # Each actor has its own scale for continuous actions.
        for actor, own in group.by_actor.items():
            parts = actor.codec.decode_parts(behaviour.columns["action"][own])
            is_own = [player.actor is actor for player in players]
            for part, values in zip(description.actions, parts, strict=True):
                name = part.name.replace("observation", "action", 1)
                column = columns.setdefault(name, np.zeros((count, part.size), part.dtype))
                column[is_own] = values.reshape(len(values), -1)
        if loop.game.engine:
            cells = np.full((loop.count, len(loop.game.agents), 2), _NOWHERE, np.int16)
            for game in group.games[0].tolist():
                for player, (left, top, side) in loop.adapter.boxes(game).items():
                    cells[game, player] = left // side, top // side
            columns["x"], columns["y"] = cells.reshape(-1, 2)[group.index].T
        for part in description.observations if self._with_observations else ():
            columns[part.name] = behaviour.pixels(part.name, group.index).reshape(count, -1)
        events = np.zeros((count, len(seats.event_names)))
        return columns | {"reward": np.zeros(count), "events": events}

    def _cut(self) -> Iterator[Piece]:
        """Yield a piece for each episode, with its rows that are complete."""
        tables = defaultdict(list)
        for rows in self._rows.values():
            columns = rows.take_closed()
            keys = columns.pop("key")
            table, order = self._table(columns), np.argsort(keys, kind="stable")
            found, firsts = np.unique(keys[order], return_index=True)
            for key, own in zip(found.tolist(), np.split(order, firsts[1:]), strict=False):
                tables[key].append(table.take(own))
        for key, parts in tables.items():
            table = pa.concat_tables(parts, promote_options="permissive").sort_by("step")
            yield Piece.of(table, key, self._numbers.pop(key, None))

    def _table(self, columns: dict[str, np.ndarray]) -> pa.Table:
        events = columns.pop("events").T.astype(np.int32 if self._loop.game.engine else float)
        names = (f"event/{name}" for name in self._loop.seats.event_names)
        arrays = {}
        for name, values in (columns | dict(zip(names, events, strict=False))).items():
            if values.ndim > 1:
                offsets = np.arange(len(values) + 1) * values.shape[1]
                arrays[name] = pa.ListArray.from_arrays(offsets, values.ravel())
            else:
                arrays[name] = pa.array(values, mask=values < 0 if name in ("x", "y") else None)
        return pa.table(arrays)
