"""Our network and its action distribution, in the forms that RLlib's learner expects."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.policy.spaces import ActionCodec
from harness.store.formats import Arrays


class HybridDistribution:
    """Independent categorical branches and Gaussian numbers, laid out as `ActionCodec` does."""

    codec: ClassVar[ActionCodec]

    def __init__(self, logits: Tensor) -> None:
        numbers = self.codec.numbers
        *branches, self._mean, self._log_std = logits.split(
            [*self.codec.branches, numbers, numbers], 1
        )
        self._branches = [branch.log_softmax(1) for branch in branches]

    @classmethod
    def from_logits(cls, logits: Tensor) -> Self:
        return cls(logits)

    def logp(self, actions: Tensor) -> Tensor:
        count = len(self._branches)
        terms = [
            log_probs.gather(1, actions[:, branch, None].long())
            for branch, log_probs in enumerate(self._branches)
        ]
        if self.codec.numbers:
            noise = (actions[:, count:] - self._mean) / self._log_std.exp()
            terms.append(-0.5 * noise**2 - self._log_std - 0.5 * math.log(2 * math.pi))
        return torch.cat(terms, 1).sum(1)

    def entropy(self) -> Tensor:
        terms = [-log_probs.exp() * log_probs for log_probs in self._branches]
        if self.codec.numbers:
            terms.append(self._log_std + 0.5 * math.log(2 * math.pi * math.e))
        return torch.cat(terms, 1).sum(1)


class PolicyModule(TorchRLModule, ValueFunctionAPI):
    """A batch's `obs` are the network's inputs by row, and its `state_in` is their memory."""

    def setup(self) -> None:
        description = self.model_config["description"]
        self.network = PolicyNetwork(description)
        # What only training needs, such as a central critic. Runners and saved policies lack it.
        self.helpers = self.model_config["make_helpers"](self.network, description)
        codec = self.codec = ActionCodec(description.actions)
        self.action_dist_cls = type("PolicyDistribution", (HybridDistribution,), {"codec": codec})

    def _forward(self, batch: Mapping[str, Any], **kwargs: Any) -> dict[str, Any]:
        logits, features, memory = self.network(batch[Columns.OBS], batch.get(Columns.STATE_IN))
        outputs = {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: features}
        return outputs if memory is None else {**outputs, Columns.STATE_OUT: memory}

    def compute_values(self, batch: Mapping[str, Any], embeddings: Tensor | None = None) -> Tensor:
        if embeddings is None:
            embeddings = self._forward(batch)[Columns.EMBEDDINGS]
        return self.network.values(embeddings)

    def weights(self) -> Arrays:
        return arrays_of(self.network)

    def load_weights(self, weights: Arrays) -> None:
        load_arrays(self.network, weights)


def arrays_of(module: nn.Module) -> Arrays:
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}


def load_arrays(module: nn.Module, arrays: Arrays) -> None:
    """Layers that are not given stay as they are."""
    given = {name: torch.tensor(array) for name, array in arrays.items()}
    module.load_state_dict({**module.state_dict(), **given})


def no_helpers(network: PolicyNetwork, description: PolicyDescription) -> nn.Module:
    return nn.Module()


def policy_spec(description: PolicyDescription, make_helpers: Any = no_helpers) -> RLModuleSpec:
    # RLlib insists on spaces. These are of the arrays that the network takes and gives.
    inputs = {part.name: _any_values(part.shape) for part in description.observations}
    return RLModuleSpec(
        PolicyModule,
        observation_space=gym.spaces.Dict(inputs),
        action_space=_any_values((ActionCodec(description.actions).width,)),
        model_config={"description": description, "make_helpers": make_helpers},
    )


def module_spec(policies: Mapping[str, PolicyDescription]) -> MultiRLModuleSpec:
    specs = {name: policy_spec(description) for name, description in policies.items()}
    return MultiRLModuleSpec(rl_module_specs=specs)


def _any_values(shape: tuple[int, ...]) -> gym.Space:
    return gym.spaces.Box(-np.inf, np.inf, shape)
