import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.data.trajectories import concatenate
from harness.policy import spaces
from harness.policy.actor import Actor, next_state
from harness.policy.description import PolicyDescription
from harness.policy.distributions.sampling import draw_noise, sample
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.forward import OnnxForward, TorchForward
from harness.policy.layers import Normalizer, SetAttention
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithms import ALGORITHMS
from harness.spec.blocks.network import NetworkSpec
from tests.games import Mixed

CODEC = spaces.ActionCodec(spaces.action_parts(Mixed.action_space))


@given(st.integers(0, 2**32))
def test_sampling_agrees_with_the_learners_distribution_and_with_torchs(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(5, sum(CODEC.branches) + 2)).astype(np.float32)
    noise = draw_noise(len(logits), CODEC, rng)
    drawn = sample(logits, CODEC, noise)
    in_torch = sample(torch.tensor(logits), CODEC, list(map(torch.tensor, noise)))
    assert np.allclose(drawn, in_torch.numpy(), atol=1e-5)
    assert all(map(Mixed.action_space.contains, CODEC.decode(drawn)))

    *branches, mean, log_std = torch.tensor(logits).split([*CODEC.branches, 1, 1], 1)
    parts = [torch.distributions.Categorical(logits=branch) for branch in branches]
    parts.append(torch.distributions.Normal(mean[:, 0], log_std[:, 0].exp()))
    actions = torch.tensor(drawn)
    expected = sum(part.log_prob(actions[:, column]) for column, part in enumerate(parts))
    ours = HybridDistribution(torch.tensor(logits), CODEC)
    assert np.allclose(ours.logp(actions), expected, atol=1e-4)
    assert np.allclose(ours.entropy(), sum(part.entropy() for part in parts), atol=1e-4)


def test_actions_are_drawn_as_often_as_their_probability():
    codec = spaces.ActionCodec(spaces.action_parts(gym.spaces.Discrete(3)))
    logits = np.log(np.tile(np.float32([0.1, 0.2, 0.7]), (20_000, 1)))
    noise = draw_noise(len(logits), codec, np.random.default_rng(0))
    chosen = codec.decode(sample(logits, codec, noise))
    assert np.bincount(chosen) / 20_000 == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


def test_continuous_actions_are_drawn_with_their_mean_and_deviation():
    codec = spaces.ActionCodec(spaces.action_parts(gym.spaces.Box(-1, 1, (1,))))
    logits = np.tile(np.float32([3, np.log(0.5)]), (20_000, 1))
    drawn = sample(logits, codec, draw_noise(len(logits), codec, np.random.default_rng(0)))
    assert (drawn.mean(), drawn.std()) == pytest.approx((3, 0.5), abs=0.02)


def test_numbers_are_scaled_where_bounded_and_always_clipped():
    space = gym.spaces.Box(np.float32([10, 0, -np.inf]), np.float32([20, np.inf, np.inf]))
    rows = np.float32([[0.5, 3, -7], [4, -3, 7]])
    decoded = spaces.ActionCodec(spaces.action_parts(space)).decode(rows)
    assert np.array(decoded).tolist() == [[17.5, 3, -7], [20, 0, 7]]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_the_normaliser_has_the_moments_of_all_its_batches(sizes):
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randn(size, 2, generator=generator) * 3 + size for size in sizes]
    normalizer = Normalizer(2)
    for batch in batches:
        normalizer.add(len(batch), batch.mean(0), batch.var(0, correction=0))
    assert torch.allclose(normalizer.mean, torch.cat(batches).mean(0), atol=1e-4)
    assert torch.allclose(normalizer.variance, torch.cat(batches).var(0, correction=0), atol=1e-3)


def test_deepminds_network_has_its_published_layers():
    description = PolicyDescription(
        network=NetworkSpec(kind="deepmind"),
        observations=spaces.observation_parts(gym.spaces.Box(0, 255, (88, 88, 3), np.uint8)),
        actions=spaces.action_parts(gym.spaces.Discrete(9)),
        agents=(),
    )
    layers = PolicyNetwork(description).trunk.state_dict()
    assert [tuple(value.shape) for name, value in layers.items() if "weight" in name] == [
        *[(16, 3, 8, 8), (32, 16, 4, 4), (64, 32 * 8 * 8), (64, 64)],
        *[(4 * 128, 64 + 9), (4 * 128, 128)],
    ]


