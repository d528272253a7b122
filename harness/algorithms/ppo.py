"""PPO (Schulman et al., 2017). APPO and IMPALA are the same rule with other settings.

With `max_lag`, samples are older than the weights, and V-trace takes the place of GAE. Without
`clip`, as in IMPALA, the objective is the plain policy gradient.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.algorithms.base import Algorithm, Loss, Schedules
from harness.algorithms.common.minibatches import Minibatch, OnPolicyData, unit_count
from harness.data.trajectories import TrainBatch
from harness.errors import RunError
from harness.policy.distributions.torch_form import HybridDistribution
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


class Ppo(Algorithm[PolicyGradientSpec, OnPolicyData, Minibatch]):
    """Several epochs of minibatch steps on each batch, which is then discarded."""

    Settings = PpoSpec

    @classmethod
    def count_minibatches(
        cls,
        spec: PolicyGradientSpec,
        batch: TrainBatch,
        shards: Sequence[TrainBatch],
        agent_steps_before: int,
    ) -> int:
        """Return the minibatches in each epoch. None of them may be empty on any learner."""
        units = [unit_count(fragment) for shard in shards for fragment in shard.fragments.values()]
        return min(math.ceil(batch.agent_steps / spec.minibatch_size), *units)

    def prepare_batch(self, batch: TrainBatch) -> OnPolicyData:
        return OnPolicyData(self.source(batch, self.policy), self.network, self.spec)

    def minibatches(self, data: OnPolicyData, count: int, seed: int) -> Iterator[Minibatch]:
        return data.minibatches(
            data.shuffled_parts(count, self.spec.epochs, self.learner.rng(seed))
        )

    def loss(self, minibatch: Minibatch, schedules: Schedules) -> Loss:
        """Return the sum of the means of `loss_terms`, which are also its statistics.

        `value_loss` is weighted by `value_weight`, and `entropy` by minus its weight.
        """
        outputs = self.outputs(minibatch)
        mask = minibatch.mask
        terms = self.loss_terms(minibatch, outputs, schedules)
        means = {name: _mean(name, term, minibatch) for name, term in terms.items()}
        weights = {"value_loss": self.spec.value_weight, "entropy": -schedules["entropy"]}
        first, *others = (m * weights[n] if n in weights else m for n, m in means.items())
        with torch.no_grad():
            log_ratio = outputs.log_probs - minibatch.log_probs
            log_ratio = log_ratio if mask is None else log_ratio[mask]
            change = log_ratio.exp() - 1
            statistics = {
                "kl": (change - log_ratio).mean(),
                "clipped": (change.abs() > schedules.get("clip", math.inf)).float().mean(),
            }
        return sum(others, first), statistics | means

    def outputs(self, minibatch: Minibatch) -> Outputs:
        """Run the network on a minibatch."""
        outputs = self.network.outputs(minibatch.observations, minibatch.rnn_state)
        distribution = HybridDistribution(outputs.logits, self.network.codec)
        return Outputs(
            outputs.logits,
            distribution.logp(minibatch.actions),
            distribution.entropy(),
            minibatch.critic(minibatch.rows, outputs.critic_features),
            outputs.critic_features,
            outputs.extras,
        )

    def loss_terms(
        self, minibatch: Minibatch, outputs: Outputs, schedules: Schedules
    ) -> dict[str, Tensor]:
        """Return the terms of the loss by name, each [rows]. A test holds them equal to RLlib's.

        With A the advantage and r the ratio of the action's probability to its earlier one:

            policy_loss  −min(r A, clamp(r, 1 − clip, 1 + clip) A), or without `clip`, −A log r
            value_loss   (V − target)²
            entropy      H
        """
        log_ratio = outputs.log_probs - minibatch.log_probs
        if minibatch.mask is not None:  # An overflow in a row that is left out would give NaN.
            log_ratio = log_ratio * minibatch.mask
        advantages = minibatch.advantages
        if (clip := schedules.get("clip")) is None:
            objective = advantages * log_ratio
        else:
            ratio = log_ratio.exp()
            objective = torch.min(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))
        return {
            "policy_loss": -objective,
            "value_loss": (outputs.values - minibatch.value_targets).square(),
            "entropy": outputs.entropies,
        }

    def batch_statistics(self, data: OnPolicyData) -> dict[str, float | None]:
        return {"explained_variance": data.explained_variance}


def _mean(name: str, term: Tensor, minibatch: Minibatch) -> Tensor:
    """Return a term's mean over the rows that are trained on."""
    if not isinstance(term, Tensor) or term.shape not in ((), minibatch.rows.shape):
        given = list(term.shape) if isinstance(term, Tensor) else type(term).__name__
        raise RunError(
            f"The loss term `{name}` must be a tensor with a value for each of the minibatch's "
            f"{len(minibatch.rows)} rows, or a single value, not {given}."
        )
    return (term if minibatch.mask is None or not term.shape else term[minibatch.mask]).mean()
