"""GAE (Schulman et al., 2016), V-trace (Espeholt et al., 2018) and n-step returns."""

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.steps import discounted_sums
from harness.data.trajectories import Fragment
from harness.policy.network import tensor_of
from harness.store.formats import Arrays


def gae(
    rewards: Tensor,
    values: Tensor,
    lengths: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
    gae_lambda: float,
    horizon: int | None = None,
    ratios: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return advantages and value targets, both [rows], for sequences laid out as in a `Fragment`.

    `rewards`, `values` and `ratios` are [rows]. `lengths` and `terminated` are [sequences].
    Sequence i has rows t = 0 .. T, with T = lengths[i]. With V[T] = 0 if it terminated:

        A[T] = 0
        A[t] = rewards[t] + γ V[t+1] − V[t] + γ λ A[t+1]
        target[t] = A[t] + V[t]

    With a horizon, the last term of A[t] is dropped wherever t + 1 is a multiple of it.
    `ratios` are how much likelier each action is now than when it was taken. With them this is
    V-trace: all of A[t] is multiplied by min(1, ratios[t]).
    """
    counts = tensor_of(lengths + 1, values.device)
    lasts, nowhere = counts.cumsum(0) - 1, torch.zeros_like(values, dtype=torch.bool)
    cuts = ends = nowhere.index_fill(0, lasts, True)
    terminals = nowhere.index_put((lasts,), tensor_of(terminated, values.device))
    if horizon:
        befores = (lasts - counts).repeat_interleave(counts, output_size=len(values))
        cuts = ends | ((torch.arange(len(values), device=values.device) - befores) % horizon == 0)
    values = values.double().masked_fill(terminals, 0)
    td_errors = (rewards + gamma * values.roll(-1) - values).masked_fill(ends, 0)
    decays = torch.full_like(values, gamma * gae_lambda).masked_fill(cuts, 0)
    if ratios is not None:
        td_errors, decays = td_errors * ratios.clamp(max=1), decays * ratios.clamp(max=1)
    advantages = discounted_sums(td_errors, decays, lengths.max() + 1)
    return advantages.float(), (advantages + values).float()


def n_step_returns(fragment: Fragment, gamma: float, n_step: int) -> Arrays:
    """Return the parts of each row's n-step TD target, as three arrays [rows].

    For row t, with k = min(n_step, the decisions left in its sequence):

        ahead     k, the distance to the row whose value is bootstrapped from
        reward    Σ γ^i r[t+i] for i < k
        discount  γ^k, or 0 if the sequence terminates there
    """
    is_terminal = fragment.by_row("terminated") & ~fragment.is_decision()
    return n_step_sums(fragment.steps["reward"], fragment.row_counts, is_terminal, gamma, n_step)


def n_step_sums(
    rewards: np.ndarray, counts: np.ndarray, is_terminal: np.ndarray, gamma: float, n_step: int
) -> Arrays:
    """Return `n_step_returns` for `rewards` [rows], in sequences of `counts` rows.

    `is_terminal` [rows] is true where there is no value to bootstrap from.
    """
    rows = np.arange(len(rewards))
    ahead = np.minimum(np.repeat(counts.cumsum() - 1, counts) - rows, n_step)
    total = sum(gamma**i * np.roll(rewards, -i) * (i < ahead) for i in range(n_step))
    discount = np.where(is_terminal[rows + ahead], 0, gamma**ahead)
    return {
        "ahead": ahead,
        "reward": np.asarray(total, np.float32),
        "discount": discount.astype(np.float32),
    }
