"""The interface between a learning rule and the learner that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from harness.data.trajectories import TrainBatch
from harness.policy.network import PolicyNetwork, tensor_of
from harness.spec.blocks.algorithm import AlgorithmSpec

SpecT = TypeVar("SpecT", bound=AlgorithmSpec)
# What `prepare_batch` makes of an update's trajectories, and what one gradient step takes.
DataT = TypeVar("DataT")
MinibatchT = TypeVar("MinibatchT")

# The present value of each setting that is a `Schedule`, by its key.
Schedules = Mapping[str, float]
# A scalar loss, and scalars to log by name. Every step of an update must give the same names.
Loss = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class LearnerInfo:
    """Where an instance of an algorithm runs, and what it needs to know of the run."""

    device: torch.device
    # This learner's index, and the number of learners. Their gradients are averaged.
    rank: int = 0
    count: int = 1
    # With `Needs.global_state`: the shape of one row of `fragment.steps["global_state"]`.
    global_state_shape: tuple[int, ...] | None = None

    def rng(self, seed: int) -> np.random.Generator:
        """Return a generator that differs between learners, from a seed that they share."""
        return np.random.default_rng([seed, self.rank])

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return `array` on this learner's device. On a CPU it may share the array's memory."""
        return tensor_of(array, self.device)


class Algorithm(ABC, Generic[SpecT, DataT, MinibatchT]):
    """Base class of a learning rule. An instance has one loss and one optimiser.

    Each learner has an instance for each policy, or with `Needs.joint_loss`, one for all the
    policies that use the algorithm. An update runs:

        data = prepare_batch(batch)
        for minibatch in minibatches(data, count, seed):
            take a gradient step on loss(minibatch, schedules)
            after_step()
        log batch_statistics(data)

    The settings and the `Needs` of an algorithm are declared by its `AlgorithmSpec` subclass.
    """

    def __init__(
        self, spec: SpecT, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        """`networks` are by policy. They already hold the weights that training starts from."""
        self.spec = spec
        self.networks = networks
        self.learner = learner
        # Modules that only training needs, such as critics, target networks or a mixer. A subclass
        # sets this in its constructor. The learner then moves it to the device, optimises the
        # parameters that require gradients, and saves and restores it. Its attribute names are
        # stored in checkpoints, so they must not change.
        self.aux_modules = nn.Module()

    @property
    def policy(self) -> str:
        """The name of the policy, for an algorithm that has an instance for each."""
        (name,) = self.networks
        return name

    @property
    def network(self) -> PolicyNetwork:
        """The policy's network, for an algorithm that has an instance for each policy."""
        return self.networks[self.policy]

    def build_optimizer(self, parameters: Sequence[nn.Parameter]) -> torch.optim.Optimizer:
        """Return the optimiser. The learner sets its first group's rate to `learning_rate`."""
        return torch.optim.Adam(parameters, eps=1e-5, fused=True)

    @classmethod
    def shard(cls, spec: SpecT, batch: TrainBatch, learners: int) -> list[TrainBatch]:
        """Split an instance's batch into one part for each learner. This runs in the trainer.

        Sequences are dealt out evenly. Teams must stay together, so with `Needs.team_batches`
        each learner gets the whole batch, and `minibatches` should give it a slice of each.
        """
        if spec.needs.team_batches:
            return [batch] * learners
        parts = {name: fragment.shard(learners) for name, fragment in batch.fragments.items()}
        return [
            TrainBatch({name: shards[rank] for name, shards in parts.items()})
            for rank in range(learners)
        ]

    @classmethod
    @abstractmethod
    def count_minibatches(
        cls, spec: SpecT, batch: TrainBatch, shards: Sequence[TrainBatch], agent_steps_before: int
    ) -> int:
        """Return the `count` for `minibatches`. This runs in the trainer, so all learners agree.

        `agent_steps_before` is how many the instance has been given since this attempt began.
        """

    @abstractmethod
    def prepare_batch(self, batch: TrainBatch) -> DataT:
        """Take in this instance's policies' trajectories, and return what minibatches are cut from.

        This is the place to compute advantages or intrinsic rewards, or to fill a replay buffer.
        """

    @classmethod
    def prepare_batches(cls, batches: Mapping[Self, TrainBatch]) -> dict[Self, DataT]:
        """Return `prepare_batch` for each instance of this class that has something to train on.

        Override this if instances with separate losses use each other's networks.
        """
        return {each: each.prepare_batch(own) for each, own in batches.items() if own.fragments}

    @abstractmethod
    def minibatches(self, data: DataT, count: int, seed: int) -> Iterator[MinibatchT]:
        """Yield the input of each gradient step. Every learner must yield equally many.

        `seed` is the same on every learner, and differs between updates.
        """

    @abstractmethod
    def loss(self, minibatch: MinibatchT, schedules: Schedules) -> Loss:
        """Return the loss to minimise, and the statistics whose means are logged."""

    def after_step(self) -> None:
        """Do what follows each gradient step, such as moving a target network."""

    def batch_statistics(self, data: DataT) -> dict[str, float | None]:
        """Return statistics of the whole update, to be logged beside those of `loss`."""
        return {}
