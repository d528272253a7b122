"""What a loaded policy gives besides actions, and the input that it refuses."""

import numpy as np
import pytest
import torch

import harness
from tests.support.stored_runs import STORED


def stored(kind):
    return harness.load_policy(STORED / f"format-1-{kind}" / "policies" / "shared", seed=0)


def observation_for(policy, seed=0):
    rng = np.random.default_rng(seed)
    parts = policy.module.description.observations
    arrays = {p.path: (rng.random(p.shape) * (255 if p.kind == "pixels" else 1)) for p in parts}
    seen = {p.path: arrays[p.path].astype(p.dtype) for p in parts}
    return seen.get(()) if () in seen else {path[0]: value for path, value in seen.items()}


def test_probabilities_are_those_that_it_acts_with():
    policy = stored("coins")
    policy.module.action_head.bias.data.add_(torch.arange(7) / 3)
    seen = observation_for(policy)
    actions = list(policy.act(dict.fromkeys(range(4000), seen)).values())
    probabilities = policy.probabilities({0: seen})[0]
    assert np.bincount(actions) / 4000 == pytest.approx(probabilities, abs=0.025)
    assert probabilities[6] > 3 * probabilities[0]


def test_a_greedy_policy_is_sure_and_its_value_is_its_best_actions():
    policy = stored("dqn")
    seen = {"a": observation_for(policy)}
    sizes = policy.module.codec.branches
    branches = np.split(policy.probabilities(seen)["a"], np.cumsum(sizes)[:-1])
    assert [each.tolist().index(1) for each in branches] == np.ravel(policy.act(seen)["a"]).tolist()
    name = policy.module.description.observations[0].name
    features = policy.module({name: torch.tensor(seen["a"])[None]})[1]
    assert policy.values(seen)["a"] == pytest.approx(policy.module.values(features).item())


def test_only_acting_moves_the_memory_on():
    policy = stored("lstm")
    seen = {"a": observation_for(policy)}
    first = policy.logits(seen)["a"]
    policy.values(seen)
    assert policy.memory == {}
    policy.act(seen)
    memory = policy.memory["a"]
    assert memory.any()
    assert not np.array_equal(policy.logits(seen)["a"], first)
    assert np.array_equal(policy.memory["a"], memory)
    policy.reset()
    assert np.array_equal(policy.logits(seen)["a"], first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pixels: pixels / 255, "whole numbers from 0 to 255"),
        (lambda pixels: (pixels > 99).astype(float), "whole numbers from 0 to 255"),
        (lambda pixels: pixels.astype(int) + 200, "whole numbers from 0 to 255"),
        (lambda pixels: pixels.transpose(2, 0, 1), "with its channels last, not .3, 11, 11"),
        (lambda pixels: pixels * np.nan, "NaN"),
        (lambda pixels: None, "must hold numbers"),
    ],
)
def test_input_of_the_wrong_shape_or_type_is_refused(change, message):
    policy = stored("coins")
    seen = observation_for(policy)
    with pytest.raises(harness.InputError, match=rf"observations\['a'\]\['RGB'\] .*{message}"):
        policy.act({"a": {**seen, "RGB": change(seen["RGB"])}})


def test_the_same_pixels_in_another_type_are_taken():
    policy = stored("coins")
    seen = observation_for(policy)
    other = {
        "RGB": seen["RGB"].astype(float).tolist(),
        "COLLECTIVE_REWARD": seen["COLLECTIVE_REWARD"][0],
    }
    assert np.array_equal(policy.logits({0: other})[0], policy.logits({0: seen})[0])
    with pytest.raises(harness.InputError, match=r"has no array at \['COLLECTIVE_REWARD'\]"):
        policy.act({0: {"RGB": seen["RGB"]}})
