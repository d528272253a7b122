"""A policy's network as an RLlib module, which learners hold and users' callbacks receive."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.network import PolicyNetwork
from harness.policy.spaces import ActionCodec


@dataclass(frozen=True)
class DistributionFactory:
    """Stands where RLlib expects a distribution class, which it builds from logits alone."""

    codec: ActionCodec

    def from_logits(self, logits: Tensor) -> HybridDistribution:
        return HybridDistribution(logits, self.codec)

    __call__ = from_logits


class PolicyModule(TorchRLModule, ValueFunctionAPI):
    """Wraps a `PolicyNetwork`. A batch's `obs` are its inputs, and `state_in` its LSTM's state."""

    def setup(self) -> None:
        self.network: PolicyNetwork = self.model_config["network"]
        self.codec = self.network.codec
        self.action_dist_cls = DistributionFactory(self.codec)

    def _forward(self, batch: Mapping[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        logits, features, rnn_state = self.network(batch[Columns.OBS], batch.get(Columns.STATE_IN))
        outputs = {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: features}
        return outputs if rnn_state is None else {**outputs, Columns.STATE_OUT: rnn_state}

    def compute_values(self, batch: Mapping[str, Any], embeddings: Tensor | None = None) -> Tensor:
        """Return the critic's values [rows]."""
        if embeddings is None:
            embeddings = self._forward(batch)[Columns.EMBEDDINGS]
        return self.network.values(embeddings)


def no_policies() -> MultiRLModuleSpec:
    """Return the spec that learners and runners begin with, as a game may report policies later."""
    return MultiRLModuleSpec(rl_module_specs={})


def module_of(network: PolicyNetwork) -> PolicyModule:
    """Return a module that holds this very network."""
    # RLlib insists on spaces. These are of the arrays that the network takes and gives.
    inputs = {part.name: _unbounded(part.shape) for part in network.description.parts}
    return PolicyModule(
        observation_space=gym.spaces.Dict(inputs),
        action_space=_unbounded((network.codec.width,)),
        model_config={"network": network},
    )


def _unbounded(shape: tuple[int, ...]) -> gym.Space:
    return gym.spaces.Box(-np.inf, np.inf, shape)
