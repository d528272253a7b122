"""The replay buffers of single agents' steps."""

import math
from abc import ABC, abstractmethod

import numpy as np

from harness.algorithms.common.returns import n_step_returns
from harness.data.experience import ReplayRows
from harness.data.trajectories import Fragment, concatenate, positions, take
from harness.store.checkpoints import with_prefix
from harness.store.formats import Arrays

_WINDOWS = "windows/"


class Ring(ABC):
    """A replay buffer whose columns are rings of `capacity` rows. It can be saved and restored."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._added = 0
        self._reported = 0

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of decisions that can be sampled."""

    def take_changes(self) -> ReplayRows:
        """Return a copy of the rows that have been added since the last call."""
        places = self._places(self._added - self._reported)
        self._reported = self._added
        columns = {name: ring[places] for name, ring in self._rings().items()}
        held = dict.fromkeys(columns, min(self._added, self._capacity))
        return ReplayRows(columns, held, self._added)

    def restore(self, rows: ReplayRows) -> None:
        """Take in all the rows of a buffer. If that was larger, keep the newest."""
        self._added = self._reported = rows.added
        rings: Arrays = {}
        for name, column in rows.columns.items():
            _write(rings, self._capacity, self._places(len(column)), {name: column})
        self._adopt(rings)

    def _places(self, count: int) -> np.ndarray:
        """Return the places of the newest rows, oldest first."""
        return np.arange(self._added - min(count, self._capacity), self._added) % self._capacity

    @abstractmethod
    def _rings(self) -> Arrays:
        """Return all columns by name, each [capacity, ...]."""

    @abstractmethod
    def _adopt(self, rings: Arrays) -> None:
        """Make these its `_rings`."""


class _StepRing(Ring):
    """A ring of the rows of fragments."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._inputs: Arrays = {}
        self._steps: Arrays = {}

    def _rings(self) -> Arrays:
        tables = {"inputs": self._inputs, "steps": self._steps}
        return {f"{kind}/{n}": ring for kind, own in tables.items() for n, ring in own.items()}

    def _adopt(self, rings: Arrays) -> None:
        self._inputs, self._steps = with_prefix("inputs/", rings), with_prefix("steps/", rings)


class ReplayBuffer(_StepRing):
    """A ring that holds the last `capacity` rows of fragments, bootstrap rows included.

    Each observation is stored once. A transition's next observation is a later row, which is
    newer and so is overwritten later.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._decisions = np.empty(0, int)

    def __len__(self) -> int:
        return len(self._decisions)

    def add(self, fragment: Fragment, gamma: float, n_step: int) -> None:
        """Store a fragment's decisions, with their `n_step_returns`."""
        steps = {"action": fragment.steps["action"], **n_step_returns(fragment, gamma, n_step)}
        count = min(self._capacity, len(steps["action"]))
        places = (self._added + np.arange(count)) % self._capacity
        for ring, table in [(self._inputs, fragment.inputs), (self._steps, steps)]:
            _write(ring, self._capacity, places, table)
        self._added += count
        self._decisions = np.flatnonzero(self._steps["ahead"])

    def sample(self, size: int, rng: np.random.Generator) -> tuple[Arrays, Arrays, Arrays]:
        """Return the inputs, steps and next inputs of `size` transitions, drawn with replacement.

        Each array is [size, ...]. The steps have `action` and the keys of `n_step_returns`.
        """
        rows = self._decisions[rng.integers(len(self), size=size)]
        steps = {name: column[rows] for name, column in self._steps.items()}
        inputs, next_inputs = (
            {name: column[places] for name, column in self._inputs.items()}
            for places in (rows, (rows + steps["ahead"]) % self._capacity)
        )
        return inputs, steps, next_inputs

    def _adopt(self, rings: Arrays) -> None:
        super()._adopt(rings)
        self._decisions = np.flatnonzero(self._steps["ahead"])


class WindowReplay(_StepRing):
    """A ring of rows, from which runs of one agent's decisions are drawn as a `Fragment`.

    With a memory, a window is a chunk, and begins with the memory that the agent had. Otherwise one
    of up to `n_step` decisions begins at every decision.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        # By window: `start` (counted over all rows so far), `length`, `terminated` and `memory`.
        self._windows: Arrays = {}

    def __len__(self) -> int:
        if "memory" in self._windows:
            return int(self._windows["length"].sum())
        return len(self._windows.get("length", ()))

    def add(self, fragment: Fragment, gamma: float, n_step: int) -> None:
        """Store a fragment. `gamma` is not used, as returns are summed when they are drawn."""
        steps = {
            n: each for n, each in fragment.steps.items() if n.startswith(("action", "reward"))
        }
        rows = np.arange(len(steps["action"]))
        left = np.repeat(fragment.row_counts.cumsum() - 1, fragment.row_counts) - rows
        if fragment.memories is None:
            windows = {"start": rows, "length": np.minimum(left, n_step)}
        else:
            starts = fragment.chunk_rows()[0][:, 0]
            lengths = np.minimum(left[starts], fragment.chunk_length)
            windows = {"start": starts, "length": lengths, "memory": fragment.memories}
        is_last = left[windows["start"]] == windows["length"]
        windows["terminated"] = fragment.by_row("terminated")[windows["start"]] & is_last
        windows["start"] = windows["start"] + self._added
        kept = rows[-self._capacity :]
        for ring, table in [(self._inputs, fragment.inputs), (self._steps, steps)]:
            _write(ring, self._capacity, (self._added + kept) % self._capacity, table)
        self._added += len(rows)
        windows = concatenate([self._windows, windows]) if self._windows else windows
        is_whole = (windows["start"] >= self._added - self._capacity) & (windows["length"] > 0)
        self._windows = take(windows, is_whole)

    def sample(self, size: int, rng: np.random.Generator) -> Fragment:
        """Return windows that have about `size` decisions to train on, drawn with replacement."""
        count = len(self._windows["length"])
        chosen = take(self._windows, rng.integers(count, size=math.ceil(size * count / len(self))))
        counts = chosen["length"] + 1
        rows = (np.repeat(chosen["start"], counts) + positions(counts)) % self._capacity
        sequences = {key: chosen[key] for key in ("length", "terminated")}
        inputs, steps = take(self._inputs, rows), take(self._steps, rows)
        return Fragment(inputs, steps, sequences, chosen.get("memory"), int(counts.max()))

    def take_changes(self) -> ReplayRows:
        is_new = self._windows.get("start", np.empty(0)) >= self._reported
        rows = super().take_changes()
        for name, column in self._windows.items():
            rows.columns[_WINDOWS + name], rows.held[_WINDOWS + name] = column[is_new], len(column)
        return rows

    def restore(self, rows: ReplayRows) -> None:
        rings = {n: each for n, each in rows.columns.items() if not n.startswith(_WINDOWS)}
        super().restore(ReplayRows(rings, rows.held, rows.added))
        windows = with_prefix(_WINDOWS, rows.columns)
        self._windows = take(windows, windows["start"] >= self._added - self._capacity)


def _write(ring: Arrays, capacity: int, places: np.ndarray, table: Arrays) -> None:
    """Write the table's last rows into these places of a ring."""
    for name, column in table.items():
        if name not in ring:
            ring[name] = np.zeros((capacity, *column.shape[1:]), column.dtype)
        ring[name][places] = column[-len(places) :]
