"""Players that need no network: one acts at random, and one does nothing."""

from collections.abc import Sequence

import numpy as np

from harness.policy.actor import AgentState, PolicyOutput, uniform_logits
from harness.policy.description import PolicyDescription
from harness.policy.distributions.numpy_form import sample
from harness.policy.spaces import Observation, stack_observations
from harness.store.formats import Arrays


class ScriptedActor:
    """An `Actor` without a network, which takes random allowed actions or stays idle.

    An idle one takes the first allowed action of each branch, which is Melting Pot's no-op, and
    zero for each continuous action.
    """

    rnn_state_size = 0
    gives_values = False

    def __init__(self, description: PolicyDescription, is_idle: bool, seed: int | None) -> None:
        self.description = description.with_network(action_scale=1.0, action_masks=True)
        self.codec = self.description.codec()
        self.input_names = [part.name for part in description.observations]
        self._rng = None if is_idle else np.random.default_rng(seed)
        # The values that the codec decodes as zeros.
        bounds = self.codec.bounds.values()
        zeros = [-centre / np.where(factor, factor, 1) for centre, factor, _, _ in bounds]
        self._idle_continuous = np.concatenate([np.empty(0), *zeros])

    def initial_state(self, agent: object) -> AgentState:
        """Return an empty state."""
        return AgentState(0, np.empty(0), None)

    def inputs(self, observations: Sequence[Observation], states: Sequence[AgentState]) -> Arrays:
        """Return the observations' parts by name, each [agents, ...]."""
        return stack_observations(self.description.observations, observations)

    def compute_actions(
        self, inputs: Arrays, states: Sequence[AgentState], greedy: bool = False
    ) -> PolicyOutput:
        """Return `act`, since it keeps no state."""
        return self.act(inputs, greedy)

    def act(self, inputs: Arrays, greedy: bool) -> PolicyOutput:
        """Return an action for each row of `inputs`. `greedy` has no effect."""
        logits = uniform_logits(self.description, inputs)
        output = PolicyOutput(sample(logits, self.codec, self._rng), logits)
        continuous = output.actions[:, len(self.codec.branches) :]
        continuous[:] = (
            self._idle_continuous
            if self._rng is None
            else self._rng.uniform(-1, 1, continuous.shape)
        )
        return output
