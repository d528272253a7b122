"""The action distribution in torch, for losses."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from harness.policy.description import MASK_PENALTY
from harness.policy.spaces import ActionCodec

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class HybridDistribution:
    """Categorical branches and a diagonal Gaussian, from `logits` [rows, codec.logit_count]."""

    def __init__(self, logits: Tensor, codec: ActionCodec) -> None:
        self._continuous = codec.continuous
        sizes = [*codec.branches, codec.continuous, codec.continuous]
        *branches, self.mean, self.log_std = logits.split_with_sizes(sizes, 1)
        # Each branch is [its size, rows], since torch is slow along a short last axis.
        self._branch_logits = [branch.T for branch in branches]
        self._log_probs = [branch.log_softmax(0) for branch in self._branch_logits]
        if codec.continuous:  # [rows]: minus the log of the Gaussian's density at its mean.
            self._log_width = self.log_std.sum(1) + codec.continuous * _HALF_LOG_TAU

    @property
    def branch_log_probs(self) -> list[Tensor]:
        """For each branch: [rows, its size]."""
        return [log_probs.T for log_probs in self._log_probs]

    def logp(self, actions: Tensor) -> Tensor:
        """Return the log-probability [rows] of `actions` [rows, codec.width]."""
        terms = [
            log_probs.gather(0, actions[None, :, branch].long()).squeeze(0)
            for branch, log_probs in enumerate(self._log_probs)
        ]
        if self._continuous:
            noise = (actions[:, len(terms) :] - self.mean) / self.log_std.exp()
            terms.append(-self._log_width.add((noise * noise).sum(1), alpha=0.5))
        return sum(terms[1:], terms[0])

    def logp_squashed(self, drawn: Tensor) -> Tensor:
        """Return the log-probability [rows] of `drawn`, after tanh of its continuous part."""
        return self.logp(drawn) - _log_slope_of_tanh(drawn[:, len(self._log_probs) :]).sum(1)

    def entropy(self) -> Tensor:
        """Return the entropy [rows], summed over the branches and the continuous actions."""
        terms = [-(log_probs.exp() * log_probs).sum(0) for log_probs in self._log_probs]
        if self._continuous:
            terms.append(self._log_width + self._continuous / 2)
        return sum(terms[1:], terms[0])

    def allowed_counts(self) -> list[Tensor]:
        """Return for each branch how many of its actions are not masked [rows]."""
        return [
            (logits > logits.amax(0) - MASK_PENALTY / 2).sum(0) for logits in self._branch_logits
        ]

    def rsample_squashed(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draw the continuous actions as tanh(mean + std × noise), keeping their gradients.

        Return them [rows, codec.continuous], and their negative log-probability [rows].
        """
        noise = torch.randn(self.mean.shape, generator=generator, device=self.mean.device)
        raw = self.mean + self.log_std.exp() * noise
        neg_log_prob = 0.5 * noise**2 + self.log_std + _HALF_LOG_TAU + _log_slope_of_tanh(raw)
        return raw.tanh(), neg_log_prob.sum(1)


def _log_slope_of_tanh(values: Tensor) -> Tensor:
    """Return log(1 − tanh²), in a form that stays finite."""
    return 2 * (math.log(2) - values - functional.softplus(-2 * values))
