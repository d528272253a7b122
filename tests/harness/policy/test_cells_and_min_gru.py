"""What the cell encoder and the minGRU compute, and where they are refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.policy.description import PolicyDescription
from harness.policy.layers import CellEncoder, MinGru
from harness.spec.blocks.network import NetworkSpec


def described(shape, **keys):
    view = gym.spaces.Box(0, 255, shape, np.uint8)
    return PolicyDescription.for_spaces(NetworkSpec(cells=2, **keys), view, gym.spaces.Discrete(2))


def test_a_cells_features_depend_on_its_colour_and_the_own_cells_but_not_on_its_place():
    encoder = CellEncoder(3, own_cell=0, activation=nn.Tanh())
    red, nearly_red, blue, grey = [200, 0, 0], [202, 0, 0], [0, 0, 200], [9, 9, 9]
    views = [[blue, red, grey], [blue, grey, red], [grey, red, grey], [blue, nearly_red, grey]]
    first, moved, as_another, changed = encoder(torch.tensor(views).byte()[:, None]).view(4, 3, 3)
    torch.testing.assert_close(first[1], moved[2])
    assert (first[1] - as_another[1]).norm() > 0.01
    assert (first[1] - changed[1]).norm() > 0.01


@pytest.mark.parametrize("steps", [1, 2, 7, 16])
def test_a_min_gru_over_a_sequence_is_its_rule_at_each_step(steps):
    layer, inputs, state = MinGru(4), torch.randn(3, steps, 4), torch.randn(3, 4)
    outputs, last = layer(inputs.flatten(0, 1), state)
    for step in range(steps):
        candidate, writing, reading = layer.gates(inputs[:, step]).chunk(3, dim=1)
        state = state + writing.sigmoid() * (candidate - state)
        expected = inputs[:, step] + reading.sigmoid() * state
        torch.testing.assert_close(outputs.view(3, steps, 4)[:, step], expected)
    torch.testing.assert_close(last, state)


def test_the_own_cell_is_where_melting_pot_shows_the_player():
    assert described((11, 11, 3)).own_cell == 9 * 11 + 5
    assert described((5, 5, 3)).own_cell == 3 * 5 + 2
    assert described((5, 7, 3), own_cell=(2, 1)).own_cell == 15


@pytest.mark.parametrize(
    ("shape", "keys", "message"),
    [
        ((5, 5, 1), {}, "3 channels"),
        ((88, 88, 3), {}, "Downsample"),
        ((5, 5, 3), {"own_cell": (0, 5)}, "outside"),
    ],
)
def test_cells_need_a_small_picture_that_has_the_own_cell(shape, keys, message):
    assert message in described(shape, **keys).why_no_cells()


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"cells": 2}, "exactly one image"),
        ({"cells": 2, "kind": "conv"}, "does not go with conv"),
        ({"own_cell": [1, 1]}, "own_cell needs cells"),
        ({"min_gru": True, "lstm": 8}, "place of an lstm"),
    ],
)
def test_a_network_that_cannot_be_built_is_refused(train, network, message):
    with pytest.raises(harness.InputError, match=message):
        train({"network": network})
