"""Double, dueling DQN (van Hasselt et al., 2016; Wang et al., 2016), for several branches."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.algorithms.base import Loss, Schedules
from harness.algorithms.common.off_policy import OffPolicyAlgorithm, Transitions
from harness.algorithms.learner_info import LearnerInfo
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithms import DqnSpec


class Dqn(OffPolicyAlgorithm[DqnSpec]):
    """The network's value head gives V, and its action head gives each action's advantage."""

    Settings = DqnSpec

    def __init__(
        self, spec: DqnSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        self.target = self.make_target(self.network)
        self.aux_modules = nn.ModuleDict({"target": self.target})

    def loss(self, minibatch: Transitions, schedules: Schedules) -> Loss:
        """Return the Huber loss between Q(s, a) and `td_target`."""
        network = self.network
        advantages, values = minibatch.run(network)
        branches = advantages.split(network.codec.branches, 1)
        q = action_values(values, branches, minibatch.actions.long())
        loss = functional.huber_loss(q, self.td_target(minibatch))
        return loss, {"value_loss": loss, "q": q.mean()}

    @torch.no_grad()
    def td_target(self, minibatch: Transitions) -> Tensor:
        """Return reward + discount × Q_target(s', argmax_a Q_online(s', a)), as [rows]."""
        sizes = self.network.codec.branches
        online, _ = minibatch.run(self.network, later=True, critic=False)
        best_actions = torch.stack([branch.argmax(1) for branch in online.split(sizes, 1)], dim=1)
        advantages, values = minibatch.run(self.target, later=True)
        next_value = action_values(values, advantages.split(sizes, 1), best_actions)
        return minibatch.rewards + minibatch.discounts * next_value


def action_values(values: Tensor, advantages: Sequence[Tensor], actions: Tensor) -> Tensor:
    """Return Q [rows] = V + Σ over branches of (A(action) − max A).

    `values` is [rows], `advantages` has a [rows, size] for each branch, and `actions` is
    [rows, branches]. A masked action has a very low advantage, so it is never the maximum.
    """
    for index, branch in enumerate(advantages):
        values = values + branch.gather(1, actions[:, index, None])[:, 0] - branch.amax(1)
    return values
