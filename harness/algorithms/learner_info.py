"""What an algorithm knows of the learner that runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from harness.algorithms.carried import CarriedStates
from harness.data.trajectories import Fragment
from harness.peers import Peers
from harness.policy.description import PolicyDescription
from harness.policy.network import tensor_of


class Estimates(Protocol):
    """What an on-policy method has found for a fragment. All are [rows]."""

    advantages: Tensor
    value_targets: Tensor

    @property
    def values(self) -> Tensor:
        """The critic's values, which are 0 after a termination."""

    def ratios(self) -> Tensor:
        """Return how much likelier each action has become, or 1 before the policy has learned."""


@dataclass(frozen=True)
class LearnerInfo:
    """Where an instance of an algorithm runs, and what it needs to know of the run."""

    device: torch.device
    # All the run's workers, each of which has its own rows. Their gradients are averaged.
    peers: Peers = field(default_factory=Peers)
    # The shape of one row of `fragment.steps["global_state"]`, if the run records that.
    global_state_shape: tuple[int, ...] | None = None
    # The index of each declared agent's team.
    teams: tuple[int, ...] = ()
    # Of all the run's policies so far.
    descriptions: dict[str, PolicyDescription] = field(default_factory=dict)
    # By policy: gives a fragment from a replay buffer the present rewards of its signals.
    rewards_anew: dict[str, Callable[[Fragment], Fragment]] = field(default_factory=dict)
    # By policy, in this update: this worker's decisions, and those of all workers.
    agent_steps: dict[str, tuple[int, int]] = field(default_factory=dict)
    # It is called before each gradient step.
    on_step: Callable[[], object] = lambda: None
    # In this update: by a policy, and a fragment's place among those in `TrainBatch.everyone`.
    estimates: dict[tuple[str, int], Estimates] = field(default_factory=dict)
    carried: CarriedStates = field(default_factory=CarriedStates)
    # As `Spec.graphs_networks`, and whether the spec has any `network_code`.
    may_capture: bool = False
    has_users_code: bool = False

    @property
    def rank(self) -> int:
        """This worker's index."""
        return self.peers.rank

    @property
    def count(self) -> int:
        """The number of workers."""
        return self.peers.count

    def share(self, *policies: str) -> float:
        """Return this worker's decisions of these policies, as a multiple of a worker's mean.

        It is 0 if the worker has none. The rows that it is given are then borrowed, and void.
        """
        counts = [self.agent_steps[name] for name in policies if name in self.agent_steps]
        own, total = map(sum, zip(*counts, strict=True)) if counts else (1, self.count)
        return self.count * own / total

    def total(self, values: ArrayLike) -> np.ndarray:
        """Return the sum of all workers' numbers, as float64. All must call this together."""
        summed = np.array(values, np.float64)
        self.peers.sum(torch.from_numpy(summed))
        return summed

    def moments(self, values: Tensor, is_counted: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of all workers' counted `values` [..., rows], as [..., 1].

        All must call this together.
        """

        def mean(terms: Tensor) -> Tensor:
            sums = torch.stack([terms, torch.ones_like(terms)]).where(is_counted, 0).sum(-1, True)
            self.peers.sum(sums)
            return sums[0] / sums[1]

        centre = mean(values.double())
        return centre.float(), mean((values - centre).square()).float()

    def key(self, policy: str) -> str:
        """Return the name under which a checkpoint holds what this worker keeps for a policy."""
        return f"{policy}, learner {self.rank + 1} of {self.count}"

    def rng(self, seed: int) -> np.random.Generator:
        """Return a generator that differs between learners, from a seed that they share."""
        return np.random.default_rng([seed, self.rank])

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return `array` on this learner's device. On a CPU it may share the array's memory."""
        return tensor_of(array, self.device)
