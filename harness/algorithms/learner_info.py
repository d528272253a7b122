"""What an algorithm knows of the learner that runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from harness.data.trajectories import Fragment
from harness.peers import Peers
from harness.policy.description import PolicyDescription
from harness.policy.network import tensor_of


@dataclass(frozen=True)
class LearnerInfo:
    """Where an instance of an algorithm runs, and what it needs to know of the run."""

    device: torch.device
    # This learner's index, and the number of learners. Their gradients are averaged.
    rank: int = 0
    count: int = 1
    # The shape of one row of `fragment.steps["global_state"]`, if the run records that.
    global_state_shape: tuple[int, ...] | None = None
    # The index of each declared agent's team.
    teams: tuple[int, ...] = ()
    # Of all the run's policies so far.
    descriptions: dict[str, PolicyDescription] = field(default_factory=dict)
    # By policy: gives a fragment from a replay buffer the present rewards of its signals.
    rewards_anew: dict[str, Callable[[Fragment], Fragment]] = field(default_factory=dict)
    peers: Peers = field(default_factory=Peers)
    on_step: Callable[[], object] = lambda: None
    shares: dict[str, float] = field(default_factory=dict)

    def rng(self, seed: int) -> np.random.Generator:
        """Return a generator that differs between learners, from a seed that they share."""
        return np.random.default_rng([seed, self.rank])

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return `array` on this learner's device. On a CPU it may share the array's memory."""
        return tensor_of(array, self.device)
