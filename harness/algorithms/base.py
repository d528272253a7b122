"""The interface between a learning rule and the learner that runs it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.steps import Steps, StepSource
from harness.data.trajectories import TrainBatch
from harness.policy.inputs import Spaces
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithm import AlgorithmSpec

SpecT = TypeVar("SpecT", bound=AlgorithmSpec)
# What `prepare_batch` makes of an update's trajectories, and what one gradient step takes.
DataT = TypeVar("DataT")
MinibatchT = TypeVar("MinibatchT")

# The present value of each setting that is a `Schedule`, by its key.
Schedules = Mapping[str, float]
# A scalar loss, and scalars to log by name.
Loss = tuple[Tensor, dict[str, Tensor]]


class Algorithm(ABC, Generic[SpecT, DataT, MinibatchT]):
    """Base class of a learning rule. An instance has one loss and one optimiser.

    Each learner has an instance for each policy, or with `Needs.joint_loss`, one for all the
    policies that use the algorithm. An update runs:

        data = prepare_batch(batch)
        for minibatch in minibatches(data, count, seed):
            take a gradient step on loss(minibatch, schedules)
            after_step()
        log batch_statistics(data)

    Every module, parameter and optimiser that the constructor puts into an attribute is moved to
    the device and saved. Parameters are trained by `loss`, unless such an optimiser has them.
    """

    # The class of its `algorithm` block, which also declares its `Needs`.
    Settings: ClassVar[type[AlgorithmSpec]] = AlgorithmSpec

    def __init__(
        self, spec: SpecT, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        """`networks` are by policy. They already hold the weights that training starts from."""
        self.spec = spec
        self.networks = networks
        self.learner = learner
        # Holds the modules that only training needs, under the names that checkpoints store. The
        # learner adds those of any other attribute.
        self.aux_modules = nn.Module()
        # Any other values to keep through a resume. They are restored after the constructor.
        self.state: dict[Any, Any] = {}
        # What `log` has been given in this update.
        self.logged: dict[str, list[float]] = {}

    @property
    def policy(self) -> str:
        """The name of the policy, for an algorithm that has an instance for each."""
        (name,) = self.networks
        return name

    @property
    def network(self) -> PolicyNetwork:
        """The policy's network, for an algorithm that has an instance for each policy."""
        return self.networks[self.policy]

    def spaces(self, policy: str | None = None) -> Spaces:
        """Return the sizes of a policy's observations and actions, by default of the first."""
        network = self.networks[policy or next(iter(self.networks))]
        return Spaces.of(network.description, self.learner.global_state_shape)

    def steps(self, batch: TrainBatch) -> dict[str, Steps]:
        """Return the decisions of each policy that has any in the batch."""
        return {name: self.source(batch, name).decisions() for name in batch.fragments}

    def source(self, batch: TrainBatch, policy: str) -> StepSource:
        """Return a policy's rows of the batch, from which `Steps` are cut."""
        description = self.networks[policy].description
        return StepSource(batch.fragments[policy], description, self.learner, batch.everyone)

    def log(self, name: str, value: Tensor | float) -> None:
        """Report a number, or a tensor's mean. The update's mean of these goes into the metrics."""
        number = value.detach().float().mean() if isinstance(value, Tensor) else value
        self.logged.setdefault(name, []).append(float(number))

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
    def count_minibatches(
        cls, spec: SpecT, batch: TrainBatch, shards: Sequence[TrainBatch], agent_steps_before: int
    ) -> int:
        """Return the `count` for `minibatches`. This runs in the trainer, so all learners agree.

        `agent_steps_before` is how many the instance has been given before this batch.
        """
        return math.ceil(batch.agent_steps / spec.minibatch_size)

    @abstractmethod
    def prepare_batch(self, batch: TrainBatch) -> DataT:
        """Take in this instance's policies' trajectories, and return what minibatches are cut from.

        This is the place to compute advantages, or to fill a replay buffer.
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
    def loss(self, minibatch: MinibatchT, schedules: Schedules) -> Loss | Tensor:
        """Return the loss to minimise, alone or with statistics whose means are logged."""

    def after_step(self) -> None:
        """Do what follows each gradient step, such as moving a target network."""

    def batch_statistics(self, data: DataT) -> dict[str, float | None]:
        """Return statistics of the whole update, to be logged beside those of `loss`."""
        return {}
