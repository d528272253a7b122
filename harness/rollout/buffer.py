"""Acts for one policy's agents and keeps what they saw and did, in arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.data.trajectories import Fragment, concatenate, take
from harness.policy.actor import Actor, AgentState, PolicyOutput, log_probs
from harness.policy.scripted import ScriptedActor
from harness.store.formats import Arrays


@dataclass(slots=True)
class GlobalState:
    """An episode's present global state, which all its agents' trajectories read."""

    value: np.ndarray | None = None


@dataclass(slots=True, eq=False)
class AgentTrajectory:
    """One agent's decisions since the last fragment, as rows of its policy's table."""

    buffer: "RolloutBuffer"
    state: AgentState
    episode: int
    group: int
    # Its place in the order in which agents joined the episode.
    number: int
    global_state: GlobalState
    rows: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    memories: list[Any] = field(default_factory=list)
    global_states: list[np.ndarray] = field(default_factory=list)
    # Before its latest decision, in case that has to wait for the next fragment.
    last_memory: Any = None


@dataclass(frozen=True, slots=True)
class _Sequence:
    trajectory: AgentTrajectory
    rows: list[int]
    rewards: list[float]
    memories: list[Any]
    global_states: list[np.ndarray]
    terminated: bool
    is_open: bool
    # When it was closed. Its last row may be an older one that stands in for an observation.
    end_tick: int | None


class RolloutBuffer:
    """Each forward pass adds one block of rows to a table. `take` sorts them into sequences."""

    def __init__(
        self,
        actor: Actor | ScriptedActor,
        greedy: bool = False,
        keeps_all: bool = False,
        keeps_global_state: bool = False,
    ) -> None:
        """With `keeps_all`, even an agent that was only seen has a sequence, for a critic."""
        self.actor = actor
        self._fewest_rows = 1 if keeps_all else 2
        self._keeps_global_state = keeps_global_state
        self.is_greedy = greedy
        self.weight_version = 0
        self._chunk_length = actor.description.network.sequence_length
        self._inputs: list[Arrays] = []
        self._decisions: list[PolicyOutput] = []
        # By row.
        self._ticks: list[int] = []
        self._versions: list[int] = []
        self._sequences: list[_Sequence] = []

    def compute_actions(
        self,
        trajectories: Sequence[AgentTrajectory],
        observations: Sequence[Any],
        ticks: Sequence[int],
    ) -> PolicyOutput:
        states = [trajectory.state for trajectory in trajectories]
        inputs = self.actor.inputs(observations, states)
        self._extend(trajectories, len(self._ticks))
        decisions = self.actor.compute_actions(inputs, states, self.is_greedy)
        self._add(inputs, decisions, ticks)
        return decisions

    def record(
        self,
        trajectories: Sequence[AgentTrajectory],
        inputs: Arrays,
        decisions: PolicyOutput,
        ticks: Sequence[int],
    ) -> None:
        """Decisions that were made elsewhere, for a policy without memory."""
        self._extend(trajectories, len(self._ticks))
        self._add(inputs, decisions, ticks)

    def close(
        self,
        trajectory: AgentTrajectory,
        observation: Any,
        tick: int,
        terminated: bool,
        is_open: bool = False,
    ) -> None:
        """Ends the track's sequence. Without an observation, the last one stands in for it."""
        if not trajectory.rows and (observation is None or self._fewest_rows > 1):
            return
        if observation is None:
            self._extend([trajectory], trajectory.rows[-1])
        else:
            inputs, codec = self.actor.inputs([observation], [trajectory.state]), self.actor.codec
            self._extend([trajectory], len(self._ticks))
            blanks = (
                np.zeros((1, width), np.float32) for width in (codec.width, codec.logit_count)
            )
            self._add(inputs, PolicyOutput(*blanks), [tick])
        self._store(trajectory, terminated, is_open, tick)

    def discard(self, episode: int) -> None:
        self._sequences = [kept for kept in self._sequences if kept.trajectory.episode != episode]

    def take(self, undecided: Sequence[AgentTrajectory]) -> Fragment | None:
        """The closed sequences, and those of `undecided`: agents with no new observation yet.

        The reward of such an agent's last decision may still grow. So that decision only serves
        for bootstrapping here, and starts the agent's sequence in the next fragment.
        """
        if not self._ticks:
            return None
        decisions = PolicyOutput(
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
        undecided = [trajectory for trajectory in undecided if trajectory.rows]
        carried = [trajectory.rows[-1] for trajectory in undecided]
        for row, trajectory in enumerate(undecided):
            reward = trajectory.rewards[-1]
            global_states = trajectory.global_states[-1:]
            self._store(trajectory, terminated=False, is_open=True)
            trajectory.rows, trajectory.rewards, trajectory.memories = (
                [row],
                [reward],
                [trajectory.last_memory],
            )
            trajectory.global_states = global_states
        self._inputs = [take(inputs, carried)]
        self._decisions = [PolicyOutput(decisions.actions[carried], decisions.logits[carried])]
        self._ticks = [self._ticks[row] for row in carried]
        self._versions = [self._versions[row] for row in carried]
        sequences, self._sequences = self._sequences, []
        return self._fragment(sequences, inputs, steps) if sequences else None

    def _extend(self, trajectories: Sequence[AgentTrajectory], first_row: int) -> None:
        if self.actor.memory_size:
            for trajectory in trajectories:
                trajectory.last_memory = trajectory.state.memory
                if len(trajectory.rows) % self._chunk_length == 0:
                    trajectory.memories.append(trajectory.last_memory)
        if self._keeps_global_state:
            for trajectory in trajectories:
                assert trajectory.global_state.value is not None, "The adapter set no global state."
                trajectory.global_states.append(trajectory.global_state.value)
        for row, trajectory in enumerate(trajectories, first_row):
            trajectory.rows.append(row)
            trajectory.rewards.append(0.0)

    def _add(self, inputs: Arrays, decisions: PolicyOutput, ticks: Sequence[int]) -> None:
        self._inputs.append(inputs)
        self._decisions.append(decisions)
        self._ticks += ticks
        self._versions += [self.weight_version] * len(ticks)

    def _store(
        self, trajectory: AgentTrajectory, terminated: bool, is_open: bool, tick: int | None = None
    ) -> None:
        if len(trajectory.rows) >= self._fewest_rows:
            rewards = [*trajectory.rewards[:-1], 0.0]
            self._sequences.append(
                _Sequence(
                    trajectory,
                    trajectory.rows,
                    rewards,
                    trajectory.memories,
                    trajectory.global_states,
                    terminated,
                    is_open,
                    tick,
                )
            )
        trajectory.rows, trajectory.rewards, trajectory.memories = [], [], []
        trajectory.global_states = []

    def _fragment(self, sequences: list[_Sequence], inputs: Arrays, steps: Arrays) -> Fragment:
        rows = np.concatenate([sequence.rows for sequence in sequences])
        rewards = np.concatenate([sequence.rewards for sequence in sequences], dtype=np.float32)
        memories = [memory for sequence in sequences for memory in sequence.memories]
        steps, end = take(steps, rows), -1
        for sequence in sequences:
            end += len(sequence.rows)
            if sequence.end_tick is not None:
                steps["tick"][end] = sequence.end_tick
        if self._keeps_global_state:
            steps["global_state"] = np.array(
                [state for sequence in sequences for state in sequence.global_states]
            )
        return Fragment(
            inputs=take(inputs, rows),
            steps={**steps, "reward": rewards},
            sequences={
                "length": np.array([len(sequence.rows) - 1 for sequence in sequences]),
                "terminated": np.array([sequence.terminated for sequence in sequences]),
                "is_open": np.array([sequence.is_open for sequence in sequences]),
                "track": np.array([sequence.trajectory.number for sequence in sequences]),
                "episode": np.array([sequence.trajectory.episode for sequence in sequences]),
                "agent": np.array([sequence.trajectory.state.index for sequence in sequences]),
                "group": np.array([sequence.trajectory.group for sequence in sequences]),
            },
            memories=np.array(memories) if self.actor.memory_size else None,
            chunk_length=self._chunk_length,
        )
