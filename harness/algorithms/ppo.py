"""PPO (Schulman et al., 2017). APPO and IMPALA are the same rule with other settings.

With `max_lag`, samples are older than the weights, and V-trace takes the place of GAE. Without
`clip`, as in IMPALA, the objective is the plain policy gradient.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from harness.algorithms.base import Algorithm, Loss, Schedules
from harness.algorithms.common.minibatches import Minibatch, OnPolicyData, unit_count
from harness.data.trajectories import TrainBatch
from harness.policy.distributions.torch_form import HybridDistribution
from harness.spec.blocks.algorithms import PolicyGradientSpec


class Ppo(Algorithm[PolicyGradientSpec, OnPolicyData, Minibatch]):
    """Several epochs of minibatch steps on each batch, which is then discarded."""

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
        return OnPolicyData(batch.fragments[self.policy], self.network, self.spec, self.learner)

    def minibatches(self, data: OnPolicyData, count: int, seed: int) -> Iterator[Minibatch]:
        return data.minibatches(
            data.shuffled_parts(count, self.spec.epochs, self.learner.rng(seed))
        )

    def loss(self, minibatch: Minibatch, schedules: Schedules) -> Loss:
        logits, features, _ = self.network(minibatch.observations, minibatch.rnn_state)
        distribution = HybridDistribution(logits, self.network.codec)
        return ppo_loss(
            distribution.logp(minibatch.actions),
            distribution.entropy(),
            minibatch.critic(minibatch.rows, features),
            minibatch,
            schedules.get("clip"),
            self.spec.value_weight,
            schedules["entropy"],
        )

    def batch_statistics(self, data: OnPolicyData) -> dict[str, float | None]:
        return {"explained_variance": data.explained_variance}


def ppo_loss(
    log_probs: Tensor,
    entropies: Tensor,
    values: Tensor,
    minibatch: Minibatch,
    clip: float | None,
    value_weight: float,
    entropy_weight: float,
) -> Loss:
    """Return PPO's loss and its statistics. A test holds the loss equal to RLlib's.

    `log_probs`, `entropies` and `values` are [rows], from the present weights. With A the
    advantages and r = exp(log_probs − minibatch.log_probs), the loss is the mean over rows of

        −min(r A, clamp(r, 1 − clip, 1 + clip) A) + value_weight (V − target)² − entropy_weight H

    Without `clip`, the first term is −A log r.
    """
    log_ratio = log_probs - minibatch.log_probs
    advantages = minibatch.advantages
    value_errors = values - minibatch.value_targets
    if minibatch.mask is not None:
        log_ratio, advantages, value_errors, entropies = (
            column[minibatch.mask] for column in (log_ratio, advantages, value_errors, entropies)
        )
    ratio = log_ratio.exp()
    if clip is None:
        policy_loss = -(advantages * log_ratio).mean()
    else:
        unclipped = advantages * ratio
        policy_loss = -torch.min(unclipped, advantages * ratio.clamp(1 - clip, 1 + clip)).mean()
    value_loss = value_errors.square().mean()
    entropy = entropies.mean()
    with torch.no_grad():
        change = ratio - 1
        statistics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": (change - log_ratio).mean(),
            "clipped": (change.abs() > (math.inf if clip is None else clip)).float().mean(),
        }
    return policy_loss + value_weight * value_loss - entropy_weight * entropy, statistics
