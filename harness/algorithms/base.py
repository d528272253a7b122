"""The interface between a learning rule and the learner that runs it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.logs import Logged, log
from harness.algorithms.muon import Muon
from harness.algorithms.step_source import StepSource
from harness.algorithms.steps import Steps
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

    Each worker has an instance for each policy, or with `Needs.joint_loss`, one for all the
    policies that use the algorithm. It is given only that worker's rows. An update runs:

        data = prepare_batch(batch)
        before_steps(data, schedules)
        for minibatch in minibatches(data, count, seed):
            take a gradient step on loss(minibatch, schedules)
            after_step()
        log batch_statistics(data)

    Every module, parameter and optimiser that the constructor puts into an attribute is moved to
    the device and saved. Parameters are trained by `loss`, unless such an optimiser has them.
    """

    # The class of its `algorithm` block, which also declares its `Needs`.
    Settings: ClassVar[type[AlgorithmSpec]] = AlgorithmSpec
    # With a joint loss: whether it must have rows of each policy that any worker has rows of.
    takes_borrowed_rows: ClassVar[bool] = False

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
        self.logged: Logged = {}

    @property
    def policy(self) -> str:
        """The name of the policy, for an algorithm that has an instance for each."""
        if len(self.networks) > 1:
            raise ValueError("with joint_loss there are several policies, so use self.networks")
        return next(iter(self.networks))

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
        return {name: Steps(self.source(batch, name)) for name in batch.fragments}

    def source(self, batch: TrainBatch, policy: str) -> StepSource:
        """Return a policy's rows of the batch, from which `Steps` are cut."""
        description = self.networks[policy].description
        return StepSource(
            batch.fragments[policy], description, self.learner, batch.everyone, policy
        )

    def log(self, name: str, value: Tensor | float) -> None:
        """Report a number, or a tensor's mean. The update's mean of these goes into the metrics."""
        log(self.logged, name, value)

    def build_optimizer(self, parameters: Sequence[nn.Parameter]) -> torch.optim.Optimizer:
        """Return the optimiser. The learner sets its first group's rate to `learning_rate`."""
        kind = Muon if self.spec.optimizer == "muon" else torch.optim.Adam
        return kind(parameters, eps=1e-5, fused=True)

    def count_minibatches(self, agent_steps: int, units: int, agent_steps_before: int) -> int:
        """Return the `count` for `minibatches`, from numbers that are of all workers together.

        `units` are the batch's decisions, or with a memory its chunks. `agent_steps_before` is how
        many decisions the instance has been given before this batch.
        """
        return math.ceil(agent_steps / self.spec.minibatch_size)

    def gradient_share(self, minibatch: MinibatchT) -> float:
        """Return the factor that makes the workers' mean gradient that of all their rows."""
        return self.learner.share(*self.networks)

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

    def before_steps(self, data: DataT, schedules: Schedules) -> None:
        """Begin this instance's turn. By now, every instance has prepared its batch."""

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
