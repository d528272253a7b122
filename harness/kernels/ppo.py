"""The gradient of PPO's loss, and Adam's step."""

import math
from typing import NamedTuple

import numpy as np

from harness.kernels.arrays import add, block, vectorised
from harness.kernels.mlp import Mlp, Observations, action_head, backward, forward, log_std

STATISTICS = ("policy_loss", "value_loss", "entropy", "kl", "clipped")
# A dead unit's moments fade for ever, and many CPUs are very slow on the smallest numbers.
_NEGLIGIBLE = np.float32(1e-30)
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Targets(NamedTuple):
    """What the loss compares the network with. Each is float32 [rows] unless noted."""

    actions: np.ndarray  # [rows, branches + continuous actions]
    log_probs: np.ndarray
    advantages: np.ndarray
    values: np.ndarray


class Units(NamedTuple):
    """What minibatches are made of: single rows, or an LSTM's chunks. Both are [units, length]."""

    rows: np.ndarray  # int64
    is_trained: np.ndarray  # False for padding and bootstrap rows


class LossWeights(NamedTuple):
    """The settings of `harness.algorithms.ppo.Ppo.loss`. An infinite `clip` stands for none."""

    clip: float
    value: float
    entropy: float


class AdamSettings(NamedTuple):
    """The settings of `torch.optim.Adam`, and the limit of the gradient's norm, or 0."""

    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    max_norm: float


