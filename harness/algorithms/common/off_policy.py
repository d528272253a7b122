"""What DQN and SAC share: learning from a replay buffer, with a target network."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from harness.algorithms.base import Algorithm, DataT, MinibatchT
from harness.algorithms.common.replay import ReplayBuffer
from harness.algorithms.learner_info import LearnerInfo
from harness.data.trajectories import TrainBatch
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithms import OffPolicySpec

ModuleT = TypeVar("ModuleT", bound=nn.Module)
SpecT = TypeVar("SpecT", bound=OffPolicySpec)


@dataclass(slots=True)
class Transitions:
    """A minibatch of n-step transitions. Tensors are [rows, ...]."""

    observations: dict[str, Tensor]
    actions: Tensor
    # The discounted sum of the n rewards, times `reward_scale`.
    rewards: Tensor
    # The factor for the value of `next_observations`: γ^n, or 0 after a termination.
    discounts: Tensor
    next_observations: dict[str, Tensor]


class TargetAlgorithm(Algorithm[SpecT, DataT, MinibatchT]):
    """Takes a gradient step for every few agent steps, and lets target networks follow."""

    def __init__(
        self, spec: SpecT, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        self._online_and_target: list[tuple[nn.Module, nn.Module]] = []
        self._online_weights: list[Tensor] = []
        self._target_weights: list[Tensor] = []

    def make_target(self, online_network: ModuleT) -> ModuleT:
        """Return a frozen copy that moves towards `online_network` by `tau` after each step."""
        target = copy.deepcopy(online_network).requires_grad_(False)
        self._online_and_target.append((online_network, target))
        self._online_weights += online_network.parameters()
        self._target_weights += target.parameters()
        return target

    @classmethod
    def count_minibatches(
        cls, spec: SpecT, batch: TrainBatch, shards: Sequence[TrainBatch], agent_steps_before: int
    ) -> int:
        """Return the gradient steps due, counted from the warm-up so that fractions add up."""

        def steps_by(agent_steps: int) -> int:
            return math.floor(max(0, agent_steps - spec.warmup) / spec.agent_steps_per_gradient)

        return steps_by(agent_steps_before + batch.agent_steps) - steps_by(agent_steps_before)

    @torch.no_grad()
    def after_step(self) -> None:
        """Move each target towards its online network, in one call for all the weights."""
        torch._foreach_lerp_(self._target_weights, self._online_weights, self.spec.tau)

    def copy_normalizers(self) -> None:
        """Give the targets their online networks' running statistics."""
        for online, target in self._online_and_target:
            for source, copied in zip(online.buffers(), target.buffers(), strict=True):
                copied.copy_(source)


class OffPolicyAlgorithm(TargetAlgorithm[SpecT, ReplayBuffer, Transitions]):
    """Adds each batch to a replay buffer, and takes gradient steps on samples of the buffer."""

    def __init__(
        self, spec: SpecT, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        self.buffer = ReplayBuffer(max(2, spec.replay_size // learner.count))
        # For a loss that samples. It is seeded again at each update.
        self.generator = torch.Generator(learner.device)

    def prepare_batch(self, batch: TrainBatch) -> ReplayBuffer:
        source = self.source(batch, self.policy)
        fragment = dataclasses.replace(source.fragment, inputs=source.inputs)
        self.buffer.add(fragment, self.spec.gamma, self.spec.n_step)
        self.copy_normalizers()
        return self.buffer

    def minibatches(self, data: ReplayBuffer, count: int, seed: int) -> Iterator[Transitions]:
        rng = self.learner.rng(seed)
        self.generator.manual_seed(int(rng.integers(2**31)))
        size = math.ceil(self.spec.minibatch_size / self.learner.count)
        for _ in range(count):
            observations, steps, next_observations = (
                {name: self.learner.tensor(column) for name, column in table.items()}
                for table in data.sample(size, rng)
            )
            rewards = steps["reward"] * self.spec.reward_scale
            yield Transitions(
                observations, steps["action"], rewards, steps["discount"], next_observations
            )

    def batch_statistics(self, data: ReplayBuffer) -> dict[str, float | None]:
        return {"replay_size": len(data) * self.learner.count}
