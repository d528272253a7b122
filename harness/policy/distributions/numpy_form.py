"""Samples actions and computes their log-probabilities in NumPy, for acting."""

import math

import numpy as np

from harness.policy.spaces import ActionCodec


def sample(logits: np.ndarray, codec: ActionCodec, rng: np.random.Generator | None) -> np.ndarray:
    """Return actions [rows, codec.width] for `logits` [rows, codec.logit_count].

    Without `rng`, return the most likely actions.
    """
    actions = np.empty((len(logits), codec.width), np.float32)
    start = 0
    for branch, size in enumerate(codec.branches):
        scores = logits[:, start : start + size]
        if rng is not None:
            scores = scores + rng.gumbel(size=scores.shape)
        actions[:, branch] = scores.argmax(1)
        start += size
    if codec.continuous:
        mean, log_std = logits[:, start : -codec.continuous], logits[:, -codec.continuous :]
        noise = 0 if rng is None else rng.standard_normal(mean.shape, np.float32)
        actions[:, len(codec.branches) :] = mean + np.exp(log_std) * noise
    return actions


def log_prob(logits: np.ndarray, actions: np.ndarray, codec: ActionCodec) -> np.ndarray:
    """Return the log-probability [rows] with which `sample` draws each row of `actions`."""
    rows = np.arange(len(logits))
    total = np.zeros(len(logits), np.float32)
    start = 0
    for branch, size in enumerate(codec.branches):
        scores = logits[:, start : start + size]
        scores = scores - scores.max(1, keepdims=True)
        total += scores[rows, actions[:, branch].astype(int)] - np.log(np.exp(scores).sum(1))
        start += size
    if codec.continuous:
        mean, log_std = logits[:, start : -codec.continuous], logits[:, -codec.continuous :]
        noise = (actions[:, len(codec.branches) :] - mean) / np.exp(log_std)
        total -= (0.5 * noise**2 + log_std + 0.5 * math.log(2 * math.pi)).sum(1)
    return total