def gradients(
    mlp: Mlp,
    seen: Observations,
    targets: Targets,
    loss: LossWeights,
    units: Units,
    minibatch: np.ndarray,
    parts: np.ndarray,
    order: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """Compute these `parts` of the gradient for the `units` in `minibatch`.

    The minibatch is cut into as many parts as `out` [parts, weights] has rows, which add up to its
    gradient. Their shares of the means are added to `statistics` [parts, STATISTICS]. `scratch` is
    [2, rows of a part × columns], and `order` is int64 scratch for the rows of a part.
    """
    length = units.rows.shape[1]
    size = 0
    for unit in minibatch:
        for is_trained in units.is_trained[unit]:
            size += is_trained
    total = len(minibatch)
    for part in parts:
        own = minibatch[part * total // len(out) : (part + 1) * total // len(out)]
        if len(own) == 0:
            out[part] = 0
            continue
        rows = order[: len(own) * length]
        for step in range(length):
            for index, unit in enumerate(own):
                rows[step * len(own) + index] = units.rows[unit, step]
        forward(mlp, seen, rows, own, scratch[0])
        head, last = action_head(mlp), mlp.layers[-1]
        logits = block(scratch[0], head["target"], len(rows), head["outputs"])
        logit_deltas = block(scratch[1], head["target"], len(rows), head["outputs"])
        values = block(scratch[0], last["target"], len(rows), last["outputs"])
        value_deltas = block(scratch[1], last["target"], len(rows), last["outputs"])
        of_log_std = out[part, len(mlp.weights) - mlp.continuous :]
        of_log_std[:] = 0
        for index, row in enumerate(rows):
            scores, deltas, action = logits[index], logit_deltas[index], targets.actions[row]
            if length > 1 and not units.is_trained[own[index % len(own)], index // len(own)]:
                deltas[:] = 0
                value_deltas[index, -1] = 0
                continue
            log_ratio = _log_prob(mlp, scores, action, deltas) - targets.log_probs[row]
            slope = _objective(log_ratio, targets.advantages[row], loss, 1 / size, statistics[part])
            scales = slope / size, loss.entropy / size
            entropy = _policy_deltas(mlp, scores, action, scales, deltas, of_log_std)
            statistics[part, 2] += entropy / size
            error = values[index, -1] - targets.values[row]
            value_deltas[index, -1] = 2 * loss.value * error / size
            statistics[part, 1] += error * error / size
        backward(mlp, seen, rows, own, scratch[0], scratch[1], out[part])


@vectorised
def _log_prob(mlp: Mlp, logits: np.ndarray, action: np.ndarray, kept: np.ndarray) -> float:
    """Return the log-probability of one row's action.

    For `_policy_deltas`, it turns the discrete `logits` into log-probabilities, and writes their
    probabilities into `kept`, followed by the continuous actions' standardised noise.
    """
    result, start = 0.0, 0
    for branch, size in enumerate(mlp.branches):
        scores, shares = logits[start : start + size], kept[start : start + size]
        largest = scores[0]
        for score in scores:
            largest = max(largest, score)
        total = np.float32(0)
        for index in range(size):
            scores[index] -= largest
            shares[index] = math.exp(scores[index])
            total += shares[index]
        log_total = math.log(total)
        for index in range(size):
            scores[index] -= log_total
            shares[index] /= total
        result += scores[int(action[branch])]
        start += size
    for index in range(mlp.continuous):
        spread = log_std(mlp, index)
        noise = (action[len(mlp.branches) + index] - logits[start + index]) * math.exp(-spread)
        kept[start + index] = noise
        result -= 0.5 * noise * noise + spread + _HALF_LOG_TAU
    return result


@vectorised
def _objective(
    log_ratio: float, advantage: float, loss: LossWeights, share: float, statistics: np.ndarray
) -> float:
    """Add a row's `share` to `statistics`, and return the objective's derivative by `log_ratio`."""
    ratio = math.exp(log_ratio)
    if math.isinf(loss.clip):
        objective, slope = advantage * log_ratio, advantage
    else:
        objective = slope = advantage * ratio
        limit = 1 + math.copysign(loss.clip, advantage)
        if advantage * (ratio - limit) > 0:
            objective, slope = advantage * limit, 0.0
    statistics[0] -= share * objective
    statistics[3] += share * (ratio - 1 - log_ratio)
    statistics[4] += share * (abs(ratio - 1) > loss.clip)
    return slope


@vectorised
def _policy_deltas(
    mlp: Mlp,
    log_probs: np.ndarray,
    action: np.ndarray,
    scales: tuple[float, float],
    deltas: np.ndarray,
    of_log_std: np.ndarray,
) -> float:
    """Return one row's entropy, after `_log_prob` has filled `log_probs` and `deltas`.

    The loss is −`scales` · (the action's log-probability, the entropy). Its gradient for the
    logits replaces `deltas`, and that for the log standard deviations is added to `of_log_std`.
    """
    slope, bonus = scales
    total, start = 0.0, 0
    for branch, size in enumerate(mlp.branches):
        entropy = 0.0
        for index in range(start, start + size):
            entropy -= deltas[index] * log_probs[index]
        for index in range(start, start + size):
            deltas[index] *= slope + bonus * (log_probs[index] + entropy)
        deltas[start + int(action[branch])] -= slope
        total += entropy
        start += size
    for index in range(mlp.continuous):
        spread, noise = log_std(mlp, index), deltas[start + index]
        deltas[start + index] = -slope * noise * math.exp(-spread)
        if spread == mlp.weights[len(mlp.weights) - mlp.continuous + index]:  # Not at a limit.
            of_log_std[index] -= slope * (noise * noise - 1) + bonus
        total += float(spread) + _HALF_LOG_TAU + 0.5
    return total


def adam_step(
    weights: np.ndarray, parts: np.ndarray, moments: np.ndarray, step: int, adam: AdamSettings
) -> None:
    """Sum the gradient's `parts` [parts, weights], clip it, and take Adam's step number `step`.

    `moments` is [2, weights].
    """
    gradient = parts[0]
    for part in range(1, len(parts)):
        add(gradient, parts[part])
    scale = min(1.0, adam.max_norm / (_norm(gradient) + 1e-6)) if adam.max_norm else 1.0
    rate = np.float32(adam.learning_rate / (1 - adam.beta1**step))
    correction = np.float32(1 / math.sqrt(1 - adam.beta2**step))
    first_share, second_share = np.float32(1 - adam.beta1), np.float32(1 - adam.beta2)
    means, squares, epsilon = moments[0], moments[1], np.float32(adam.epsilon)
    for index in range(len(weights)):
        value = gradient[index] * np.float32(scale)
        mean = means[index] + first_share * (value - means[index])
        square = squares[index] + second_share * (value * value - squares[index])
        means[index] = np.float32(0) if abs(mean) < _NEGLIGIBLE else mean
        squares[index] = np.float32(0) if square < _NEGLIGIBLE else square
        weights[index] -= rate * mean / (math.sqrt(square) * correction + epsilon)


@vectorised
def _norm(values: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return math.sqrt(total)
