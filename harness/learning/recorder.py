"""Acts for one policy's agents and keeps what they saw and did, in arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.learning.fragment import Fragment, concatenate, take
from harness.policy.actor import Actor, Decisions, Mind
from harness.policy.scripted import ScriptedActor
from harness.store.formats import Arrays


@dataclass(slots=True, eq=False)
class Track:
    """One agent's decisions since the last fragment, as rows of its policy's table."""

    recorder: "Recorder"
    mind: Mind
    episode: int
    group: int
    # Its place in the order in which agents joined the episode.
    number: int
    rows: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    memories: list[Any] = field(default_factory=list)
    # Before its latest decision, in case that has to wait for the next fragment.
    last_memory: Any = None


@dataclass(frozen=True, slots=True)
class _Sequence:
    track: Track
    rows: list[int]
    rewards: list[float]
    memories: list[Any]
    terminated: bool
    is_open: bool
    # When it was closed. Its last row may be an older one that stands in for an observation.
    end_tick: int | None


class Recorder:
    """Each forward pass adds one block of rows to a table. `take` sorts them into sequences."""

    def __init__(
        self, actor: Actor | ScriptedActor, greedy: bool = False, keeps_all: bool = False
    ) -> None:
        """With `keeps_all`, even an agent that was only seen has a sequence, for a critic."""
        self.actor = actor
        self._fewest_rows = 1 if keeps_all else 2
        self._greedy = greedy
        self.weight_version = 0
        self._chunk_length = actor.description.network.sequence_length
        self._inputs: list[Arrays] = []
        self._steps: list[Arrays] = []
        self._size = 0
        self._sequences: list[_Sequence] = []

    def decide(
        self, tracks: Sequence[Track], observations: Sequence[Any], ticks: Sequence[int]
    ) -> Decisions:
        minds = [track.mind for track in tracks]
        inputs = self.actor.inputs(observations, minds)
        for row, track in enumerate(tracks, self._size):
            self._extend(track, row)
        decisions = self.actor.decide(inputs, minds, self._greedy)
        self._add(inputs, decisions, ticks)
        return decisions

    def close(
        self, track: Track, observation: Any, tick: int, terminated: bool, is_open: bool = False
    ) -> None:
        """Ends the track's sequence. Without an observation, the last one stands in for it."""
        if not track.rows and (observation is None or self._fewest_rows > 1):
            return
        if observation is None:
            self._extend(track, track.rows[-1])
        else:
            inputs, codec = self.actor.inputs([observation], [track.mind]), self.actor.codec
            self._extend(track, self._size)
            widths = (codec.width, sum(codec.branches) + 2 * codec.numbers)
            actions, logits = (np.zeros((1, width), np.float32) for width in widths)
            self._add(inputs, Decisions(actions, np.zeros(1, np.float32), logits), [tick])
        self._store(track, terminated, is_open, tick)

    def discard(self, episode: int) -> None:
        self._sequences = [kept for kept in self._sequences if kept.track.episode != episode]

    def take(self, undecided: Sequence[Track]) -> Fragment | None:
        """The closed sequences, and those of `undecided`: agents with no new observation yet.

        The reward of such an agent's last decision may still grow. So that decision only serves
        for bootstrapping here, and starts the agent's sequence in the next fragment.
        """
        if not self._size:
            return None
        inputs, steps = concatenate(self._inputs), concatenate(self._steps)
        undecided = [track for track in undecided if track.rows]
        carried = [track.rows[-1] for track in undecided]
        for row, track in enumerate(undecided):
            reward = track.rewards[-1]
            self._store(track, terminated=False, is_open=True)
            track.rows, track.rewards, track.memories = [row], [reward], [track.last_memory]
        self._inputs, self._steps = [take(inputs, carried)], [take(steps, carried)]
        self._size = len(carried)
        sequences, self._sequences = self._sequences, []
        return self._fragment(sequences, inputs, steps) if sequences else None

    def _extend(self, track: Track, row: int) -> None:
        track.last_memory = track.mind.memory
        if len(track.rows) % self._chunk_length == 0:
            track.memories.append(track.last_memory)
        track.rows.append(row)
        track.rewards.append(0.0)

    def _add(self, inputs: Arrays, decisions: Decisions, ticks: Sequence[int]) -> None:
        self._inputs.append(inputs)
        self._steps.append(
            {
                "action": decisions.actions,
                "log_prob": decisions.log_probs,
                "logits": decisions.logits,
                "tick": np.array(ticks, np.int32),
                "weight_version": np.array([self.weight_version] * len(ticks), np.int32),
            }
        )
        self._size += len(ticks)

    def _store(
        self, track: Track, terminated: bool, is_open: bool, tick: int | None = None
    ) -> None:
        if len(track.rows) >= self._fewest_rows:
            rewards = [*track.rewards[:-1], 0.0]
            self._sequences.append(
                _Sequence(track, track.rows, rewards, track.memories, terminated, is_open, tick)
            )
        track.rows, track.rewards, track.memories = [], [], []

    def _fragment(self, sequences: list[_Sequence], inputs: Arrays, steps: Arrays) -> Fragment:
        rows = np.concatenate([sequence.rows for sequence in sequences])
        rewards = np.concatenate([sequence.rewards for sequence in sequences], dtype=np.float32)
        memories = [memory for sequence in sequences for memory in sequence.memories]
        steps, end = take(steps, rows), -1
        for sequence in sequences:
            end += len(sequence.rows)
            if sequence.end_tick is not None:
                steps["tick"][end] = sequence.end_tick
        return Fragment(
            inputs=take(inputs, rows),
            steps={**steps, "reward": rewards},
            sequences={
                "length": np.array([len(sequence.rows) - 1 for sequence in sequences]),
                "terminated": np.array([sequence.terminated for sequence in sequences]),
                "is_open": np.array([sequence.is_open for sequence in sequences]),
                "track": np.array([sequence.track.number for sequence in sequences]),
                "episode": np.array([sequence.track.episode for sequence in sequences]),
                "agent": np.array([sequence.track.mind.index for sequence in sequences]),
                "group": np.array([sequence.track.group for sequence in sequences]),
            },
            memories=np.array(memories) if self.actor.memory_size else None,
            chunk_length=self._chunk_length,
        )
