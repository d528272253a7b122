"""Players that need no network: one acts at random, one does nothing, and users write their own."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve
from harness.errors import RunError
from harness.policy.actor import BaseActor, PolicyOutput, uniform_logits
from harness.policy.description import PolicyDescription
from harness.policy.distributions.sampling import draw_noise, sample
from harness.policy.spaces import unstack_observations
from harness.spec.variables import with_values
from harness.store.formats import Arrays

# The input that holds each agent's own object, such as an instance of a user's class.
SCRIPT = "script"


class ScriptedActor(BaseActor):
    """Takes random allowed actions, or stays idle.

    An idle one takes the first allowed action of each branch, which is Melting Pot's no-op, and
    zero for each continuous action.
    """

    def __init__(self, description: PolicyDescription, is_idle: bool, seed: int | None) -> None:
        super().__init__(description.with_network(action_scale=1.0, action_masks=True), seed)
        self.is_idle = is_idle
        # The values that the codec decodes as zeros.
        bounds = self.codec.bounds.values()
        zeros = [-centre / np.where(factor, factor, 1) for centre, factor, _, _ in bounds]
        self._idle_continuous = np.concatenate([np.empty(0), *zeros])

    def act(self, inputs: Arrays) -> PolicyOutput:
        logits = uniform_logits(self, inputs)
        noise = None if self.is_idle else draw_noise(len(logits), self.codec, self.rng)
        actions = sample(logits, self.codec, noise)
        continuous = actions[:, len(self.codec.branches) :]
        continuous[:] = (
            self._idle_continuous if self.is_idle else self.rng.uniform(-1, 1, continuous.shape)
        )
        return PolicyOutput(actions, logits)


class UserScriptActor(ScriptedActor):
    """Plays a user's class, of which each agent gets a new instance in each episode."""

    def __init__(
        self, description: PolicyDescription, reference: str, args: Mapping[str, Any], seed: int
    ) -> None:
        super().__init__(description, False, seed)
        self._reference = reference
        self._args = args

    def first_state(self, agent: object, team: int = 0, seed: int = 0) -> Arrays:
        """Return the agent's instance. With its own generator, it can play its episode again."""
        scripts = np.empty(1, object)
        try:
            scripts[0] = make_script(
                self._reference, self._args, agent, np.random.default_rng(seed)
            )
        except EnvSetupError as error:
            raise RunError(str(error)) from error
        return {SCRIPT: scripts}

    def act(self, inputs: Arrays) -> PolicyOutput:
        """Return the action that each agent's instance takes for its observation."""
        # A script may keep or change its observation.
        parts = {name: inputs[name].copy() for name in self.input_names}
        observations = unstack_observations(self.description.observations, parts)
        actions = []
        for script, observation in zip(inputs[SCRIPT], observations, strict=True):
            try:
                action = script.act(observation)
            except Exception as error:
                cause = describe_exception(error)
                raise RunError(f"'{self._reference}' raised {cause}.") from error
            try:
                actions.append(self.codec.encode(action))
            except ValueError as error:
                raise RunError(f"The action of '{self._reference}'{error}.") from None
        return PolicyOutput(np.array(actions), uniform_logits(self, inputs))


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
