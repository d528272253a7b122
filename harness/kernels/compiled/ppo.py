"""The twin of `harness.algorithms.ppo.Ppo.loss_terms`, and of the distribution that it reads.

Every innermost loop runs over the rows, so that it can be vectorised.
"""

import math
from typing import NamedTuple

import numpy as np

from harness.kernels.compiled.activations import exp
from harness.kernels.compiled.arrays import copy, vectorised
from harness.kernels.compiled.mlp import Outputs

# The lines of `Terms.table`: these, the log-probability, and the slopes of the first two.
TERMS = ("policy_loss", "value_loss", "entropy")
LINES = 6
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _LOG_PROB, _BY_LOG_PROB, _BY_VALUE = range(LINES)
_ZERO, _HALF, _ONE = map(np.float32, (0, 0.5, 1))
_HALF_LOG_TAU = np.float32(0.5 * math.log(math.tau))


class Terms(NamedTuple):
    """What `forward` writes."""

    table: np.ndarray  # [LINES, rows]
    # [logit_count, rows]: the gradients of the log-probability and of the entropy.
    of_log_prob: np.ndarray
    of_entropy: np.ndarray


def forward(
    outputs: Outputs,
    rows: tuple[int, int],
    branches: np.ndarray,
    actions: np.ndarray,
    columns: tuple[np.ndarray, ...],
    clip: float,
    terms: Terms,
) -> None:
    """Write range(*rows) of `terms`. `columns` are a `Minibatch`'s. An infinite clip is none."""
    own, table, first = slice(*rows), terms.table, 0
    table[_ENTROPY, own] = table[_LOG_PROB, own] = 0
    for at in range(outputs.logits.shape[1]):
        copy(outputs.logits[own, at], terms.of_entropy[at, own])
    for branch, size in enumerate(branches):
        _add_categorical(terms, own, first, size, actions[own, branch])
        first += size
    continuous = actions.shape[1] - len(branches)
    for at in range(continuous):
        _add_gaussian(terms, own, first + at, continuous, actions[own, len(branches) + at])

    old_log_probs, advantages, targets, weights, new_log_probs = columns
    copy(table[_LOG_PROB, own], new_log_probs[own])
    for row in range(np.uint64(rows[0]), np.uint64(rows[1])):
        log_ratio = new_log_probs[row] - old_log_probs[row] if weights[row] else _ZERO
        advantage, error = advantages[row], outputs.values[row, 0] - targets[row]
        gain, most = advantage * exp(log_ratio), advantage + np.float32(clip) * abs(advantage)
        objective, slope = (most, _ZERO) if gain > most else (gain, gain)
        if math.isinf(clip):
            objective, slope = advantage * log_ratio, advantage
        table[_POLICY_LOSS, row], table[_BY_LOG_PROB, row] = -objective, -slope
        table[_VALUE_LOSS, row], table[_BY_VALUE, row] = error * error, error + error


def backward(terms: Terms, rows: tuple[int, int], given: np.ndarray, gradients: Outputs) -> None:
    """Write range(*rows) of the outputs' `gradients`, from those `given` [4, rows] for `terms`."""
    table, of_log_prob, of_entropy = terms
    for row in range(np.uint64(rows[0]), np.uint64(rows[1])):
        slope = given[_LOG_PROB, row] + given[_POLICY_LOSS, row] * table[_BY_LOG_PROB, row]
        for at in range(len(of_entropy)):
            entropys = given[_ENTROPY, row] * of_entropy[at, row]
            gradients.logits[row, at] = slope * of_log_prob[at, row] + entropys
        gradients.values[row, 0] = given[_VALUE_LOSS, row] * table[_BY_VALUE, row]


@vectorised
def _add_categorical(terms: Terms, own: slice, first: int, size: int, chosen: np.ndarray) -> None:
    """Add the branch whose logits are the `size` lines of `terms.of_entropy` from `first` on."""
    table, count = terms.table, len(chosen)
    log_prob, entropy = table[_LOG_PROB, own], table[_ENTROPY, own]
    # These lines are free until the end.
    largest, total, mean = table[_POLICY_LOSS, own], table[_VALUE_LOSS, own], table[_BY_VALUE, own]
    largest[:], total[:], mean[:] = -np.inf, 0, 0
    for at in range(first, first + size):
        scores = terms.of_entropy[at, own]
        for row in range(count):
            largest[row] = scores[row] if scores[row] > largest[row] else largest[row]
    for at in range(first, first + size):
        scores, powers = terms.of_entropy[at, own], terms.of_log_prob[at, own]
        for row in range(count):
            scores[row] -= largest[row]
            powers[row] = exp(scores[row])
        for row in range(count):
            total[row] += powers[row]
            mean[row] += powers[row] * scores[row]
    choices = largest
    for row in range(count):
        choices[row] = choice = min(max(int(chosen[row]), 0), size - 1)
        log_total = np.log(total[row])
        mean[row] /= total[row]
        log_prob[row] += terms.of_entropy[first + choice, own.start + row] - log_total
        entropy[row] += log_total - mean[row]
    for action in range(size):
        scores, powers = (
            terms.of_entropy[first + action, own],
            terms.of_log_prob[first + action, own],
        )
        for row in range(count):
            share = powers[row] / total[row]
            scores[row] = share * (mean[row] - scores[row])
            powers[row] = (_ONE if choices[row] == np.float32(action) else _ZERO) - share


@vectorised
def _add_gaussian(terms: Terms, own: slice, at: int, continuous: int, chosen: np.ndarray) -> None:
    """Add the continuous action whose mean is the line `at` of `terms.of_entropy`."""
    log_prob, entropy = terms.table[_LOG_PROB, own], terms.table[_ENTROPY, own]
    mean, log_std = terms.of_entropy[at, own], terms.of_entropy[at + continuous, own]
    by_mean, by_log_std = terms.of_log_prob[at, own], terms.of_log_prob[at + continuous, own]
    for row in range(len(chosen)):
        scale = exp(-log_std[row])
        noise = (chosen[row] - mean[row]) * scale
        log_prob[row] -= _HALF * noise * noise + log_std[row] + _HALF_LOG_TAU
        entropy[row] += log_std[row] + _HALF_LOG_TAU + _HALF
        by_mean[row], by_log_std[row] = noise * scale, noise * noise - _ONE
    mean[:], log_std[:] = 0, 1
