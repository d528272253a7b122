"""What DQN and SAC share: a buffer of past transitions, and target networks."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from torch import nn

from harness.algorithms.base import Algorithm
from harness.algorithms.common.minibatches import on_device
from harness.data.messages import Shard
from harness.data.trajectories import Fragment
from harness.spec.algorithm import AlgorithmSpec
from harness.store.formats import Arrays

# A minibatch's key for what the value of its next observation is multiplied by.
DISCOUNTS = "discounts"


class ReplayBuffer:
    """A ring of a fragment's rows. A row's successors are newer, so they outlast it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._inputs: Arrays = {}
        self._steps: Arrays = {}
        self._added = 0
        self._decisions = np.empty(0, int)

    def __len__(self) -> int:
        return len(self._decisions)

    def add(self, fragment: Fragment, gamma: float, n_step: int) -> None:
        steps = {"action": fragment.steps["action"], **n_step_returns(fragment, gamma, n_step)}
        count = min(self._capacity, len(steps["action"]))
        places = (self._added + np.arange(count)) % self._capacity
        for ring, table in [(self._inputs, fragment.inputs), (self._steps, steps)]:
            for name, column in table.items():
                if name not in ring:
                    ring[name] = np.zeros((self._capacity, *column.shape[1:]), column.dtype)
                ring[name][places] = column[-count:]
        self._added += count
        self._decisions = np.flatnonzero(self._steps["ahead"])

    def sample(self, size: int, rng: np.random.Generator) -> tuple[Arrays, Arrays, Arrays]:
        """The inputs, the steps, and the inputs that came next."""
        rows = self._decisions[rng.integers(len(self), size=size)]
        steps = {name: column[rows] for name, column in self._steps.items()}
        now, later = (
            {name: column[places] for name, column in self._inputs.items()}
            for places in (rows, (rows + steps["ahead"]) % self._capacity)
        )
        return now, steps, later


def n_step_returns(fragment: Fragment, gamma: float, n_step: int) -> Arrays:
    """By row t, with k = min(n_step, the decisions left in its sequence):

    `ahead` is k, `reward` is Σ γ^i r[t+i] for i < k, and `discount` is γ^k, or 0 at a termination.
    """
    counts, rewards = fragment.row_counts, fragment.steps["reward"]
    left = np.repeat(counts.cumsum() - 1, counts) - np.arange(len(rewards))
    ahead = np.minimum(left, n_step)
    total = sum(gamma**i * np.roll(rewards, -i) * (i < ahead) for i in range(n_step))
    ends = np.repeat(fragment.sequences["terminated"], counts) & (ahead == left)
    discount = np.where(ends, 0, gamma**ahead)
    return {
        "ahead": ahead,
        "reward": np.asarray(total, np.float32),
        "discount": discount.astype(np.float32),
    }


def target_of(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).requires_grad_(False)


class OffPolicyAlgorithm(Algorithm):
    """Its helpers have a `target`, which follows the network that `followed` gives."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.buffer = ReplayBuffer(max(2, self.spec.replay_size // self.learners))
        pair = self.followed(), self.module.helpers.target
        self._weights, self._targets = (list(each.parameters()) for each in pair)
        self._statistics = list(zip(*(each.buffers() for each in pair), strict=True))

    def followed(self) -> nn.Module:
        return self.module.network

    @staticmethod
    def count_minibatches(
        spec: AlgorithmSpec, whole: Fragment, parts: Sequence[Fragment], before: int
    ) -> int:
        """Counted from the end of the warm-up, so that fractions of a step add up."""
        due = [max(0, steps - spec.warmup) for steps in (before, before + whole.agent_steps)]
        then, now = (math.floor(steps / spec.agent_steps_per_gradient) for steps in due)
        return now - then

    @classmethod
    def take_in(cls, methods: Mapping[str, Any], shard: Shard) -> None:
        for name in methods.keys() & shard.fragments.keys():
            own = methods[name]
            own.buffer.add(shard.fragments[name], own.spec.gamma, own.spec.n_step)
            for source, target in own._statistics:
                target.copy_(source)

    def minibatches(self, count: int, seed: int) -> Iterator[dict[str, Any]]:
        rng, size = self.own_rng(seed), -(-self.spec.minibatch_size // self.learners)
        self.noise = torch.Generator(self.device).manual_seed(int(rng.integers(2**31)))
        for _ in range(count):
            now, steps, later = (
                {name: on_device(column, self.device) for name, column in table.items()}
                for table in self.buffer.sample(size, rng)
            )
            yield {
                Columns.OBS: now,
                Columns.NEXT_OBS: later,
                Columns.ACTIONS: steps["action"],
                Columns.REWARDS: steps["reward"] * self.spec.reward_scale,
                DISCOUNTS: steps["discount"],
            }

    @torch.no_grad()
    def after_step(self) -> None:
        torch._foreach_lerp_(self._targets, self._weights, self.spec.tau)

    def finish(self) -> dict[str, float | None]:
        return {"replay_size": len(self.buffer) * self.learners}
