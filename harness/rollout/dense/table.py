"""Keeps a rollout's rows in the order of play, and sorts them into fragments at its end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.data.trajectories import Fragment, concatenate, positions
from harness.policy.actor import PolicyOutput, log_probs
from harness.policy.description import GLOBAL_STATE, RNN_STATE
from harness.policy.tiles import TiledImages
from harness.rollout.buffer import RolloutBuffer
from harness.rollout.dense.acting import Players
from harness.rollout.dense.episode import DenseEpisode
from harness.store.formats import Arrays


@dataclass(frozen=True, slots=True)
class Segment:
    """The steps that one episode has in one rollout."""

    episode: DenseEpisode
    # [steps + 1]: its frames in the table. The last is only for bootstrapping.
    frames: np.ndarray
    # The episode's steps before it.
    first_tick: int
    terminated: bool
    is_open: bool
    # The runner's env steps in this rollout when it was closed.
    env_steps: int


class Table:
    """Columns with a row for each player of each frame. A frame is one game at one time.

    Only the global state has a single row for each frame.
    """

    def __init__(self, players: int) -> None:
        self.players = players
        self._blocks: list[Arrays] = []
        self._frames = 0

    def add(self, block: Arrays) -> int:
        """Add the rows of some frames, which must not change later. Return the first's number."""
        first = self._frames
        self._blocks.append(block)
        self._frames += len(block["action"]) // self.players
        return first

    def take(self) -> Arrays:
        """Return the columns, each [frames × players, ...], and empty the table."""
        blocks = self._blocks
        self._blocks = []
        self._frames = 0
        return concatenate(blocks) if blocks else {}


def fragment_of(
    buffer: RolloutBuffer, segments: Sequence[Segment], columns: Arrays, players: Players
) -> Fragment:
    """Return the experience of the slots that this buffer's actor has filled in the segments."""
    slots = [segment.episode.slots[buffer] for segment in segments]
    sizes = [len(each) for each in slots]

    def by_sequence(values: Sequence[object]) -> np.ndarray:
        return np.repeat(np.array(values), sizes)

    def by_slot(name: str) -> np.ndarray:
        pairs = zip(segments, slots, strict=True)
        return np.concatenate([getattr(each.episode, name)[own] for each, own in pairs])

    def rows_of(name: str) -> Any:
        column = players.as_input(name, columns[name].take(rows, axis=0))
        return column.compacted() if isinstance(column, TiledImages) else column

    pairs = zip(segments, slots, strict=True)
    rows = np.concatenate(
        [(each.frames * players.count + own[:, None]).ravel() for each, own in pairs]
    )
    row_counts = by_sequence([len(each.frames) for each in segments])
    times = positions(row_counts)
    first_ticks = by_sequence([each.first_tick for each in segments])
    actor = buffer.actor
    steps = {name: columns[name][rows] for name in ("action", "reward", "weight_version")}
    steps["logits"] = columns["logits"].take(rows, axis=0)
    steps["log_prob"] = log_probs(PolicyOutput(steps["action"], steps["logits"]), actor.codec)
    if GLOBAL_STATE in columns:
        steps[GLOBAL_STATE] = columns[GLOBAL_STATE][rows // players.count]
    steps["tick"] = (times + first_ticks.repeat(row_counts)).astype(np.int32)
    if actor.gives_values:
        steps["value"] = columns["value"][rows]
    chunk_length = actor.description.network.sequence_length
    memories = None
    if actor.rnn_state_size:
        memories = columns[RNN_STATE][rows[times % chunk_length == 0], : actor.rnn_state_size]
    return Fragment(
        inputs={name: rows_of(name) for name in actor.input_names},
        steps=steps,
        sequences={
            "length": row_counts - 1,
            "terminated": by_sequence([each.terminated for each in segments]),
            "is_open": by_sequence([each.is_open for each in segments]),
            "track": np.concatenate(slots),
            "episode": by_sequence([each.episode.episode.seed for each in segments]),
            "episode_id": by_sequence([each.episode.episode.id for each in segments]),
            "agent": by_slot("agent_indices"),
            "group": by_slot("groups"),
        },
        memories=memories,
        chunk_length=chunk_length,
    )
