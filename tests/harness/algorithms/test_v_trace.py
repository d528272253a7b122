"""V-trace, against RLlib's and against the sum in its paper."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.impala.torch.vtrace_torch_v2 import vtrace_torch

from harness.algorithms.common import returns


def v_trace(rewards, values, terminated, gae_lambda, ratios):
    """Return the advantages and targets of one sequence, with a discount of 0.9."""
    rewards, values, ratios = map(torch.tensor, (rewards, values, ratios))
    sequence = np.array([len(rewards) - 1]), np.array([terminated])
    found = returns.gae(rewards, values, *sequence, 0.9, gae_lambda, None, ratios)
    return [each.numpy() for each in found]


@given(st.integers(0, 2**32), st.integers(1, 9), st.booleans())
def test_v_trace_equals_rllibs(seed, length, terminated):
    rewards, values, log_ratios = np.random.default_rng(seed).normal(size=(3, length + 1))
    ours = v_trace(rewards, values, terminated, 1, np.exp(log_ratios))
    discounts = np.full(length + 1, 0.9)
    discounts[-2] *= not terminated
    columns = [torch.tensor(each[:-1, None]) for each in (log_ratios, discounts, rewards, values)]
    targets, advantages = vtrace_torch(
        target_action_log_probs=columns[0],
        behaviour_action_log_probs=torch.zeros_like(columns[0]),
        discounts=columns[1],
        rewards=columns[2],
        values=columns[3],
        bootstrap_values=torch.tensor(values[-1:]),
    )
    assert np.allclose([each[:-1] for each in ours], [advantages[:, 0], targets[:, 0]], atol=1e-5)


@given(st.integers(0, 2**32), st.integers(1, 9), st.booleans(), st.floats(0, 1))
def test_v_trace_with_any_lambda_equals_the_papers_sum(seed, length, terminated, gae_lambda):
    """Equation 1 of Espeholt et al. (2018), with the λ of its remark 2, which RLlib lacks."""
    rewards, values, log_ratios = np.random.default_rng(seed).normal(size=(3, length + 1))
    ratios = np.exp(log_ratios)
    _, targets = v_trace(rewards, values, terminated, gae_lambda, ratios)
    if terminated:
        values[-1] = 0
    clipped = ratios.clip(max=1)
    deltas = clipped[:-1] * (rewards[:-1] + 0.9 * values[1:] - values[:-1])
    for s in range(length):
        terms = [np.prod(0.9 * gae_lambda * clipped[s:t]) * deltas[t] for t in range(s, length)]
        assert targets[s] == pytest.approx(values[s] + sum(terms), abs=1e-5)
