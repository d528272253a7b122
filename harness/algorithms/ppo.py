"""PPO (Schulman et al., 2017). APPO and IMPALA are the same rule with other settings.

With `max_lag`, samples are older than the weights, and V-trace takes the place of GAE. Without
`clip`, as in IMPALA, the objective is the plain policy gradient.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.algorithms.base import Algorithm, Loss, Schedules
from harness.algorithms.common.minibatches import (
    Critic,
    Minibatch,
    OnPolicyData,
    ValueFunction,
    own_critic,
)
from harness.algorithms.learner_info import LearnerInfo
from harness.data.trajectories import TrainBatch
from harness.errors import RunError
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.layers import initialised
from harness.policy.network import NetworkOutputs, PolicyNetwork
from harness.spec.blocks.algorithms import PolicyGradientSpec, PpoSpec


@dataclass(frozen=True)
class Outputs:
    """What the present weights give for a minibatch. Tensors are [rows, ...]."""

    logits: Tensor
    # Of the actions that were taken.
    log_probs: Tensor
    entropies: Tensor
    values: Tensor
    # What the value head is given. For a network of the user's, that is only the value.
    features: Tensor
    # The further outputs of a user's network, by name.
    extras: dict[str, Tensor]
    # [rows, heads − 1]: what the `Critic` gives besides `values`, if anything.
    other_values: Any


class Ppo(Algorithm[PolicyGradientSpec, OnPolicyData, Minibatch]):
    """Several epochs of minibatch steps on each batch, which is then discarded."""

    Settings = PpoSpec

    def __init__(
        self, spec: PolicyGradientSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        self.signal_head = self._make_signal_head() if spec.signals else None
        # The clip of the last loss, for the statistics.
        self.last_clip: float | None = None

    def _make_signal_head(self) -> nn.Module | None:
        return initialised(nn.Linear(self.network.trunk.size, len(self.spec.signals)), gain=0.1)

    def with_signals(self, critic: Critic) -> Critic:
        """Return a critic that also gives the values of the signals, if there are any."""
        if (head := self.signal_head) is None:
            return critic

        def extended(values: ValueFunction, outputs: NetworkOutputs) -> Tensor:
            return torch.column_stack([values(outputs), head(outputs.critic_features)])

        return lambda rows: [functools.partial(extended, each) for each in critic(rows)]

    def count_minibatches(self, agent_steps: int, units: int, agent_steps_before: int) -> int:
        """Return the minibatches in each epoch. None of them may be empty on all workers."""
        return min(super().count_minibatches(agent_steps, units, agent_steps_before), units)

    def prepare_batch(self, batch: TrainBatch) -> OnPolicyData:
        critic = self.with_signals(own_critic)
        return OnPolicyData(self.source(batch, self.policy), self.network, self.spec, critic)

    def minibatches(self, data: OnPolicyData, count: int, seed: int) -> Iterator[Minibatch]:
        return data.minibatches(
            data.shuffled_parts(count, self.spec.epochs, self.learner.rng(seed))
        )

    def gradient_share(self, minibatch: Minibatch) -> float:
        return minibatch.share

    def loss(self, minibatch: Minibatch, schedules: Schedules) -> Loss:
        """Return the weighted sum of the means of `loss_terms`, which are also its statistics."""
        outputs = self.outputs(minibatch)
        minibatch.new_log_probs.copy_(outputs.log_probs.detach())
        self.last_clip = schedules.get("clip", math.inf)
        terms = self.loss_terms(minibatch, outputs, schedules)
        table = torch.stack([_by_row(name, term, minibatch) for name, term in terms.items()])
        if minibatch.mask is not None:
            table = table.where(minibatch.mask, 0)
        means = table.float() @ minibatch.weights
        weights = self.loss_weights(schedules)
        factors = _constant(tuple(weights.get(name, 1) for name in terms), means.device)
        return means @ factors, dict(zip(terms, means.detach().unbind(), strict=True))

    def loss_weights(self, schedules: Schedules) -> dict[str, float]:
        """Return the weights of the loss's terms, by name. Any other term has the weight 1."""
        return {"value_loss": self.spec.value_weight, "entropy": -schedules["entropy"]}

    def outputs(self, minibatch: Minibatch) -> Outputs:
        """Run the network on a minibatch."""
        outputs = self.network.outputs(minibatch.observations, minibatch.rnn_state)
        distribution = HybridDistribution(outputs.logits, self.network.codec)
        log_probs, entropies = distribution.logp(minibatch.actions), distribution.entropy()
        values, others = minibatch.critic(outputs), None
        if values.ndim > 1:
            values, others = values[:, 0], values[:, 1:]
        features, extras = outputs.critic_features, outputs.extras
        return Outputs(outputs.logits, log_probs, entropies, values, features, extras, others)

    def loss_terms(
        self, minibatch: Minibatch, outputs: Outputs, schedules: Schedules
    ) -> dict[str, Tensor]:
        """Return the terms of the loss by name, each [rows]. A test holds them equal to RLlib's.

        With A the advantage and r the ratio of the action's probability to its earlier one:

            policy_loss  −min(r A, clamp(r, 1 − clip, 1 + clip) A), or without `clip`, −A log r
            value_loss   (V − target)², or its mean over the game's reward and the signals
            entropy      H
        """
        log_ratio = outputs.log_probs - minibatch.log_probs
        if minibatch.mask is not None:  # An overflow in a row that is left out would give NaN.
            log_ratio = log_ratio * minibatch.mask
        advantages = minibatch.advantages
        if (clip := schedules.get("clip")) is None:
            objective = advantages * log_ratio
        else:
            # The clip binds only where the advantage would gain by it, which is at A + clip |A|.
            most = advantages.add(advantages.abs(), alpha=clip)
            objective = (advantages * log_ratio.exp()).clamp_max(most)
        errors = outputs.values - minibatch.value_targets
        errors = errors * errors
        if (targets := minibatch.signal_targets) is not None:
            others = (outputs.other_values[:, : targets.shape[1]] - targets).square()
            errors = torch.column_stack([errors, others]).mean(1)
        return {"policy_loss": -objective, "value_loss": errors, "entropy": outputs.entropies}

    def batch_statistics(self, data: OnPolicyData) -> dict[str, float | None]:
        statistics = {"explained_variance": data.explained_variance()}
        if self.last_clip is not None:
            log_ratios, weights = data.log_ratios()
            changes = log_ratios.expm1()
            statistics["kl"] = float(((changes - log_ratios) * weights).sum())
            statistics["clipped"] = float(((changes.abs() > self.last_clip) * weights).sum())
        return statistics


def _by_row(name: str, term: Tensor, minibatch: Minibatch) -> Tensor:
    """Return a term of the loss as [rows]."""
    shape = minibatch.rows.shape
    if not isinstance(term, Tensor) or term.shape not in (shape, ()):
        given = list(term.shape) if isinstance(term, Tensor) else type(term).__name__
        raise RunError(
            f"The loss term `{name}` must be a tensor with a value for each of the minibatch's "
            f"{len(minibatch.rows)} rows, or a single value, not {given}."
        )
    return term if term.ndim else term.to(minibatch.weights.device).expand(shape)


@functools.lru_cache(256)
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)
