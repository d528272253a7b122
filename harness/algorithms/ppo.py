"""PPO (Schulman et al., 2017). APPO and IMPALA are the same rule with other settings.

With `max_lag`, samples are older than the weights, and V-trace takes the place of GAE. Without
`clip`, as in IMPALA, the objective is the plain policy gradient.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from harness.algorithms.base import Algorithm, Loss, Schedules
from harness.algorithms.common.minibatches import Critic, Minibatch, OnPolicyData, unit_count
from harness.algorithms.learner_info import LearnerInfo
from harness.data.trajectories import TrainBatch
from harness.errors import RunError
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.layers import initialised
from harness.policy.network import PolicyNetwork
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
    # [rows, heads − 1]: what the `Critic` gives besides `values`.
    other_values: Tensor


class Ppo(Algorithm[PolicyGradientSpec, OnPolicyData, Minibatch]):
    """Several epochs of minibatch steps on each batch, which is then discarded."""

    Settings = PpoSpec

    def __init__(
        self, spec: PolicyGradientSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        self.signal_head = self._make_signal_head() if spec.signals else None

    def _make_signal_head(self) -> nn.Module | None:
        return initialised(nn.Linear(self.network.trunk.size, len(self.spec.signals)), gain=0.1)

    def with_signals(self, critic: Critic) -> Critic:
        """Return a critic that also gives the values of the signals, if there are any."""
        if (head := self.signal_head) is None:
            return critic
        return lambda rows, features: torch.column_stack([critic(rows, features), head(features)])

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
        critic = self.with_signals(lambda rows, features: self.network.values(features))
        return OnPolicyData(self.source(batch, self.policy), self.network, self.spec, critic)

    def minibatches(self, data: OnPolicyData, count: int, seed: int) -> Iterator[Minibatch]:
        return data.minibatches(
            data.shuffled_parts(count, self.spec.epochs, self.learner.rng(seed))
        )

    def loss(self, minibatch: Minibatch, schedules: Schedules) -> Loss:
        """Return the weighted sum of the means of `loss_terms`, which are also its statistics."""
        outputs = self.outputs(minibatch)
        mask = minibatch.mask
        terms = self.loss_terms(minibatch, outputs, schedules)
        means = {name: _mean(name, term, minibatch) for name, term in terms.items()}
        weights = self.loss_weights(schedules)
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

    def loss_weights(self, schedules: Schedules) -> dict[str, float]:
        """Return the weights of the loss's terms, by name. Any other term has the weight 1."""
        return {"value_loss": self.spec.value_weight, "entropy": -schedules["entropy"]}

    def outputs(self, minibatch: Minibatch) -> Outputs:
        """Run the network on a minibatch."""
        outputs = self.network.outputs(minibatch.observations, minibatch.rnn_state)
        distribution = HybridDistribution(outputs.logits, self.network.codec)
        log_probs, entropies = distribution.logp(minibatch.actions), distribution.entropy()
        values = minibatch.critic(minibatch.rows, outputs.critic_features).view(len(log_probs), -1)
        return Outputs(
            outputs.logits,
            log_probs,
            entropies,
            values[:, 0],
            outputs.critic_features,
            outputs.extras,
            values[:, 1:],
        )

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
            ratio = log_ratio.exp()
            objective = torch.min(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))
        errors = (outputs.values - minibatch.value_targets).square()
        if (targets := minibatch.signal_targets) is not None:
            others = (outputs.other_values[:, : targets.shape[1]] - targets).square()
            errors = torch.column_stack([errors, others]).mean(1)
        return {"policy_loss": -objective, "value_loss": errors, "entropy": outputs.entropies}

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
