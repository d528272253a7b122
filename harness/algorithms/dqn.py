"""Double, dueling DQN (van Hasselt et al., 2016; Wang et al., 2016), for several branches."""

from collections.abc import Mapping
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from torch import Tensor, nn
from torch.nn import functional

from harness.algorithms.common.replay import DISCOUNTS, OffPolicyAlgorithm, target_of
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.spec.algorithm import AlgorithmSpec


def action_values(values: Tensor, scores: list[Tensor], choices: Tensor) -> Tensor:
    """Q = V + Σ over branches of (the choice's score − the best score). A mask never is best."""
    for branch, own in enumerate(scores):
        values = values + own.gather(1, choices[:, branch, None])[:, 0] - own.amax(1)
    return values


class Dqn(OffPolicyAlgorithm):
    statistics = ("value_loss", "q")

    @staticmethod
    def make_helpers(
        spec: AlgorithmSpec, network: PolicyNetwork, description: PolicyDescription
    ) -> nn.Module:
        return nn.ModuleDict({"target": target_of(network)})

    def loss(
        self, batch: Any, outputs: Any, schedules: Mapping[str, float]
    ) -> tuple[Tensor, Tensor]:
        network, target = self.module.network, self.module.helpers.target
        branches = self.module.codec.branches
        with torch.no_grad():
            later = network(batch[Columns.NEXT_OBS], critic=False)[0].split(branches, 1)
            best = torch.stack([scores.argmax(1) for scores in later], dim=1)
            scores, features, _ = target(batch[Columns.NEXT_OBS])
            future = action_values(target.values(features), scores.split(branches, 1), best)
        taken = action_values(
            network.values(outputs[Columns.EMBEDDINGS]),
            outputs[Columns.ACTION_DIST_INPUTS].split(branches, 1),
            batch[Columns.ACTIONS].long(),
        )
        loss = functional.huber_loss(taken, batch[Columns.REWARDS] + batch[DISCOUNTS] * future)
        return loss, torch.stack([loss, taken.mean()]).detach()
