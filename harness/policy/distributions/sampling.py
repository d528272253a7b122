"""Draws actions from logits, for acting. The logits may be NumPy's, or tensors on any device."""

from typing import Any

import numpy as np
import torch

from harness.policy.spaces import ActionCodec


def zeros_beside(values: Any, shape: tuple[int, ...]) -> Any:
    """Return zeros of the type of `values`, which are an array, or a tensor on any device."""
    is_array = isinstance(values, np.ndarray)
    return np.zeros(shape, values.dtype) if is_array else values.new_zeros(shape)


def draw_noise(rows: int, codec: ActionCodec, rng: np.random.Generator) -> list[np.ndarray]:
    """Return Gumbel noise [rows, size] for each branch, then normal noise [rows, continuous]."""
    noise: list[np.ndarray] = [rng.gumbel(size=(rows, size)) for size in codec.branches]
    if codec.continuous:
        noise.append(rng.standard_normal((rows, codec.continuous), np.float32))
    return noise


def sample(logits: Any, codec: ActionCodec, noise: list[Any] | None) -> Any:
    """Return actions [rows, codec.width] for `logits` [rows, codec.logit_count].

    `noise` is as `draw_noise` gives it. Without any, return the most likely actions.
    """
    actions = zeros_beside(logits, (len(logits), codec.width))
    start = 0
    for branch, size in enumerate(codec.branches):
        scores = logits[:, start : start + size]
        actions[:, branch] = (scores + noise[branch] if noise else scores).argmax(1)
        start += size
    if codec.continuous:
        mean, log_std = logits[:, start : -codec.continuous], logits[:, -codec.continuous :]
        exp = np.exp if isinstance(logits, np.ndarray) else torch.exp
        actions[:, len(codec.branches) :] = mean + exp(log_std) * noise[-1] if noise else mean
    return actions
