"""Soft actor-critic (Haarnoja et al., 2018) for continuous, discrete and hybrid actions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from torch import Tensor, nn
from torch.nn import functional

from harness.algorithms.common.replay import DISCOUNTS, OffPolicyAlgorithm, target_of
from harness.policy.description import MASK_PENALTY, PolicyDescription
from harness.policy.layers import initialised
from harness.policy.network import PolicyNetwork, Trunk, TrunkInputs
from harness.spec.algorithm import AlgorithmSpec

# The entropy aimed at: this share of the most that the choices allow, and this for each number.
_CHOICE_ENTROPY, _NUMBER_ENTROPY = 0.2, -1.0


class TwinCritics(nn.Module):
    """Each takes the numbers, and gives a base value and what each choice adds to it."""

    def __init__(self, network: PolicyNetwork, description: PolicyDescription) -> None:
        super().__init__()
        codec = description.codec()
        sizes = network.vector_size, network.recalled_size + codec.numbers
        trunks = [Trunk(description, *sizes) for _ in range(2)]
        self.trunks = nn.ModuleList(trunks)
        self.heads = nn.ModuleList(
            initialised(nn.Linear(trunk.size, 1 + sum(codec.branches)), gain=0.1)
            for trunk in trunks
        )

    def forward(self, inputs: TrunkInputs, numbers: Tensor, choices: Tensor) -> Tensor:
        """[2, batch]. `choices` are one-hot, or the probabilities, which gives the expectation."""
        given = [numbers] if inputs.previous_action is None else [inputs.previous_action, numbers]
        inputs = inputs._replace(previous_action=torch.cat(given, dim=1))
        pairs = zip(self.trunks, self.heads, strict=True)
        outputs = torch.stack([head(trunk(inputs, None)[0]) for trunk, head in pairs])
        return outputs[:, :, 0] + (outputs[:, :, 1:] * choices).sum(2)


class _Helpers(nn.Module):
    def __init__(self, critics: TwinCritics, temperature: float) -> None:
        super().__init__()
        self.critics, self.target = critics, target_of(critics)
        # For the choices, and for the numbers.
        self.log_temperatures = nn.Parameter(torch.full((2,), math.log(temperature)))


class Sac(OffPolicyAlgorithm):
    statistics = ("policy_loss", "value_loss", "entropy", "q", "temperature")

    @staticmethod
    def make_helpers(
        spec: AlgorithmSpec, network: PolicyNetwork, description: PolicyDescription
    ) -> nn.Module:
        network.value_head.requires_grad_(False)
        return _Helpers(TwinCritics(network, description), spec.temperature)

    def followed(self) -> nn.Module:
        return self.module.helpers.critics

    def loss(
        self, batch: Any, outputs: Any, schedules: Mapping[str, float]
    ) -> tuple[Tensor, Tensor]:
        network, helpers = self.module.network, self.module.helpers
        codec, temperatures = (
            self.module.codec,
            helpers.log_temperatures.detach().exp(),
        )
        with torch.no_grad():
            logits = network(batch[Columns.NEXT_OBS])[0]
            future, entropies, _ = self._play(
                helpers.target, network.prepare(batch[Columns.NEXT_OBS]), logits
            )
            goal = batch[Columns.REWARDS] + batch[DISCOUNTS] * (future + entropies @ temperatures)
        inputs, actions = network.prepare(batch[Columns.OBS]), batch[Columns.ACTIONS]
        hots = [functional.one_hot(actions[:, i].long(), n) for i, n in enumerate(codec.branches)]
        numbers = actions[:, len(codec.branches) :]
        taken = helpers.critics(inputs, numbers, torch.cat([actions[:, :0], *hots], dim=1))
        value_loss = (taken - goal).square().mean()

        # The actor learns through the critics, which must not learn from that.
        fixed = {name: weight.detach() for name, weight in helpers.critics.named_parameters()}
        value, entropies, aims = self._play(
            lambda *arguments: torch.func.functional_call(helpers.critics, fixed, arguments),
            inputs,
            outputs[Columns.ACTION_DIST_INPUTS],
        )
        policy_loss = -(value + entropies @ temperatures).mean()
        tuning_loss = helpers.log_temperatures @ (entropies - aims).detach().mean(0)
        in_use = temperatures[1] if codec.numbers else temperatures[0]
        statistics = [policy_loss, value_loss, entropies.sum(1).mean(), taken.mean(), in_use]
        return policy_loss + value_loss + tuning_loss, torch.stack(statistics).detach()

    def _play(
        self, critics: Callable[..., Tensor], inputs: TrunkInputs, logits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The policy's value by the lower twin, its two entropies and their aims [batch, 2]."""
        codec = self.module.codec
        *branches, mean, log_std = logits.split([*codec.branches, codec.numbers, codec.numbers], 1)
        log_probs = torch.cat([logits[:, :0], *(each.log_softmax(1) for each in branches)], dim=1)
        noise = torch.randn(mean.shape, generator=self.noise, device=mean.device)
        raw = mean + log_std.exp() * noise
        # log(1 − tanh²), in a form that stays finite.
        stretch = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
        surprise = 0.5 * noise**2 + log_std + 0.5 * math.log(2 * math.pi) + stretch
        entropies = torch.stack([-(log_probs.exp() * log_probs).sum(1), surprise.sum(1)], dim=1)
        aims = torch.zeros_like(entropies)
        for each in branches:
            allowed = each > each.amax(1, keepdim=True) - MASK_PENALTY / 2
            aims[:, 0] += _CHOICE_ENTROPY * allowed.sum(1).log()
        aims[:, 1] = _NUMBER_ENTROPY * codec.numbers
        return critics(inputs, raw.tanh(), log_probs.exp()).amin(0), entropies, aims
