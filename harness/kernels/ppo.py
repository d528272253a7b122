"""The gradient of PPO's loss for one discrete action, and Adam's step."""

import math
from typing import NamedTuple

import numpy as np

from harness.kernels.mlp import (
    Mlp,
    Observations,
    action_head,
    add,
    backward,
    block,
    forward,
    vectorised,
)

STATISTICS = ("policy_loss", "value_loss", "entropy", "kl", "clipped")
# A dead unit's moments fade for ever, and many CPUs are very slow on the smallest numbers.
_NEGLIGIBLE = np.float32(1e-30)


class Targets(NamedTuple):
    """What the loss compares the network with. Each is float32 [rows]."""

    actions: np.ndarray
    log_probs: np.ndarray
    advantages: np.ndarray
    values: np.ndarray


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
    minibatch: np.ndarray,
    parts: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """Compute these `parts` of the gradient for the rows in `minibatch`.

    The minibatch is cut into as many parts as `out` [parts, weights] has rows, which add up to its
    gradient. Their shares of the means are added to `statistics` [parts, STATISTICS]. `scratch` is
    [2, rows of a part × columns].
    """
    size = len(minibatch)
    for part in parts:
        rows = minibatch[part * size // len(out) : (part + 1) * size // len(out)]
        if len(rows) == 0:
            out[part] = 0
            continue
        forward(mlp, seen, rows, scratch[0])
        head, last = action_head(mlp), mlp.layers[-1]
        logits = block(scratch[0], head["target"], len(rows), head["outputs"])
        logit_deltas = block(scratch[1], head["target"], len(rows), head["outputs"])
        values = block(scratch[0], last["target"], len(rows), last["outputs"])
        value_deltas = block(scratch[1], last["target"], len(rows), last["outputs"])
        for index, row in enumerate(rows):
            scores, deltas = logits[index, : mlp.action_count], logit_deltas[index]
            _policy_terms(scores, targets, row, loss, 1 / size, deltas, statistics[part])
            error = values[index, -1] - targets.values[row]
            value_deltas[index, -1] = 2 * loss.value * error / size
            statistics[part, 1] += error * error / size
        backward(mlp, seen, rows, scratch[0], scratch[1], out[part])


@vectorised
def _policy_terms(
    logits: np.ndarray,
    targets: Targets,
    row: int,
    loss: LossWeights,
    share: float,
    deltas: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """Write the gradient of one row's policy and entropy terms for its logits into `deltas`."""
    largest = logits[0]
    for logit in logits:
        largest = max(largest, logit)
    total = np.float32(0)
    for index, logit in enumerate(logits):
        deltas[index] = math.exp(logit - largest)
        total += deltas[index]
    log_total = largest + math.log(total)
    entropy = 0.0
    for index, logit in enumerate(logits):
        deltas[index] /= total
        entropy -= deltas[index] * (logit - log_total)
    action = int(targets.actions[row])
    advantage = targets.advantages[row]
    log_ratio = logits[action] - log_total - targets.log_probs[row]
    ratio = math.exp(log_ratio)
    # `slope` is the objective's derivative by the action's log-probability.
    if math.isinf(loss.clip):
        objective, slope = advantage * log_ratio, advantage
    else:
        objective = slope = advantage * ratio
        limit = 1 + math.copysign(loss.clip, advantage)
        if advantage * (ratio - limit) > 0:
            objective, slope = advantage * limit, 0.0
    for index, logit in enumerate(logits):
        deltas[index] *= share * (slope + loss.entropy * (logit - log_total + entropy))
    deltas[action] -= share * slope
    statistics[0] -= share * objective
    statistics[2] += share * entropy
    statistics[3] += share * (ratio - 1 - log_ratio)
    statistics[4] += share * (abs(ratio - 1) > loss.clip)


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
