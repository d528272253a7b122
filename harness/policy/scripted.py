"""Players that need no network: one acts at random, and one does nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.policy.actor import AgentState, PolicyOutput, uniform_logits
from harness.policy.description import PolicyDescription
from harness.policy.distributions.numpy_form import sample
from harness.policy.spaces import stack_observations
from harness.store.formats import Arrays


class ScriptedActor:
    """An idle one takes the first allowed choice, which is Melting Pot's no-op, and zeros."""

    memory_size = 0

    def __init__(self, description: PolicyDescription, is_idle: bool, seed: int | None) -> None:
        self.description = description.with_network(action_scale=1.0, action_masks=True)
        self.codec = self.description.codec()
        self._rng = None if is_idle else np.random.default_rng(seed)
        bounds = self.codec.bounds.values()
        zeros = [-centre / np.where(factor, factor, 1) for centre, factor, _, _ in bounds]
        self._zeros = np.concatenate([np.empty(0), *zeros])

    def initial_state(self, agent: object) -> AgentState:
        return AgentState(0, np.empty(0), None)

    def inputs(self, observations: Sequence[Any], states: Sequence[AgentState]) -> Arrays:
        return stack_observations(self.description.observations, observations)

    def compute_actions(
        self, inputs: Arrays, states: Sequence[AgentState], greedy: bool = False
    ) -> PolicyOutput:
        logits = uniform_logits(self.description, inputs)
        decisions = PolicyOutput(sample(logits, self.codec, self._rng), logits)
        continuous = decisions.actions[:, len(self.codec.branches) :]
        continuous[:] = (
            self._zeros if self._rng is None else self._rng.uniform(-1, 1, continuous.shape)
        )
        return decisions
