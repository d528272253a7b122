"""The action distribution in torch, for losses."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from harness.policy.description import MASK_PENALTY
from harness.policy.spaces import ActionCodec


class HybridDistribution:
    """Categorical branches and a diagonal Gaussian, from `logits` [rows, codec.logit_count]."""

    def __init__(self, logits: Tensor, codec: ActionCodec) -> None:
        sizes = [*codec.branches, codec.continuous, codec.continuous]
        *self._branch_logits, self.mean, self.log_std = logits.split(sizes, 1)
        # For each branch: [rows, its size].
        self.branch_log_probs = [branch.log_softmax(1) for branch in self._branch_logits]
        self._is_continuous = codec.continuous > 0

    def logp(self, actions: Tensor) -> Tensor:
        """Return the log-probability [rows] of `actions` [rows, codec.width]."""
        terms = [
            log_probs.gather(1, actions[:, branch, None].long())
            for branch, log_probs in enumerate(self.branch_log_probs)
        ]
        if self._is_continuous:
            noise = (actions[:, len(terms) :] - self.mean) / self.log_std.exp()
            terms.append(-0.5 * noise**2 - self.log_std - 0.5 * math.log(2 * math.pi))
        return torch.cat(terms, 1).sum(1)

    def entropy(self) -> Tensor:
        """Return the entropy [rows], summed over the branches and the continuous actions."""
        terms = [-log_probs.exp() * log_probs for log_probs in self.branch_log_probs]
        if self._is_continuous:
            terms.append(self.log_std + 0.5 * math.log(2 * math.pi * math.e))
        return torch.cat(terms, 1).sum(1)

    def allowed_counts(self) -> list[Tensor]:
        """Return for each branch how many of its actions are not masked [rows]."""
        return [
            (logits > logits.amax(1, keepdim=True) - MASK_PENALTY / 2).sum(1)
            for logits in self._branch_logits
        ]

    def rsample_squashed(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draw the continuous actions as tanh(mean + std × noise), keeping their gradients.

        Return them [rows, codec.continuous], and their negative log-probability [rows].
        """
        noise = torch.randn(self.mean.shape, generator=generator, device=self.mean.device)
        raw = self.mean + self.log_std.exp() * noise
        # log(1 − tanh²), in a form that stays finite.
        log_det = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
        neg_log_prob = 0.5 * noise**2 + self.log_std + 0.5 * math.log(2 * math.pi) + log_det
        return raw.tanh(), neg_log_prob.sum(1)
