"""One policy's experience as arrays: what runners send and learners train on."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.store.formats import Arrays


@dataclass(frozen=True)
class Fragment:
    """Sequences, one after another. A sequence is one agent's decisions in time order.

    A sequence of T decisions has T + 1 rows. Its last row holds the observation that came after
    them, for bootstrapping, and is never trained on.
    """

    # By row: the network's inputs.
    inputs: Arrays
    # By row: `action`, `log_prob` (for policy gradients), `weight_version`, `tick` (the env step
    # within the episode) and `reward` (shaped; all that came between this decision and the next).
    # With `Needs.global_state` also `global_state`: the environment's at that tick, as float32.
    steps: Arrays
    # By sequence: `length` (T), `terminated`, `is_open` (the agent plays on), `episode` (its seed),
    # `track` (its life in that episode), `agent` (its index) and `group` (its team's index).
    # Rows with the same episode, group and tick were seen together.
    sequences: Arrays
    # By chunk: the LSTM's state before each `sequence_length` rows of a sequence.
    memories: np.ndarray | None
    chunk_length: int

    @property
    def agent_steps(self) -> int:
        return int(self.sequences["length"].sum())

    @property
    def row_counts(self) -> np.ndarray:
        return self.sequences["length"] + 1

    @property
    def chunk_counts(self) -> np.ndarray:
        return -(-self.row_counts // self.chunk_length)

    def is_decision(self) -> np.ndarray:
        """By row: false for the bootstrap rows."""
        mask = np.ones(self.row_counts.sum(), bool)
        mask[self.row_counts.cumsum() - 1] = False
        return mask

    def chunk_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """[chunks, chunk_length]: each chunk's rows, and which of them are not padding."""
        ends = self.row_counts.cumsum()
        starts = np.repeat(ends - self.row_counts, self.chunk_counts)
        starts += _positions(self.chunk_counts) * self.chunk_length
        rows = starts[:, None] + np.arange(self.chunk_length)
        last = np.repeat(ends - 1, self.chunk_counts)[:, None]
        return np.minimum(rows, last), rows <= last

    def select(self, sequences: np.ndarray) -> "Fragment":
        rows = _members(self.row_counts, sequences)
        chunks = _members(self.chunk_counts, sequences)
        return dataclasses.replace(
            self,
            inputs=take(self.inputs, rows),
            steps=take(self.steps, rows),
            sequences=take(self.sequences, sequences),
            memories=None if self.memories is None else self.memories[chunks],
        )

    def shard(self, count: int) -> list["Fragment"]:
        """Parts of about equal size, made of whole sequences.

        Learners must all step together, so with too few sequences, each of them gets all.
        """
        lengths = self.sequences["length"]
        if count == 1 or np.count_nonzero(lengths) < count:
            return [self] * count
        loads, owners = np.zeros(count, int), np.empty(len(lengths), int)
        for sequence in np.argsort(-lengths, kind="stable"):
            owners[sequence] = loads.argmin()
            loads[owners[sequence]] += lengths[sequence]
        return [self.select(np.flatnonzero(owners == part)) for part in range(count)]


@dataclass(frozen=True)
class TrainBatch:
    """The experience of one update, by policy."""

    # What each policy is trained on.
    fragments: dict[str, Fragment]
    # With `Needs.team_batches`: what was played in a policy's slots but must not train its actor.
    # These are the trajectories of guests, and the policy's own if it is frozen.
    critic_only: dict[str, list[Fragment]] = dataclasses.field(default_factory=dict)

    @property
    def agent_steps(self) -> int:
        """The number of decisions in `fragments`."""
        return sum(fragment.agent_steps for fragment in self.fragments.values())

    def select(self, policies: Sequence[str]) -> "TrainBatch":
        """Return the part that belongs to these policies."""
        return TrainBatch(
            {name: self.fragments[name] for name in policies if name in self.fragments},
            {name: self.critic_only[name] for name in policies if name in self.critic_only},
        )


def join(fragments: Sequence[Fragment]) -> Fragment:
    memories = [fragment.memories for fragment in fragments if fragment.memories is not None]
    return Fragment(
        inputs=concatenate([fragment.inputs for fragment in fragments]),
        steps=concatenate([fragment.steps for fragment in fragments]),
        sequences=concatenate([fragment.sequences for fragment in fragments]),
        memories=np.concatenate(memories) if memories else None,
        chunk_length=fragments[0].chunk_length,
    )


def concatenate(tables: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def take(table: Arrays, rows: np.ndarray | list[int]) -> Arrays:
    return {name: column[rows] for name, column in table.items()}


def _positions(counts: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 1, 0, 1, 2]"""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _members(counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The indices of the chosen groups' members, where groups of `counts` lie end to end."""
    starts = counts.cumsum() - counts
    return np.repeat(starts[groups], counts[groups]) + _positions(counts[groups])
