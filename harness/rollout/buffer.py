"""Acts for one policy's agents and keeps what they saw and did, in arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.data.trajectories import Fragment, concatenate, take
from harness.policy.actor import Actor, Decisions, Mind, log_probs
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
        self.is_greedy = greedy
        self.weight_version = 0
        self._chunk_length = actor.description.network.sequence_length
        self._inputs: list[Arrays] = []
        self._decisions: list[Decisions] = []
        # By row.
        self._ticks: list[int] = []
        self._versions: list[int] = []
        self._sequences: list[_Sequence] = []

    def decide(
        self, tracks: Sequence[Track], observations: Sequence[Any], ticks: Sequence[int]
    ) -> Decisions:
        minds = [track.mind for track in tracks]
        inputs = self.actor.inputs(observations, minds)
        self._extend(tracks, len(self._ticks))
        decisions = self.actor.decide(inputs, minds, self.is_greedy)
        self._add(inputs, decisions, ticks)
        return decisions

    def record(
        self, tracks: Sequence[Track], inputs: Arrays, decisions: Decisions, ticks: Sequence[int]
    ) -> None:
        """Decisions that were made elsewhere, for a policy without memory."""
        self._extend(tracks, len(self._ticks))
        self._add(inputs, decisions, ticks)

    def close(
        self, track: Track, observation: Any, tick: int, terminated: bool, is_open: bool = False
    ) -> None:
        """Ends the track's sequence. Without an observation, the last one stands in for it."""
        if not track.rows and (observation is None or self._fewest_rows > 1):
            return
        if observation is None:
            self._extend([track], track.rows[-1])
        else:
            inputs, codec = self.actor.inputs([observation], [track.mind]), self.actor.codec
            self._extend([track], len(self._ticks))
            blanks = (
                np.zeros((1, width), np.float32) for width in (codec.width, codec.logit_count)
            )
            self._add(inputs, Decisions(*blanks), [tick])
        self._store(track, terminated, is_open, tick)

    def discard(self, episode: int) -> None:
        self._sequences = [kept for kept in self._sequences if kept.track.episode != episode]

    def take(self, undecided: Sequence[Track]) -> Fragment | None:
        """The closed sequences, and those of `undecided`: agents with no new observation yet.

        The reward of such an agent's last decision may still grow. So that decision only serves
        for bootstrapping here, and starts the agent's sequence in the next fragment.
        """
        if not self._ticks:
            return None
        decisions = Decisions(
            np.concatenate([each.actions for each in self._decisions]),
            np.concatenate([each.logits for each in self._decisions]),
        )
        inputs = concatenate(self._inputs)
        steps = {
            "action": decisions.actions,
            "log_prob": log_probs(decisions, self.actor.codec),
            "tick": np.array(self._ticks, np.int32),
            "weight_version": np.array(self._versions, np.int32),
        }
        undecided = [track for track in undecided if track.rows]
        carried = [track.rows[-1] for track in undecided]
        for row, track in enumerate(undecided):
            reward = track.rewards[-1]
            self._store(track, terminated=False, is_open=True)
            track.rows, track.rewards, track.memories = [row], [reward], [track.last_memory]
        self._inputs = [take(inputs, carried)]
        self._decisions = [Decisions(decisions.actions[carried], decisions.logits[carried])]
        self._ticks = [self._ticks[row] for row in carried]
        self._versions = [self._versions[row] for row in carried]
        sequences, self._sequences = self._sequences, []
        return self._fragment(sequences, inputs, steps) if sequences else None

    def _extend(self, tracks: Sequence[Track], first_row: int) -> None:
        if self.actor.memory_size:
            for track in tracks:
                track.last_memory = track.mind.memory
                if len(track.rows) % self._chunk_length == 0:
                    track.memories.append(track.last_memory)
        for row, track in enumerate(tracks, first_row):
            track.rows.append(row)
            track.rewards.append(0.0)

    def _add(self, inputs: Arrays, decisions: Decisions, ticks: Sequence[int]) -> None:
        self._inputs.append(inputs)
        self._decisions.append(decisions)
        self._ticks += ticks
        self._versions += [self.weight_version] * len(ticks)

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
