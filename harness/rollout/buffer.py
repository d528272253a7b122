"""Computes one policy's actions, and records its agents' trajectories in arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.data.trajectories import Fragment, concatenate, take
from harness.policy.actor import Actor, AgentState, PolicyOutput, log_probs
from harness.policy.scripted import ScriptedActor
from harness.policy.spaces import Observation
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
    episode_id: int
    episode_seed: int
    # The index of the agent's team.
    group: int
    # The agent's place in the order in which agents joined the episode.
    number: int
    global_state: GlobalState
    # One entry for each decision. `global_states` stays empty unless the buffer keeps them.
    rows: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    global_states: list[np.ndarray] = field(default_factory=list)
    # The LSTM's state before each chunk of rows.
    rnn_states: list[np.ndarray | None] = field(default_factory=list)
    # The state before the latest decision, in case that has to wait for the next fragment.
    last_rnn_state: np.ndarray | None = None


@dataclass(frozen=True, slots=True)
class _Sequence:
    """The part of a trajectory that goes into the next fragment."""

    trajectory: AgentTrajectory
    rows: list[int]
    rewards: list[float]
    global_states: list[np.ndarray]
    rnn_states: list[np.ndarray | None]
    terminated: bool
    is_open: bool
    # The tick at which it was closed. Its last row may repeat an older observation.
    end_tick: int | None


class RolloutBuffer:
    """An actor, with a table to which each forward pass adds one block of rows.

    `take` sorts the rows into a fragment's sequences.
    """

    def __init__(
        self,
        actor: Actor | ScriptedActor,
        greedy: bool = False,
        keeps_all: bool = False,
        keeps_global_state: bool = False,
    ) -> None:
        """With `keeps_all`, an agent that never acted has a sequence too, for a team's critic."""
        self.actor = actor
        self.is_greedy = greedy
        self.weight_version = 0
        self._min_rows = 1 if keeps_all else 2
        self._keeps_global_state = keeps_global_state
        self._chunk_length = actor.description.network.sequence_length
        # By block.
        self._inputs: list[Arrays] = []
        self._outputs: list[PolicyOutput] = []
        # By row.
        self._ticks: list[int] = []
        self._versions: list[int] = []
        self._sequences: list[_Sequence] = []

    def compute_actions(
        self,
        trajectories: Sequence[AgentTrajectory],
        observations: Sequence[Observation],
        ticks: Sequence[int],
    ) -> PolicyOutput:
        """Return an action for each observation, and add a row to each agent's trajectory."""
        states = [trajectory.state for trajectory in trajectories]
        inputs = self.actor.inputs(observations, states)
        self._extend(trajectories, len(self._ticks))  # Before acting moves the LSTM's state on.
        output = self.actor.compute_actions(inputs, states, self.is_greedy)
        self._add_block(inputs, output, ticks)
        return output

    def record(
        self,
        trajectories: Sequence[AgentTrajectory],
        inputs: Arrays,
        output: PolicyOutput,
        ticks: Sequence[int],
    ) -> None:
        """Add rows for actions that were computed elsewhere. The policy must have no LSTM."""
        self._extend(trajectories, len(self._ticks))
        self._add_block(inputs, output, ticks)

    def close(
        self,
        trajectory: AgentTrajectory,
        observation: Observation | None,
        tick: int,
        terminated: bool,
        is_open: bool = False,
    ) -> None:
        """End the trajectory's sequence with a bootstrap row.

        Without an observation, that row repeats the last one. `is_open` means that the agent plays
        on, in a new sequence.
        """
        if not trajectory.rows and (observation is None or self._min_rows > 1):
            return
        if observation is None:
            self._extend([trajectory], trajectory.rows[-1])
        else:
            inputs = self.actor.inputs([observation], [trajectory.state])
            self._extend([trajectory], len(self._ticks))
            codec = self.actor.codec
            no_output = PolicyOutput(
                np.zeros((1, codec.width), np.float32), np.zeros((1, codec.logit_count), np.float32)
            )
            self._add_block(inputs, no_output, [tick])
        self._end_sequence(trajectory, terminated, is_open, tick)

    def discard(self, episode_id: int) -> None:
        """Drop one episode's closed sequences."""
        self._sequences = [s for s in self._sequences if s.trajectory.episode_id != episode_id]

    def take(self, undecided: Sequence[AgentTrajectory]) -> Fragment | None:
        """Return the closed sequences and those of `undecided`, or None if there are none.

        The `undecided` agents have acted but have no new observation yet, so the reward of their
        last decision may still grow. That decision only serves for bootstrapping here, and starts
        the agent's sequence in the next fragment.
        """
        if not self._ticks:
            return None
        output = PolicyOutput(
            np.concatenate([each.actions for each in self._outputs]),
            np.concatenate([each.logits for each in self._outputs]),
        )
        if self.actor.description.style == "squashed":
            drawn = [each.actions if each.drawn is None else each.drawn for each in self._outputs]
            output.drawn = np.concatenate(drawn)
        inputs = concatenate(self._inputs)
        steps = {
            "action": output.actions,
            "logits": output.logits,
            "log_prob": log_probs(output, self.actor.codec),
            "tick": np.array(self._ticks, np.int32),
            "weight_version": np.array(self._versions, np.int32),
        }
        undecided = [trajectory for trajectory in undecided if trajectory.rows]
        carried = [trajectory.rows[-1] for trajectory in undecided]
        for row, trajectory in enumerate(undecided):
            self._carry_over(trajectory, row)
        self._inputs = [take(inputs, carried)]
        self._outputs = [output.of_rows(carried)]
        self._ticks = [self._ticks[row] for row in carried]
        self._versions = [self._versions[row] for row in carried]
        sequences = self._sequences
        self._sequences = []
        return self._fragment(sequences, inputs, steps) if sequences else None

    def save(self) -> Any:
        """Return the actor's generator, and the rows that the last `take` has carried over."""
        rows = None
        if self._ticks:
            (inputs,), (output,) = self._inputs, self._outputs
            chosen = output.actions, output.logits, output.drawn
            rows = inputs, chosen, list(self._ticks), list(self._versions)
        return self.actor.rng and self.actor.rng.bit_generator.state, rows

    def restore(self, saved: Any) -> None:
        """Go on from a result of `save`."""
        generator, rows = saved
        if self.actor.rng is not None:
            self.actor.rng.bit_generator.state = generator
        if rows:
            inputs, chosen, self._ticks, self._versions = rows
            self._inputs, self._outputs = [inputs], [PolicyOutput(*chosen)]

    def _extend(self, trajectories: Sequence[AgentTrajectory], first_row: int) -> None:
        """Give each trajectory one more row, numbered from `first_row` on."""
        if self.actor.rnn_state_size:
            for trajectory in trajectories:
                trajectory.last_rnn_state = trajectory.state.rnn_state
                if len(trajectory.rows) % self._chunk_length == 0:
                    trajectory.rnn_states.append(trajectory.last_rnn_state)
        if self._keeps_global_state:
            for trajectory in trajectories:
                assert trajectory.global_state.value is not None, "The adapter set no global state."
                trajectory.global_states.append(trajectory.global_state.value)
        for row, trajectory in enumerate(trajectories, first_row):
            trajectory.rows.append(row)
            trajectory.rewards.append(0.0)

    def _add_block(self, inputs: Arrays, output: PolicyOutput, ticks: Sequence[int]) -> None:
        self._inputs.append(inputs)
        self._outputs.append(output)
        self._ticks += ticks
        self._versions += [self.weight_version] * len(ticks)

    def _carry_over(self, trajectory: AgentTrajectory, row: int) -> None:
        """End the sequence at its last decision, which becomes `row` of the next table."""
        rewards = trajectory.rewards[-1:]
        global_states = trajectory.global_states[-1:]
        self._end_sequence(trajectory, terminated=False, is_open=True)
        trajectory.rows = [row]
        trajectory.rewards = rewards
        trajectory.global_states = global_states
        trajectory.rnn_states = [trajectory.last_rnn_state]

    def _end_sequence(
        self, trajectory: AgentTrajectory, terminated: bool, is_open: bool, tick: int | None = None
    ) -> None:
        """Move the trajectory's rows into a sequence for the next fragment, if it has enough."""
        if len(trajectory.rows) >= self._min_rows:
            self._sequences.append(
                _Sequence(
                    trajectory,
                    trajectory.rows,
                    [*trajectory.rewards[:-1], 0.0],
                    trajectory.global_states,
                    trajectory.rnn_states,
                    terminated,
                    is_open,
                    tick,
                )
            )
        trajectory.rows = []
        trajectory.rewards = []
        trajectory.global_states = []
        trajectory.rnn_states = []

    def _fragment(self, sequences: list[_Sequence], inputs: Arrays, steps: Arrays) -> Fragment:
        """Return the table's rows in the order of these sequences."""
        rows = np.concatenate([sequence.rows for sequence in sequences])
        steps = take(steps, rows)
        steps["reward"] = np.concatenate([each.rewards for each in sequences], dtype=np.float32)
        if self._keeps_global_state:
            steps["global_state"] = np.array(
                [state for sequence in sequences for state in sequence.global_states]
            )
        last_row = -1
        for sequence in sequences:
            last_row += len(sequence.rows)
            if sequence.end_tick is not None:
                steps["tick"][last_row] = sequence.end_tick
        rnn_states = [state for sequence in sequences for state in sequence.rnn_states]
        return Fragment(
            inputs=take(inputs, rows),
            steps=steps,
            sequences={
                "length": np.array([len(sequence.rows) - 1 for sequence in sequences]),
                "terminated": np.array([sequence.terminated for sequence in sequences]),
                "is_open": np.array([sequence.is_open for sequence in sequences]),
                "track": np.array([sequence.trajectory.number for sequence in sequences]),
                "episode": np.array([each.trajectory.episode_seed for each in sequences]),
                "episode_id": np.array([each.trajectory.episode_id for each in sequences]),
                "agent": np.array([sequence.trajectory.state.index for sequence in sequences]),
                "group": np.array([sequence.trajectory.group for sequence in sequences]),
            },
            memories=np.array(rnn_states) if self.actor.rnn_state_size else None,
            chunk_length=self._chunk_length,
        )
