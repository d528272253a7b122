"""Generalised advantage estimation (Schulman et al., 2016) and V-trace (Espeholt et al., 2018)."""

import numpy as np

from harness.data.trajectories import Fragment
from harness.store.formats import Arrays


def gae(
    rewards: np.ndarray,
    values: np.ndarray,
    lengths: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
    gae_lambda: float,
    horizon: int | None = None,
    ratios: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Advantages and value targets by row, for sequences laid out as in a `Fragment`.

    Sequence i has rows t = 0 .. T, with T = lengths[i]. With V[T] = 0 if it terminated:

        A[T] = 0
        A[t] = rewards[t] + γ V[t+1] − V[t] + γ λ A[t+1]
        target[t] = A[t] + V[t]

    With a horizon, the last term of A[t] is dropped wherever t + 1 is a multiple of it.
    `ratios` are how much likelier each action is now than when it was taken. With them this is
    V-trace: all of A[t] is multiplied by min(1, ratios[t]).
    """
    last_rows = (lengths + 1).cumsum() - 1
    values = values.astype(np.float64)
    values[last_rows[terminated]] = 0
    errors = rewards + gamma * np.roll(values, -1) - values
    errors[last_rows] = 0
    decays = np.full(len(values), gamma * gae_lambda)
    decays[last_rows] = 0
    if horizon:
        times = np.arange(len(values)) - np.repeat(last_rows - lengths, lengths + 1)
        decays[(times + 1) % horizon == 0] = 0
    if ratios is not None:
        errors, decays = errors * ratios.clip(max=1), decays * ratios.clip(max=1)
    backwards, following = [], 0.0
    for error, decay in zip(errors[::-1].tolist(), decays[::-1].tolist(), strict=True):
        following = error + decay * following
        backwards.append(following)
    advantages = np.array(backwards[::-1])
    return advantages.astype(np.float32), (advantages + values).astype(np.float32)


def n_step_returns(fragment: Fragment, gamma: float, n_step: int) -> Arrays:
    """By row t, with k = min(n_step, the decisions left in its sequence):

    `ahead` is k, `reward` is Σ γ^i r[t+i] for i < k, and `discount` is γ^k, or 0 at a termination.
    """
    counts, rewards = fragment.row_counts, fragment.steps["reward"]
    left = np.repeat(counts.cumsum() - 1, counts) - np.arange(len(rewards))
    ahead = np.minimum(left, n_step)
    total = sum(gamma**i * np.roll(rewards, -i) * (i < ahead) for i in range(n_step))
    ends = np.repeat(fragment.sequences["terminated"], counts) & (ahead == left)
    discount = np.where(ends, 0, gamma**ahead)
    return {
        "ahead": ahead,
        "reward": np.asarray(total, np.float32),
        "discount": discount.astype(np.float32),
    }
