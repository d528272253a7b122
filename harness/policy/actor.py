"""Chooses actions for many agents in one forward pass. Training and saved policies share it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch

from harness.policy.description import (
    AGENT_INDEX,
    MASK_PENALTY,
    PREVIOUS_ACTION,
    PREVIOUS_REWARD,
    RNN_STATE,
    TEAM,
    PolicyDescription,
    preference_inputs,
)
from harness.policy.distributions.sampling import draw_noise, sample
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.forward import Forward, TorchForward
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.preferences import Draw, draw_preferences
from harness.store.formats import Arrays

# int64: the input that says which of an actor's `members` plays a row.
MEMBER = "member"


class PolicyOutput(NamedTuple):
    """The actions of one forward pass, and what they were drawn from."""

    actions: np.ndarray  # [agents, ActionCodec.width]
    logits: np.ndarray  # [agents, ActionCodec.logit_count]
    # What was drawn from the logits, if the actions have been squashed since.
    drawn: np.ndarray | None = None
    # As in `NetworkOutput`.
    rnn_state: np.ndarray | None = None
    values: np.ndarray | None = None


class BaseActor(ABC):
    """Acts for any number of agents at once. It keeps no agent's state: that is in its inputs."""

    rnn_state_size = 0
    gives_values = False
    # Whether its continuous actions pass through tanh.
    is_squashed = False

    def __init__(self, description: PolicyDescription, seed: int | None) -> None:
        self.description = description
        self.codec = description.codec()
        self.rng = np.random.default_rng(seed)
        # The inputs that a fragment of its decisions has.
        self.input_names = [part.name for part in description.observations]
        # The social preferences that it is shown.
        self.preferences: dict[str, Draw] = {}
        # If it acts for several policies at once: the index of each, by its name.
        self.members: dict[str | None, int] = {}
        self._indices = {agent: index for index, agent in enumerate(description.agents)}

    def index_of(self, agent: object) -> int:
        """Return the index of the agent that has this id."""
        return self._indices.get(str(agent), len(self._indices))

    def first_state(self, agent: object, team: int = 0, seed: int = 0) -> Arrays:
        """Return the inputs besides its observation with which an agent begins, each [1, ...].

        `team` is a number that it shares with its teammates. `seed` is for the agent's own draws.
        """
        return {}

    @abstractmethod
    def act(self, inputs: Arrays) -> PolicyOutput:
        """Return an action for each row of `inputs`: the observations' parts, and the states."""


class Actor(BaseActor):
    """Computes actions with a network."""

    def __init__(
        self,
        network: PolicyNetwork,
        seed: int | None,
        forward: Forward | None = None,
        is_greedy: bool = False,
    ) -> None:
        super().__init__(network.description, seed)
        self.network = network.eval()
        self.forward = forward or TorchForward(network)
        self.is_greedy = is_greedy
        # Epsilon: the share of a greedy policy's actions that are random, while it trains.
        self.exploration = 0.0
        self.input_names = self.description.input_names
        self.preferences = self.description.preferences
        self.rnn_state_size = network.rnn_state_size
        self.gives_values = self.forward.with_values
        self.is_squashed = self.description.style == "squashed"

    def first_state(self, agent: object, team: int = 0, seed: int = 0) -> Arrays:
        offered = {
            AGENT_INDEX: (self.index_of(agent), np.int64),
            PREVIOUS_ACTION: (self.codec.no_action, np.float32),
            PREVIOUS_REWARD: ([0], np.float32),
            TEAM: (team, np.int64),
        }
        state = {
            n: np.array([v], dtype) for n, (v, dtype) in offered.items() if n in self.input_names
        }
        if self.preferences:
            state |= preference_inputs(draw_preferences(self.preferences, seed))
        if self.rnn_state_size:
            state[RNN_STATE] = np.zeros((1, self.rnn_state_size), np.float32)
        return state

    def act(self, inputs: Arrays) -> PolicyOutput:
        logits, rnn_state, values = self.forward(inputs)
        codec, rng = self.codec, self.rng
        is_greedy = self.is_greedy or self.description.style == "greedy"
        actions = sample(logits, codec, None if is_greedy else draw_noise(len(logits), codec, rng))
        drawn = None
        if self.is_squashed:
            drawn = actions.copy()
            actions[:, len(codec.branches) :] = np.tanh(drawn[:, len(codec.branches) :])
        if self.exploration and not self.is_greedy:
            noise = draw_noise(len(logits), codec, rng)
            at_random = sample(uniform_logits(self, inputs), codec, noise)
            actions = np.where(rng.random(actions.shape) < self.exploration, at_random, actions)
        return PolicyOutput(actions, logits, drawn, rnn_state, values)


def next_state(output: PolicyOutput) -> Arrays:
    """Return the inputs that follow from a decision, of which an actor may take any."""
    memory = {} if output.rnn_state is None else {RNN_STATE: output.rnn_state}
    unpaid = np.zeros((len(output.actions), 1), np.float32)
    return {PREVIOUS_ACTION: output.actions, PREVIOUS_REWARD: unpaid, **memory}


def uniform_logits(actor: BaseActor, inputs: Arrays) -> np.ndarray:
    """Return logits [agents, logit_count] that prefer none of the actions that are allowed."""
    rows = len(next(iter(inputs.values())))
    logits = np.zeros((rows, actor.codec.logit_count), np.float32)
    if mask := actor.description.mask:
        logits[:, : mask.size] -= MASK_PENALTY * (inputs[mask.name] == 0)
    return logits


def log_probs(actor: BaseActor, logits: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Return the log-probability [rows] of each action that the actor has drawn.

    That of a squashed action is the one after tanh, and `drawn` has it before.
    """
    distribution = HybridDistribution(torch.from_numpy(logits), actor.codec)
    logp = distribution.logp_squashed if actor.is_squashed else distribution.logp
    return logp(torch.from_numpy(drawn)).numpy()