NETWORKS = st.fixed_dictionaries(
    {
        **dict.fromkeys(["normalize", "agent_id", "shared_trunk"], st.booleans()),
        **dict.fromkeys(["previous_action", "action_masks", "layer_norm"], st.booleans()),
        "activation": st.sampled_from(["relu", "tanh", "swish"]),
        "lstm": st.sampled_from([0, 3]),
        "min_gru": st.booleans(),
        "cells": st.sampled_from([0, 2]),
        "attention": st.sampled_from([0, 4]),
        "conv": st.sampled_from([[], [{"filters": 2, "kernel": 2}]]),
    }
)


@given(NETWORKS, st.sampled_from(["ppo", "sac"]))
def test_the_compiled_forward_pass_is_torchs_also_after_new_weights(settings, algorithm):
    parts = {
        **Mixed.observation_space,
        "picture": gym.spaces.Box(0, 255, (4, 5, 3), np.uint8),
        "table": gym.spaces.Box(-1, 1, (3, 2)),
        "action_mask": gym.spaces.MultiBinary(sum(CODEC.branches)),
    }
    space = gym.spaces.Dict(parts, seed=0)
    settings["min_gru"] &= not settings["lstm"]
    settings["cells"] *= not settings["conv"]
    spec = NetworkSpec(kind="unity", hidden=[8, 5], **settings)
    description = PolicyDescription.for_spaces(
        spec, space, Mixed.action_space, "ab", style=ALGORITHMS[algorithm].needs.policy_style
    )
    torch.manual_seed(0)
    network = PolicyNetwork(description)
    actor = Actor(network, 0, OnnxForward(network, with_values=True))
    state = concatenate([actor.first_state(agent) for agent in "abc"])
    for _ in range(2):
        layers = {name: torch.randn(each.shape) / 2 for name, each in network.state_dict().items()}
        network.load_state_dict({k: v.abs() if "variance" in k else v for k, v in layers.items()})
        actor.forward.refresh()
        inputs = spaces.stack_observations(
            description.observations, [space.sample() for _ in "abc"]
        )
        inputs["observation/action_mask"] *= 255  # Anything but zero allows a choice.
        later = next_state(actor.act(inputs | state))
        state |= {name: each for name, each in later.items() if name in state}
        both = actor.forward(inputs | state), TorchForward(network, True)(inputs | state)
        for ours, torchs in zip(*both, strict=True):
            if ours is None and torchs is None:
                continue
            assert (ours.dtype, ours.shape) == (torchs.dtype, torchs.shape)
            assert np.allclose(ours, torchs, rtol=1e-3, atol=1e-3)


def test_onnxruntime_is_told_not_to_report_before_it_is_imported():
    code = """
import os, sys
from harness.policy import forward
from harness.policy.onnx import runtime
assert "onnxruntime" not in sys.modules and "ORT_DISABLE_TELEMETRY" not in os.environ
runtime.import_onnxruntime()
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    variables = {k: value for k, value in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", code], env=variables).returncode == 0


@given(st.integers(0, 2**32), st.integers(0, 6))
def test_attention_ignores_order_and_padding_but_not_entities(seed, count):
    torch.manual_seed(seed)
    attention, context = SetAttention(3, 2, 8, torch.nn.SiLU()), torch.randn(1, 2)
    entities = torch.cat([torch.randn(count, 3), torch.zeros(7 - count, 3)])
    summary = attention(entities[None], context)
    assert summary.isfinite().all()
    assert torch.allclose(attention(entities[None, torch.randperm(7)], context), summary, atol=1e-5)
    assert torch.allclose(attention(entities[None, : count + 1], context), summary, atol=1e-5)
    entities[-1] = entities[0] if count else 1
    assert not torch.allclose(attention(entities[None], context), summary, atol=1e-5)
