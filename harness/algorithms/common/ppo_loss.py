"""PPO's clipped objective (Schulman et al., 2017). A test holds it equal to RLlib's own."""

import math
from collections.abc import Mapping

import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

STATISTICS = ("policy_loss", "value_loss", "entropy", "kl", "clipped")


def ppo_loss(
    log_probs: Tensor,
    entropies: Tensor,
    values: Tensor,
    batch: Mapping[str, Tensor],
    clip: float | None,
    value_weight: float,
    entropy_weight: float,
) -> tuple[Tensor, Tensor]:
    """The loss, and the `STATISTICS` as one vector. Every input has one number for each row.

    Without `clip` it is the plain policy gradient.
    """
    log_ratio = log_probs - batch[Columns.ACTION_LOGP]
    gains, errors = batch[Columns.ADVANTAGES], values - batch[Columns.VALUE_TARGETS]
    if (mask := batch.get(Columns.LOSS_MASK)) is not None:
        log_ratio, gains, errors, entropies = (
            column[mask] for column in (log_ratio, gains, errors, entropies)
        )
    ratio = log_ratio.exp()
    if clip is None:
        policy_loss, clip = -(gains * log_ratio).mean(), math.inf
    else:
        policy_loss = -torch.min(gains * ratio, gains * ratio.clamp(1 - clip, 1 + clip)).mean()
    value_loss, entropy = errors.square().mean(), entropies.mean()
    with torch.no_grad():
        change = ratio - 1
        kl, clipped = (change - log_ratio).mean(), (change.abs() > clip).float().mean()
        statistics = torch.stack([policy_loss, value_loss, entropy, kl, clipped])
    return policy_loss + value_weight * value_loss - entropy_weight * entropy, statistics
