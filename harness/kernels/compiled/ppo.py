"""The twin of `harness.algorithms.ppo.Ppo.loss` and its gradient, for small minibatches."""

import math

import numpy as np

from envs.compiling import compiled
from harness.kernels.compiled.mlp import Outputs

TERMS = ("policy_loss", "value_loss", "entropy")
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def loss(
    outputs: Outputs,
    rows: tuple[int, int],
    branches: np.ndarray,
    actions: np.ndarray,
    columns: tuple[np.ndarray, ...],
    settings: tuple[float, ...],
    of_entropy: np.ndarray,
    means: np.ndarray,
) -> None:
    """Replace range(*rows) of `outputs` by the loss's gradient, and add its `TERMS` to `means`.

    `columns` are as in a `Minibatch`. An infinite clip is none. `of_entropy` is a row of scratch.
    """
    old_log_probs, advantages, targets, weights, new_log_probs = columns
    clip, value_factor, entropy_factor = settings
    for row in range(*rows):
        weight = weights[row]
        logits, advantage = outputs.logits[row], np.float64(advantages[row])
        new_log_probs[row], entropy = _distribution(logits, branches, actions[row], of_entropy)
        log_ratio = new_log_probs[row] - old_log_probs[row] if weight else 0.0
        objective, slope = _objective(log_ratio, advantage, clip)
        for index in range(len(logits)):
            logits[index] = weight * (entropy_factor * of_entropy[index] - slope * logits[index])
        error = outputs.values[row, 0] - targets[row]
        outputs.values[row, 0] = weight * value_factor * 2 * error
        means[0] -= weight * objective
        means[1] += weight * error * error
        means[2] += weight * entropy


@compiled
def _objective(log_ratio: float, advantage: float, clip: float) -> tuple[float, float]:
    """Return a row's objective, and its derivative by `log_ratio`."""
    if math.isinf(clip):
        return advantage * log_ratio, advantage
    gain, most = advantage * math.exp(log_ratio), advantage + clip * abs(advantage)
    return (most, 0.0) if gain > most else (gain, gain)


@compiled
def _distribution(
    logits: np.ndarray, branches: np.ndarray, action: np.ndarray, of_entropy: np.ndarray
) -> tuple[float, float]:
    """Return a row's log-probability and entropy. The first one's gradient replaces `logits`."""
    log_prob, entropy, start = 0.0, 0.0, 0
    for branch, size in enumerate(branches):
        scores, chosen = logits[start : start + size], min(max(int(action[branch]), 0), size - 1)
        largest, total, mean = scores[0], 0.0, 0.0
        for score in scores:
            largest = max(largest, score)
        for index, score in enumerate(scores):
            power = of_entropy[start + index] = math.exp(score - largest)
            total += power
            mean += power * (score - largest)
        log_total, mean = math.log(total), mean / total
        log_prob += scores[chosen] - largest - log_total
        entropy += log_total - mean
        for index, score in enumerate(scores):
            share = of_entropy[start + index] / total
            of_entropy[start + index] = share * (mean - (score - largest))
            scores[index] = (index == chosen) - share
        start += size
    continuous = len(action) - len(branches)
    for at in range(start, start + continuous):
        log_std = logits[at + continuous]
        noise = (action[len(branches) + at - start] - logits[at]) * math.exp(-log_std)
        log_prob -= 0.5 * noise * noise + log_std + _HALF_LOG_TAU
        entropy += log_std + _HALF_LOG_TAU + 0.5
        logits[at], logits[at + continuous] = noise * math.exp(-log_std), noise * noise - 1
        of_entropy[at], of_entropy[at + continuous] = 0, 1
    return log_prob, entropy
