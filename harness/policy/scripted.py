"""Players that need no network: one acts at random, one does nothing, and users write their own."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve
from harness.errors import RunError
from harness.policy.actor import AgentState, PolicyOutput, uniform_logits
from harness.policy.description import PolicyDescription
from harness.policy.distributions.numpy_form import sample
from harness.policy.spaces import Observation, stack_observations, unstack_observations
from harness.spec.variables import with_values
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
        self.rng = None if is_idle else np.random.default_rng(seed)
        # The values that the codec decodes as zeros.
        bounds = self.codec.bounds.values()
        zeros = [-centre / np.where(factor, factor, 1) for centre, factor, _, _ in bounds]
        self._idle_continuous = np.concatenate([np.empty(0), *zeros])

    def initial_state(self, agent: object) -> AgentState:
        """Return a state that has only the agent's index."""
        agents = self.description.agents
        index = agents.index(str(agent)) if str(agent) in agents else len(agents)
        return AgentState(index, np.empty(0), None)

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
        output = PolicyOutput(sample(logits, self.codec, self.rng), logits)
        continuous = output.actions[:, len(self.codec.branches) :]
        continuous[:] = (
            self._idle_continuous if self.rng is None else self.rng.uniform(-1, 1, continuous.shape)
        )
        return output


class UserScriptActor(ScriptedActor):
    """Plays a user's class, of which each agent gets a new instance in each episode."""

    def __init__(
        self, description: PolicyDescription, reference: str, args: Mapping[str, Any], seed: int
    ) -> None:
        super().__init__(description, False, seed)
        self._reference = reference
        self._args = args
        # Of the next instance's generator. With its own, an instance can play its episode again.
        self.next_seed = seed

    def initial_state(self, agent: object) -> AgentState:
        """Return a state that holds the agent's instance."""
        state = super().initial_state(agent)
        try:
            rng = np.random.default_rng(self.next_seed)
            self.next_seed += 1
            state.script = make_script(self._reference, self._args, agent, rng)
        except EnvSetupError as error:
            raise RunError(str(error)) from error
        return state

    def compute_actions(
        self, inputs: Arrays, states: Sequence[AgentState], greedy: bool = False
    ) -> PolicyOutput:
        """Return the action that each agent's instance takes for its observation."""
        observations = unstack_observations(self.description.observations, inputs)
        actions = []
        for state, observation in zip(states, observations, strict=True):
            try:
                action = state.script.act(observation)
            except Exception as error:
                cause = describe_exception(error)
                raise RunError(f"'{self._reference}' raised {cause}.") from error
            try:
                actions.append(self.codec.encode(action))
            except ValueError as error:
                raise RunError(f"The action of '{self._reference}'{error}.") from None
        return PolicyOutput(np.array(actions), uniform_logits(self.description, inputs))


def make_script(
    reference: str, args: Mapping[str, Any], agent: object, rng: np.random.Generator | None
) -> Any:
    """Return an instance of a scripted policy, or raise `EnvSetupError`.

    Its constructor is given `agent` and `rng` if it has parameters of those names.
    """
    found = resolve(reference)
    if not (isinstance(found, type) and callable(getattr(found, "act", None))):
        raise EnvSetupError(f"'{reference}' must be a class with a method `act(observation)`.")
    offered = {"agent": agent, "rng": rng}
    wanted = {
        name: offered[name] for name in inspect.signature(found).parameters if name in offered
    }
    try:
        return found(**wanted, **with_values(args))
    except Exception as error:
        raise EnvSetupError(f"Making '{reference}' raised {describe_exception(error)}.") from error
