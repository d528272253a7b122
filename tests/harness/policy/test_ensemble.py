"""In an ensemble, each row gets what its member's own network gives."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

from harness.policy import spaces
from harness.policy.actor import MEMBER, Actor
from harness.policy.description import RNN_STATE, PolicyDescription
from harness.policy.network import PolicyNetwork, arrays_of
from harness.policy.tiles import TiledImages
from harness.rollout.acting import make_ensemble
from harness.spec.blocks.network import NetworkSpec
from tests.games import Mixed

SPACE = gym.spaces.Dict(
    view=gym.spaces.Box(0, 255, (8, 8, 3), np.uint8),
    others=gym.spaces.Box(-1, 1, (4, 5)),
    symbol=gym.spaces.Discrete(3),
    action_mask=gym.spaces.MultiBinary(7),
)
BY_TILE = [{"filters": 4, "kernel": 2, "stride": 2}, {"filters": 3, "kernel": 2}]
NETWORKS = {
    "mlp": {"normalize": True, "agent_id": True, "previous_action": True},
    "lstm": {"lstm": 6, "previous_action": True, "shared_trunk": False, "activation": "tanh"},
    "conv": {"kind": "conv", "conv": BY_TILE, "lstm": 6, "normalize": True},
    "residual": {
        "kind": "conv",
        "conv": [{"filters": 3, "kernel": 3, "stride": 2, "residual_blocks": 1}],
    },
    "cells": {"cells": 2, "min_gru": True, "layer_norm": True, "shared_trunk": False},
    "attention": {"attention": 8, "activation": "swish"},
}
# The kernels take no discrete observations.
FLAT = gym.spaces.Dict({name: each for name, each in SPACE.items() if name != "symbol"})
ROWS = 9


def actors_for(network, style="stochastic", space=SPACE):
    spec = NetworkSpec.model_validate({"hidden": [7, 5], **network})
    description = PolicyDescription.for_spaces(spec, space, Mixed.action_space, "abc", style=style)
    networks = [PolicyNetwork(description) for _ in range(4)]
    for each in networks:
        for name, values in each.state_dict().items():
            if values.is_floating_point():
                values.uniform_(0.1, 2) if "variance" in name else values.normal_(std=0.3)
    members = {str(index): arrays_of(each) for index, each in enumerate(networks)}
    ensemble = make_ensemble(description, members, SimpleNamespace(is_arrays=True), None, True)
    assert (space is FLAT) == ("Kernel" in type(ensemble.forward).__name__)
    return ensemble, [Actor(each, 0) for each in networks]


def inputs_for(actor):
    SPACE.seed(0)
    seen = [SPACE.sample() for _ in range(ROWS)]
    inputs = spaces.stack_observations(actor.description.observations, seen)
    states = [actor.first_state("abc"[row % 3]) for row in range(ROWS)]
    inputs |= {name: np.concatenate([each[name] for each in states]) for name in states[0]}
    if "previous_action" in inputs:
        inputs["previous_action"] = actor.act(inputs).actions
    if RNN_STATE in inputs:
        inputs[RNN_STATE] = torch.randn(inputs[RNN_STATE].shape).numpy()
    return inputs


@pytest.mark.parametrize(
    ("network", "style", "space"),
    [
        *((name, "stochastic", SPACE) for name in NETWORKS),
        *((name, "stochastic", FLAT) for name in ("mlp", "lstm", "cells")),
        ("mlp", "squashed", SPACE),
    ],
)
def test_each_row_has_the_logits_and_the_memory_of_its_member(network, style, space):
    ensemble, actors = actors_for(NETWORKS[network], style, space)
    inputs, size = inputs_for(actors[0]), ensemble.rnn_state_size
    expected = [actor.act(inputs) for actor in actors]
    if size:
        inputs[RNN_STATE] = inputs[RNN_STATE][:, :size].copy()
    for members in np.random.randint(4, size=(2, ROWS)):
        output = ensemble.act(inputs | {MEMBER: members})
        for row, member in enumerate(members):
            own = expected[member]
            np.testing.assert_allclose(output.logits[row], own.logits[row], rtol=1e-4, atol=1e-4)
            if size:
                ours, theirs = output.rnn_state[row], own.rnn_state[row, :size]
                np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert not np.allclose(expected[0].logits, expected[1].logits, atol=0.01)


def test_tiles_give_what_their_pixels_do():
    ensemble, actors = actors_for({"kind": "conv", "conv": BY_TILE})
    inputs = inputs_for(actors[0]) | {MEMBER: np.arange(ROWS) % 4}
    tiles = np.random.randint(256, size=(5, 2, 2, 3), dtype=np.uint8)
    view = TiledImages(np.random.randint(5, size=(ROWS, 4, 4), dtype=np.int32), tiles)
    tiled, painted = (ensemble.act(inputs | {"observation/view": v}) for v in (view, view.pixels()))
    np.testing.assert_allclose(tiled.logits, painted.logits, atol=1e-5)
