"""PPO (Schulman et al., 2017). APPO and IMPALA are the same rule with other settings.

With `max_lag`, samples are older than the weights, and V-trace takes the place of GAE. Without
`clip`, as in IMPALA, the objective is the plain policy gradient.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from harness.algorithms.base import Algorithm, Loss, Schedules
from harness.algorithms.common.minibatches import (
    Critic,
    Minibatch,
    OnPolicyData,
    ValueFunction,
    as_played_by,
    own_critic,
)
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.step_source import StepSource
from harness.algorithms.steps import Steps
from harness.data.trajectories import Fragment, TrainBatch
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
    # It takes the arguments of `Ppo.loss_terms`, and returns its result if the kernels have that.
    known_terms: Callable[..., dict[str, Tensor] | None] | None = None


class Ppo(Algorithm[PolicyGradientSpec, Any, Any]):
    """Several epochs of minibatch steps on each batch, which is then discarded.

    Its data is an `OnPolicyData` and its minibatch a `Minibatch`. With `Needs.joint_loss`, each is
    a dict of those by policy.
    """

    Settings = PpoSpec
    takes_borrowed_rows = True

    def __init__(
        self, spec: PolicyGradientSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        if self.replaces_any("joint_terms") and not spec.needs.joint_loss:
            raise ValueError("joint_terms needs joint_loss in the `needs` of its Settings")
        self.signal_head = self._make_signal_head() if spec.signals else None
        # The clip of the last loss, for the statistics.
        self.last_clip: float | None = None
        # It keeps the tensor of the present weights alive, which a CUDA graph goes on reading.
        self._factors = functools.lru_cache(1)(_constant)

    def replaces_any(self, *methods: str) -> bool:
        """Return whether any of these methods is not `Ppo`'s own."""
        own = [getattr(getattr(self, name), "__func__", None) for name in methods]
        return own != [getattr(Ppo, name) for name in methods]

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
        policies = len(self.networks.keys() & self.learner.agent_steps.keys()) or 1
        return min(math.ceil(agent_steps / policies / self.spec.minibatch_size), units // policies)

    def prepare_batch(self, batch: TrainBatch) -> Any:
        critic = self.with_signals(own_critic)
        data = {
            name: OnPolicyData(self.source(batch, name), self.networks[name], self.spec, critic)
            for name in filter(batch.fragments.__contains__, self.networks)
        }
        return data if self.spec.needs.joint_loss else data[self.policy]

    def estimate_guest(self, fragment: Fragment, policy: str, index: int) -> None:
        """Let a policy's critic find values and advantages for what trains nobody in its slots."""
        network, spec = self.networks[policy], self.spec.model_copy(update={"max_lag": 0})
        fragment = as_played_by(fragment, network.description)
        source = StepSource(fragment, network.description, self.learner, None, policy, index)
        OnPolicyData(source, network, spec)

    def before_steps(self, data: Any, schedules: Schedules) -> None:
        for own in _each(data) if self.replaces_any("adjust_advantages") else ():
            own.adjust(lambda steps: self.adjust_advantages(steps, schedules))

    def adjust_advantages(self, steps: Steps, schedules: Schedules) -> Tensor:
        """Return the advantages [rows] to train on, for all of a policy's steps on this worker."""
        return steps.standardised(steps.advantages, floor=self.spec.advantage_floor)

    def minibatches(self, data: Any, count: int, seed: int) -> Iterator[Any]:
        # With one seed, policies that have decided at the same env steps get the same ones.
        series = [
            own.minibatches(own.shuffled_parts(count, self.spec.epochs, self.learner.rng(seed)))
            for own in _each(data)
        ]
        if not isinstance(data, dict):
            return series[0]
        return (dict(zip(data, each, strict=True)) for each in zip(*series, strict=True))

    def gradient_share(self, minibatch: Any) -> float:
        if isinstance(minibatch, dict):
            return fmean(own.share for own in minibatch.values())
        return float(minibatch.share)

    def loss(self, minibatch: Any, schedules: Schedules) -> Loss:
        """Return the weighted sum of the means of `loss_terms`, which are also its statistics.

        A joint loss is the sum of each policy's, and of the `joint_terms`.
        """
        if not isinstance(minibatch, dict):
            return self._loss_of(minibatch, self.outputs(minibatch), schedules)
        outputs = {name: self.outputs(own) for name, own in minibatch.items()}
        found = [(self._loss_of(m, outputs[m.policy], schedules), m) for m in minibatch.values()]
        if share := self.gradient_share(minibatch):  # Rows that count for nothing may give NaN.
            found = [(result, own) for result, own in found if own.share]
        total: Any = sum(loss * own.share / (share or 1) for (loss, _), own in found)
        tables = [terms for (_, terms), _ in found]
        statistics = {name: torch.stack([own[name] for own in tables]).mean() for name in tables[0]}
        weights = self.loss_weights(schedules)
        for name, term in self.joint_terms(minibatch, outputs, schedules).items():
            if not isinstance(term, Tensor) or term.ndim:
                raise RunError(f"The joint term `{name}` must be a tensor with a single value.")
            total, statistics[name] = total + weights.get(name, 1) * term, term.detach()
        return total, statistics

    def joint_terms(
        self,
        minibatches: Mapping[str, Minibatch],
        outputs: Mapping[str, Outputs],
        schedules: Schedules,
    ) -> dict[str, Tensor]:
        """Return any terms of a joint loss that span policies, by name. Each is a single value."""
        return {}

    def _loss_of(self, minibatch: Minibatch, outputs: Outputs, schedules: Schedules) -> Loss:
        minibatch.new_log_probs.copy_(outputs.log_probs.detach())
        self.last_clip = schedules.get("clip", math.inf)
        terms = self.loss_terms(minibatch, outputs, schedules)
        table = torch.stack([by_row(name, term, minibatch) for name, term in terms.items()])
        if minibatch.mask is not None:
            table = table.where(minibatch.mask, 0)
        means = table.float() @ minibatch.weights
        weights = self.loss_weights(schedules)
        factors = self._factors(tuple(weights.get(name, 1) for name in terms), means.device)
        return means @ factors, dict(zip(terms, means.detach().unbind(), strict=True))

    def loss_weights(self, schedules: Schedules) -> dict[str, float]:
        """Return the weights of the loss's terms, by name. Any other term has the weight 1."""
        return {"value_loss": self.spec.value_weight, "entropy": -schedules["entropy"]}

    def outputs(self, minibatch: Minibatch) -> Outputs:
        """Run the network on a minibatch."""
        network = self.networks[minibatch.policy] if len(self.networks) > 1 else self.network
        outputs = network.outputs(minibatch.observations, minibatch.rnn_state)
        distribution = HybridDistribution(outputs.logits, network.codec)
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
        if outputs.known_terms and (terms := outputs.known_terms(minibatch, outputs, schedules)):
            return terms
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

    def batch_statistics(self, data: Any) -> dict[str, float | None]:
        """Return those of the one policy, or with a joint loss the means over the policies."""
        tables = [self._statistics_of(own) for own in _each(data)]
        columns = {name: [own[name] for own in tables] for name in tables[0]}
        known = {
            n: [v for v in own if v is not None and not math.isnan(v)] for n, own in columns.items()
        }
        return {name: fmean(own) if own else None for name, own in known.items()}

    def _statistics_of(self, data: OnPolicyData) -> dict[str, float | None]:
        statistics = {"explained_variance": data.explained_variance()}
        if self.last_clip is not None:
            log_ratios, weights = data.log_ratios()
            changes = log_ratios.expm1()
            statistics["kl"] = float(((changes - log_ratios) * weights).sum())
            statistics["clipped"] = float(((changes.abs() > self.last_clip) * weights).sum())
        return statistics


def _each(data: OnPolicyData | dict[str, OnPolicyData]) -> list[OnPolicyData]:
    return list(data.values()) if isinstance(data, dict) else [data]


def by_row(name: str, term: Tensor, minibatch: Minibatch) -> Tensor:
    """Return a term of the loss as [rows]."""
    shape = minibatch.rows.shape
    if not isinstance(term, Tensor) or term.shape not in (shape, ()):
        given = list(term.shape) if isinstance(term, Tensor) else type(term).__name__
        raise RunError(
            f"The loss term `{name}` must be a tensor with a value for each of the minibatch's "
            f"{len(minibatch.rows)} rows, or a single value, not {given}."
        )
    return term if term.ndim else term.to(minibatch.weights.device).expand(shape)


def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)
