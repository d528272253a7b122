"""One policy's experience as arrays: what a rollout holds, and what learners train on."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.policy.description import PolicyDescription
from harness.policy.tiles import TiledImages
from harness.store.formats import Arrays


@dataclass(frozen=True)
class Fragment:
    """One policy's experience, as sequences that lie one after another.

    A sequence is one agent's decisions in time order. With T decisions it has T + 1 rows. The last
    row holds the observation that came after them, for bootstrapping, and is never trained on.

    With `RunPath.device_samples`, the inputs, the memories and the actor's outputs are tensors.
    """

    # By row: the network's inputs. Images may be `TiledImages`, but only if no callback sees them.
    inputs: Arrays
    # By row: `action`, `logits`, `log_prob` (for policy gradients), `weight_version`, `tick` (the
    # env step in the episode) and `reward` (shaped; all that came before the next decision).
    # Acting may add the critic's `value`, which spares the learner a pass.
    # With a `Plan.global_state_shape` also `global_state`: uint8 pixels, or else float32.
    # On a learner, also a `signal_column` for each intrinsic reward that has its own discount.
    steps: Arrays
    # By sequence: `length` (T), `terminated`, `is_open` (the agent plays on), `episode_id`,
    # `episode` (its seed), `track` (its place in the order of joining), `agent` (its index) and
    # `group` (its team's). Rows with the same episode id, group and tick were seen together.
    sequences: Arrays
    # [chunks, state size]: the LSTM's state before each `chunk_length` rows of a sequence. None
    # without an LSTM.
    memories: np.ndarray | None
    chunk_length: int

    def to_data(self) -> dict[str, Any]:
        """Return it as plain data, which shares its arrays."""
        inputs = {n: vars(v) if isinstance(v, TiledImages) else v for n, v in self.inputs.items()}
        return {**vars(self), "inputs": inputs}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Fragment":
        """Return the fragment that `to_data` gave this for."""
        given = data["inputs"].items()
        inputs = {n: TiledImages(**v) if isinstance(v, dict) else v for n, v in given}
        return cls(**{**data, "inputs": inputs})

    def on_host(self) -> "Fragment":
        """Return it with NumPy's arrays in place of any tensors."""
        return dataclasses.replace(
            self,
            inputs={name: to_numpy(each) for name, each in self.inputs.items()},
            steps={name: to_numpy(each) for name, each in self.steps.items()},
            memories=to_numpy(self.memories),
        )

    @property
    def agent_steps(self) -> int:
        """The number of decisions."""
        return int(self.sequences["length"].sum())

    @property
    def row_counts(self) -> np.ndarray:
        """The number of rows in each sequence [sequences], with its bootstrap row."""
        return self.sequences["length"] + 1

    @property
    def chunk_counts(self) -> np.ndarray:
        """The number of chunks that each sequence is cut into for an LSTM [sequences]."""
        return -(-self.row_counts // self.chunk_length)

    def is_decision(self) -> np.ndarray:
        """Return a mask [rows] that is false for the bootstrap rows."""
        mask = np.ones(self.row_counts.sum(), bool)
        mask[self.row_counts.cumsum() - 1] = False
        return mask

    def by_row(self, key: str) -> np.ndarray:
        """Return a column of `sequences` with each value repeated for its sequence's rows."""
        return np.repeat(self.sequences[key], self.row_counts)

    def team_steps(self) -> np.ndarray:
        """Return a number [rows] that is shared by the decisions that teammates made together.

        The bootstrap rows of one team and tick share another.
        """
        keys = self.by_row("episode_id"), self.by_row("group"), self.steps["tick"]
        return labels(*keys, self.is_decision())

    def chunk_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each chunk's rows, and a mask that is false for padding.

        Both are [chunks, chunk_length]. Padding repeats the sequence's last row.
        """
        ends = self.row_counts.cumsum()
        starts = np.repeat(ends - self.row_counts, self.chunk_counts)
        starts += positions(self.chunk_counts) * self.chunk_length
        rows = starts[:, None] + np.arange(self.chunk_length)
        last = np.repeat(ends - 1, self.chunk_counts)[:, None]
        return np.minimum(rows, last), rows <= last

    def with_shown(self, description: PolicyDescription) -> "Fragment":
        """Return it with 0 as the input for all that a policy is shown, and its player was not."""
        shape = self.row_counts.sum(), 1
        added = {part.name: np.zeros(shape, np.float32) for part in description.shown}
        return dataclasses.replace(self, inputs=added | self.inputs)

    def select(self, sequences: np.ndarray) -> "Fragment":
        """Return a fragment with the sequences that have these indices."""
        rows = _item_indices(self.row_counts, sequences)
        chunks = _item_indices(self.chunk_counts, sequences)
        return dataclasses.replace(
            self,
            inputs=take(self.inputs, rows),
            steps=take(self.steps, rows),
            sequences=take(self.sequences, sequences),
            memories=None if self.memories is None else self.memories[chunks],
        )


@dataclass(frozen=True)
class TrainBatch:
    """The experience of one update, by policy."""

    # What each policy is trained on.
    fragments: dict[str, Fragment]
    # With `Spec.shares_rows`: what was played in a policy's slots but must not train its actor.
    # These are the trajectories of guests, and those of the policy itself if it is frozen.
    critic_only: dict[str, list[Fragment]] = dataclasses.field(default_factory=dict)
    # With `Spec.aligns_all_agents`: all that was played in each policy's slots, whichever part of
    # the update this batch is.
    everyone: dict[str, list[Fragment]] | None = None

    @property
    def agent_steps(self) -> int:
        """The number of decisions in `fragments`."""
        return sum(fragment.agent_steps for fragment in self.fragments.values())

    def select(self, policies: Sequence[str]) -> "TrainBatch":
        """Return the part that belongs to these policies."""
        return TrainBatch(
            {name: self.fragments[name] for name in policies if name in self.fragments},
            {name: self.critic_only[name] for name in policies if name in self.critic_only},
            self.everyone,
        )

    def by_policy(self) -> dict[str, list[Fragment]]:
        """Return `fragments` and `critic_only` together."""
        found = {name: [fragment] for name, fragment in self.fragments.items()}
        for name, fragments in self.critic_only.items():
            found[name] = [*found.get(name, ()), *fragments]
        return found


def signal_column(label: str) -> str:
    """Return the key in `Fragment.steps` of an intrinsic reward that has its own discount."""
    return f"reward/{label}"


def join(fragments: Sequence[Fragment]) -> Fragment:
    """Return one fragment with the sequences of all these, in order."""
    if len(fragments) == 1:
        return fragments[0]
    memories = [fragment.memories for fragment in fragments if fragment.memories is not None]
    return Fragment(
        inputs=concatenate([fragment.inputs for fragment in fragments]),
        steps=concatenate([fragment.steps for fragment in fragments]),
        sequences=concatenate([fragment.sequences for fragment in fragments]),
        memories=joined(memories) if memories else None,
        chunk_length=fragments[0].chunk_length,
    )


def concatenate(tables: Sequence[Arrays]) -> Arrays:
    """Return one table with the rows of all these. They must have the same columns."""
    return {name: joined([table[name] for table in tables]) for name in tables[0]}


def joined(columns: list[Any]) -> Any:
    """Return arrays, tensors or `TiledImages` as one, with the rows of all."""
    if _is_tensor(columns[0]):
        return sys.modules["torch"].cat(columns)
    if isinstance(columns[0], TiledImages):
        starts = np.cumsum([0, *(len(each.tiles) for each in columns)]).tolist()
        indices = [each.indices + start for each, start in zip(columns, starts, strict=False)]
        return TiledImages(joined(indices), joined([each.tiles for each in columns]))
    return np.concatenate(columns)


def take(table: Arrays, rows: np.ndarray | list[int]) -> Arrays:
    """Return a copy of these rows of each column."""
    return {name: column[rows] for name, column in table.items()}


def labels(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of these columns [rows] from 0, in their sorted order."""
    order = np.lexsort(columns[::-1])
    is_new = np.zeros(len(order), bool)
    for column in columns:
        is_new[1:] |= column[order[1:]] != column[order[:-1]]
    numbers = np.empty(len(order), np.int64)
    numbers[order] = is_new.cumsum()
    return numbers


def positions(counts: np.ndarray) -> np.ndarray:
    """Return each item's index within its group: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def to_numpy(values: Any) -> Any:
    """Return a tensor as an array, also within `TiledImages`, and anything else as it is."""
    if isinstance(values, TiledImages):
        return TiledImages(to_numpy(values.indices), to_numpy(values.tiles))
    return values.cpu().numpy() if _is_tensor(values) else values


def _is_tensor(values: Any) -> bool:
    """The driver loads this module too, and starts without torch."""
    return hasattr(values, "is_cuda")


def _item_indices(counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the indices of the chosen groups' items, where groups of `counts` lie end to end."""
    starts = counts.cumsum() - counts
    return np.repeat(starts[groups], counts[groups]) + positions(counts[groups])
