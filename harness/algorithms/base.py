"""What the learner asks of a learning rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from harness.data.messages import Shard
from harness.data.trajectories import Fragment
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.spec.algorithm import AlgorithmSpec
from harness.training.rllib.rl_module import PolicyModule


class Algorithm(ABC):
    """One policy's, on one learner. An update is `take_in`, then a step for each minibatch."""

    # What `loss` measures.
    statistics: ClassVar[Sequence[str]]

    def __init__(
        self,
        module: PolicyModule,
        spec: AlgorithmSpec,
        device: torch.device,
        place: tuple[int, int],
    ) -> None:
        self.module = module
        self.spec = spec
        self.device = device
        # This learner's index, and how many there are.
        self.rank, self.learners = place

    @staticmethod
    def make_helpers(
        spec: AlgorithmSpec, network: PolicyNetwork, description: PolicyDescription
    ) -> nn.Module:
        """Networks that only training needs. They are optimised and checkpointed with the policy.

        With several learners, every parameter that takes gradients must get one at every step.
        """
        return nn.Module()

    @staticmethod
    def deal(whole: Fragment, learners: int) -> list[Fragment]:
        """In the trial: each learner's part."""
        return whole.shard(learners)

    @staticmethod
    @abstractmethod
    def count_minibatches(
        spec: AlgorithmSpec, whole: Fragment, parts: Sequence[Fragment], before: int
    ) -> int:
        """In the trial. `before` is the agent steps that this start of the run has learned from."""

    @classmethod
    @abstractmethod
    def take_in(cls, methods: Mapping[str, Any], shard: Shard) -> None:
        """Gets every policy that has this rule, as some rules learn from each other's samples."""

    @abstractmethod
    def minibatches(self, count: int, seed: int) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def loss(
        self, batch: Any, outputs: Any, schedules: Mapping[str, float]
    ) -> tuple[Tensor, Tensor]:
        """The loss, and its `statistics` as one vector. `outputs` are the module's."""

    def after_step(self) -> None:  # noqa: B027
        """Called after each gradient step."""

    def finish(self) -> dict[str, float | None]:
        """Ends an update, with any further statistics."""
        return {}

    def own_rng(self, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, self.rank])
