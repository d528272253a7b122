"""Chooses actions for many agents in one forward pass. Training and saved policies share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.policy.description import AGENT_INDEX, MASK_PENALTY, PREVIOUS_ACTION, PolicyDescription
from harness.policy.distributions.numpy_form import log_prob, sample
from harness.policy.forward import CompiledForward, TorchForward
from harness.policy.network import PolicyNetwork
from harness.policy.onnx.actor import MEMORY
from harness.policy.spaces import ActionCodec, stack_observations
from harness.store.formats import Arrays


@dataclass(slots=True)
class AgentState:
    """What a policy carries from one of an agent's decisions to the next."""

    index: int
    prev_action: np.ndarray
    memory: np.ndarray | None


@dataclass(slots=True)
class PolicyOutput:
    actions: np.ndarray  # [agents, ActionCodec.width]
    logits: np.ndarray  # [agents, ActionCodec.logit_count]
    # What was drawn from the logits, if the actions have been squashed since.
    drawn: np.ndarray | None = None


class Actor:
    def __init__(self, description: PolicyDescription, network: PolicyNetwork, seed: int | None):
        self.description = description
        self.network = network.eval()
        self.memory_size = network.memory_size
        # The share of a greedy policy's choices that are made at random, while it trains.
        self.exploration = 0.0
        self.codec = description.codec()
        has_own_code = description.network.encoder is not None
        self.forward = (
            TorchForward(network) if has_own_code else CompiledForward(description, network)
        )
        self._rng = np.random.default_rng(seed)
        self._indices = {agent: index for index, agent in enumerate(description.agents)}

    def initial_state(self, agent: object) -> AgentState:
        no_action = np.zeros(self.codec.width, np.float32)
        no_action[: len(self.codec.branches)] = -1
        size = self.memory_size
        memory = np.zeros(size, np.float32) if size else None
        return AgentState(self._indices.get(str(agent), len(self._indices)), no_action, memory)

    def inputs(self, observations: Sequence[Any], states: Sequence[AgentState]) -> Arrays:
        inputs = stack_observations(self.description.observations, observations)
        if self.description.network.agent_id:
            inputs[AGENT_INDEX] = np.array([state.index for state in states], np.int64)
        if self.description.network.previous_action:
            inputs[PREVIOUS_ACTION] = np.array([state.prev_action for state in states])
        return inputs

    def compute_actions(
        self, inputs: Arrays, states: Sequence[AgentState], greedy: bool = False
    ) -> PolicyOutput:
        """Also moves each mind on by one decision."""
        if self.memory_size:
            logits, memory = self.forward({**inputs, MEMORY: np.array([m.memory for m in states])})
            for state, row in zip(states, memory, strict=True):
                state.memory = row
        else:
            (logits,) = self.forward(inputs)
        decisions = self.choose(logits, greedy)
        if self.exploration and not greedy:
            at_random = sample(uniform_logits(self.description, inputs), self.codec, self._rng)
            explores = self._rng.random(decisions.actions.shape) < self.exploration
            decisions.actions[explores] = at_random[explores]
        if self.description.network.previous_action:
            for state, row in zip(states, decisions.actions, strict=True):
                state.prev_action = row
        return decisions

    def choose(self, logits: np.ndarray, greedy: bool) -> PolicyOutput:
        style, branches = self.description.style, len(self.codec.branches)
        rng = None if greedy or style == "greedy" else self._rng
        decisions = PolicyOutput(sample(logits, self.codec, rng), logits)
        if style == "squashed":
            decisions.drawn = decisions.actions.copy()
            decisions.actions[:, branches:] = np.tanh(decisions.actions[:, branches:])
        return decisions


def uniform_logits(description: PolicyDescription, inputs: Arrays) -> np.ndarray:
    """Those of a policy that has no preference among the allowed choices."""
    codec, rows = description.codec(), len(next(iter(inputs.values())))
    logits = np.zeros((rows, codec.logit_count), np.float32)
    if mask := description.mask:
        logits[:, : mask.size] -= MASK_PENALTY * (inputs[mask.name] == 0)
    return logits


def log_probs(output: PolicyOutput, codec: ActionCodec) -> np.ndarray:
    """Return each action's log-probability [agents]. A squashed one's is that before tanh."""
    return log_prob(output.logits, output.actions if output.drawn is None else output.drawn, codec)
