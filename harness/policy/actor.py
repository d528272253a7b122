"""Chooses actions for many agents in one forward pass. Training and saved policies share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.policy.description import (
    AGENT_INDEX,
    MASK_PENALTY,
    PREVIOUS_ACTION,
    RNN_STATE,
    TEAM,
    PolicyDescription,
)
from harness.policy.distributions.numpy_form import log_prob, sample
from harness.policy.forward import Forward, default_forward
from harness.policy.network import PolicyNetwork
from harness.policy.spaces import ActionCodec, Observation, stack_observations
from harness.store.formats import Arrays


@dataclass(slots=True)
class AgentState:
    """What a policy carries from one of an agent's decisions to the next."""

    # The agent's index in `PolicyDescription.agents`.
    index: int
    # [ActionCodec.width]. Before the first decision, its discrete branches are -1.
    prev_action: np.ndarray
    # [PolicyNetwork.rnn_state_size], or None without an LSTM.
    rnn_state: np.ndarray | None
    # A number that it shares with its teammates in this episode.
    team: int = 0
    # The instance of a user's scripted policy that plays it.
    script: Any = None


@dataclass(slots=True)
class PolicyOutput:
    """The actions of one forward pass, and the logits that they were drawn from."""

    actions: np.ndarray  # [agents, ActionCodec.width]
    logits: np.ndarray  # [agents, ActionCodec.logit_count]
    # What was drawn from the logits, if the actions have been squashed since.
    drawn: np.ndarray | None = None
    # As in `NetworkOutput`.
    rnn_state: np.ndarray | None = None
    values: np.ndarray | None = None

    def of_rows(self, rows: slice | list[int]) -> "PolicyOutput":
        """Return the actions of these rows, with what they were drawn from."""
        drawn = None if self.drawn is None else self.drawn[rows]
        return PolicyOutput(self.actions[rows], self.logits[rows], drawn)


class Actor:
    """Computes actions with a network's present weights, and keeps its random generator."""

    def __init__(
        self,
        description: PolicyDescription,
        network: PolicyNetwork,
        seed: int | None,
        forward: Forward | None = None,
    ) -> None:
        self.description = description
        self.network = network.eval()
        self.rnn_state_size = network.rnn_state_size
        # Epsilon: the share of a greedy policy's actions that are random, while it trains.
        self.exploration = 0.0
        self.codec = description.codec()
        self.input_names = description.input_names
        self.forward = forward or default_forward(network)
        self.gives_values = self.forward.with_values
        self.rng = np.random.default_rng(seed)
        self._indices = {agent: index for index, agent in enumerate(description.agents)}

    def initial_state(self, agent: object) -> AgentState:
        """Return the state with which the agent that has this id begins an episode."""
        no_action = np.zeros(self.codec.width, np.float32)
        no_action[: len(self.codec.branches)] = -1
        size = self.rnn_state_size
        rnn_state = np.zeros(size, np.float32) if size else None
        return AgentState(self._indices.get(str(agent), len(self._indices)), no_action, rnn_state)

    def inputs(self, observations: Sequence[Observation], states: Sequence[AgentState]) -> Arrays:
        """Return the network's inputs by name, each [agents, ...], without the LSTM's state."""
        inputs = stack_observations(self.description.observations, observations)
        if self.description.network.agent_id:
            inputs[AGENT_INDEX] = np.array([state.index for state in states], np.int64)
        if self.description.network.previous_action:
            inputs[PREVIOUS_ACTION] = np.array([state.prev_action for state in states])
        if self.description.traits.has_messages:
            inputs[TEAM] = np.array([state.team for state in states], np.int64)
        return inputs

    def compute_actions(
        self, inputs: Arrays, states: Sequence[AgentState], greedy: bool = False
    ) -> PolicyOutput:
        """Return an action for each row of `inputs`, and advance `states` by one decision."""
        if self.rnn_state_size:
            inputs = {**inputs, RNN_STATE: np.array([state.rnn_state for state in states])}
        output = self.act(inputs, greedy)
        if output.rnn_state is not None:
            for state, row in zip(states, output.rnn_state, strict=True):
                state.rnn_state = row
        if self.description.network.previous_action:
            for state, row in zip(states, output.actions, strict=True):
                state.prev_action = row
        return output

    def act(self, inputs: Arrays, greedy: bool) -> PolicyOutput:
        """Return an action for each row of `inputs`, which include any LSTM's state."""
        logits, rnn_state, values = self.forward(inputs)
        output = self.choose(logits, greedy)
        output.rnn_state = rnn_state
        output.values = values
        if self.exploration and not greedy:
            at_random = sample(uniform_logits(self.description, inputs), self.codec, self.rng)
            explores = self.rng.random(output.actions.shape) < self.exploration
            output.actions[explores] = at_random[explores]
        return output

    def choose(self, logits: np.ndarray, greedy: bool) -> PolicyOutput:
        """Return actions for `logits` [agents, logit_count], as the policy's style takes them."""
        style = self.description.style
        rng = None if greedy or style == "greedy" else self.rng
        output = PolicyOutput(sample(logits, self.codec, rng), logits)
        if style == "squashed":
            branches = len(self.codec.branches)
            output.drawn = output.actions.copy()
            output.actions[:, branches:] = np.tanh(output.actions[:, branches:])
        return output


def uniform_logits(description: PolicyDescription, inputs: Arrays) -> np.ndarray:
    """Return logits [agents, logit_count] that prefer none of the actions that are allowed."""
    rows = len(next(iter(inputs.values())))
    logits = np.zeros((rows, description.codec().logit_count), np.float32)
    if mask := description.mask:
        logits[:, : mask.size] -= MASK_PENALTY * (inputs[mask.name] == 0)
    return logits


def log_probs(output: PolicyOutput, codec: ActionCodec) -> np.ndarray:
    """Return each action's log-probability [agents]. A squashed one's is that after tanh."""
    if output.drawn is None:
        return log_prob(output.logits, output.actions, codec)
    drawn = output.drawn[:, len(codec.branches) :]
    # log(1 − tanh²), in a form that does not round to log 0.
    log_slopes = 2 * (np.log(np.float32(2)) - drawn - np.logaddexp(0, -2 * drawn))
    return np.asarray(log_prob(output.logits, output.drawn, codec) - log_slopes.sum(1))
