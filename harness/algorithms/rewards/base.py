"""The interface of a reward model, and the encoder that the built-in ones share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from harness.algorithms.common import normalizing
from harness.algorithms.logs import Logged, log
from harness.algorithms.steps import Steps
from harness.policy.description import PolicyDescription
from harness.policy.inputs import InputLayer, Spaces
from harness.policy.network import Trunk
from harness.spec.blocks.rewards import RewardSpec

# A whole update is evaluated in passes of this size, which bounds the memory that it takes.
ROWS_PER_PASS = 2048


class RewardModel(nn.Module):
    """Base class of a reward model. Each policy has its own, with an optimiser of its own.

    In each update the learner calls `reward` once, without gradients. It then takes a gradient step
    on `loss` for each minibatch, if the model has parameters.
    """

    # The class of its member of `algorithm.intrinsic_rewards`.
    Settings: ClassVar[type[RewardSpec]] = RewardSpec

    def __init__(self, spec: Any, spaces: Spaces) -> None:
        super().__init__()
        self.spec = spec
        self.spaces = spaces
        # The present value of each setting that is a `Schedule`, by its key.
        self.schedules: dict[str, float] = {}
        # Values to keep through a resume, besides its parameters and buffers.
        self.state: dict[Any, Any] = {}
        # For a loss that samples. It is seeded again at each update.
        self.rng = np.random.default_rng(0)
        # What `log` has been given in this update.
        self.logged: Logged = {}

    def reward(self, steps: Steps) -> Tensor:
        """Return the reward [rows] for each decision, before its weight."""
        raise NotImplementedError

    def replayed_reward(self, steps: Steps) -> Tensor | None:
        """Return the present reward [rows] of steps from a replay buffer, or None for the old."""
        return None

    def loss(self, steps: Steps) -> Tensor:
        """Return the loss to minimise on a minibatch. Of a tensor [rows], the mean is taken."""
        raise NotImplementedError

    def log(self, name: str, value: Tensor | float) -> None:
        """Report a number, or a tensor's mean. The update's mean of these goes into the metrics."""
        log(self.logged, name, value)


class ObservationEncoder(InputLayer):
    """Standardises flat observations, and makes trunks that have the policy's convolutions."""

    def __init__(self, policy: PolicyDescription, hidden: Sequence[int]) -> None:
        plain: dict[str, object] = {"hidden": list(hidden), "normalize": True, "cells": 0}
        plain["activation"] = "swish"  # A ReLU that has died could never match its target.
        plain["previous_action"] = plain["previous_reward"] = False
        if policy.network.users_class:
            plain |= {"module": None, "encoder": None, "conv": [], "attention": 0}
        super().__init__(policy.feed_forward(**plain))

    def make_trunk(self, further: int = 0) -> Trunk:
        """Return new layers for the result of `prepare`, with `further` values as `prev_action`."""
        return Trunk(self.description, self.vector_size, further)

    def observe(self, steps: Steps) -> None:
        """Add an even sample of every worker's steps to the running statistics."""
        learner = steps.source.learner
        stride = 1 + len(steps) * learner.count // ROWS_PER_PASS
        first = learner.rank * stride // learner.count  # All workers have the same demonstrations.
        normalizing.observe(self, steps.source, steps.rows[first::stride])
