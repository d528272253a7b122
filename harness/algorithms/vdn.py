"""Value decomposition networks (Sunehag et al., 2018), with double Q-learning."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from harness.algorithms.base import Loss, Schedules
from harness.algorithms.common.joint_replay import JointReplay, TeamWindows
from harness.algorithms.common.off_policy import TargetAlgorithm
from harness.algorithms.dqn import action_values
from harness.algorithms.learner_info import LearnerInfo
from harness.data.trajectories import TrainBatch
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithms import VdnSpec


class Vdn(TargetAlgorithm[VdnSpec, JointReplay, TeamWindows]):
    """Learns a team's action value, as `mix` of its members' values, from the team's reward."""

    Settings = VdnSpec

    def __init__(
        self, spec: VdnSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        self.targets = {name: self.make_target(network) for name, network in networks.items()}
        self.aux_modules = nn.ModuleDict({"targets": nn.ModuleList(self.targets.values())})

    def make_buffer(self, agent_steps: int) -> JointReplay:
        has_state = self.spec.takes_global_state and self.learner.global_state_shape is not None
        return JointReplay(self.networks, self.learner, agent_steps, has_state, self.spec.n_step)

    def store(self, batch: TrainBatch, buffer: JointReplay) -> None:
        sources = {name: self.source(batch, name) for name in batch.fragments}
        buffer.add(sources, self.spec.gamma)

    def mix(self, values: Tensor, minibatch: TeamWindows, is_target: bool) -> Tensor:
        """Return the team's values [windows, frames] for its members' [windows, frames, agents]."""
        return values.sum(2)

    def minibatches(self, data: JointReplay, count: int, seed: int) -> Iterator[TeamWindows]:
        rng = self.learner.rng(seed)
        for _ in range(count):
            yield data.sample(self.spec.minibatch_size // self.learner.count, rng)

    def loss(self, minibatch: TeamWindows, schedules: Schedules) -> Loss:
        """Return the mean of (Q(s, a) − (reward + discount × Q_target(s', argmax Q)))²."""
        taken, best = self.member_values(minibatch)
        q = self.mix(taken * minibatch.acted, minibatch, is_target=False)
        q = q[:, : minibatch.targets.shape[1]]
        with torch.no_grad():
            later = self.mix(best * minibatch.alive, minibatch, is_target=True)
            rewards = minibatch.rewards * self.spec.reward_scale
            td_target = rewards + minibatch.discounts * later.gather(1, minibatch.targets)
        trained = minibatch.is_trained
        count = trained.sum().clamp(min=1)
        loss = ((q - td_target).square() * trained).sum() / count
        return loss, {"value_loss": loss, "q": (q * trained).sum() / count}

    def member_values(self, minibatch: TeamWindows) -> tuple[Tensor, Tensor]:
        """Return the values of the actions taken, and the targets' values of the best actions.

        Both are [windows, frames, agents].
        """
        shape = minibatch.acted.shape
        both = torch.zeros(2, shape.numel(), device=self.learner.device)
        for name, members in minibatch.members.items():
            network, target = self.networks[name], self.targets[name]
            sizes = network.codec.branches
            online = network.outputs(members.inputs, members.rnn_state)
            branches = online.logits.split(sizes, 1)
            taken = action_values(online.values, branches, members.actions)
            with torch.no_grad():
                best_actions = torch.stack([branch.argmax(1) for branch in branches], dim=1)
                later = target.outputs(members.inputs, members.rnn_state)
                best = action_values(later.values, later.logits.split(sizes, 1), best_actions)
            both = both.index_add(1, members.places, torch.stack([taken, best]) * members.is_real)
        return both[0].view(shape), both[1].view(shape).detach()
