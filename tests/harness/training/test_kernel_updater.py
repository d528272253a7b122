"""The compiled learner, held equal to autograd."""

import copy
import dataclasses

import numpy as np
import pytest
import torch

from harness.algorithms.common.minibatches import OnPolicyData
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.steps import StepSource
from harness.errors import RunError
from harness.kernels.forward import KernelForward
from harness.policy.description import RNN_STATE
from harness.policy.forward import TorchForward
from harness.policy.network import arrays_of
from harness.store.checkpoints import PolicyState
from harness.training.kernel_updater import KernelUpdater
from harness.training.optimization import Updater
from tests.support import plan_of
from tests.support.rollouts import Runner

CPU = LearnerInfo(torch.device("cpu"))
SCHEDULES = {"learning_rate": 0.003, "entropy": 0.02}
HARVEST = {"env": {"substrate": "commons_harvest__open", "roles": ["default"] * 3}}


def signals(**args):
    return {"env": {"factory": "tests.frozen_games:Signals", "args": args}}


UNITY = {"network.activation": "swish", "network.shared_trunk": False, "network.normalize": True}
MEMORY = {"network.lstm": 20, "network.sequence_length": 7, "network.previous_action": True}
CASES = {
    "plain": {},
    "normalized": {"network.normalize": True, "network.hidden": [16, 9, 5]},
    "agent_id": {"network.agent_id": True},
    "separate_critic": {"network.shared_trunk": False, "network.agent_id": True},
    "impala": {"algorithm.name": "impala"},
    "unclipped_gradient": {"algorithm.max_gradient_norm": 0},
    "tanh": {"network.activation": "tanh", "network.hidden": [16, 9]},
    "continuous": signals(actions="continuous") | UNITY,
    "branches": signals(actions="branches") | UNITY | {"network.hidden": [7, 12, 5]},
    "hybrid_masks": signals(actions="hybrid", senses=["action_mask"]) | UNITY,
    "previous_action": {"network.previous_action": True, "network.normalize": True},
    "lstm": {"network.kind": "lstm", "network.agent_id": True},
    "short_chunks": MEMORY | {"network.activation": "tanh"},
    "two_lstms": signals(actions="hybrid", senses=["action_mask"]) | UNITY | MEMORY,
}


def experience(overrides):
    """Return a plan, a network, and a fragment that a slightly different network has played."""
    torch.manual_seed(0)
    plan = plan_of(HARVEST | overrides)
    runner = Runner(plan)
    fragment = runner.roll_out(200).fragments["shared"]
    rewards = np.random.default_rng(0).normal(size=len(fragment.steps["reward"]))
    fragment = dataclasses.replace(fragment, steps=fragment.steps | {"reward": np.float32(rewards)})
    network = runner.networks["shared"]
    torch.nn.init.normal_(network.action_head.weight, std=0.1)
    if network.log_std is not None:
        network.log_std.data -= 0.1
    return plan, network, fragment


def train(updater_class, plan, network, fragment):
    """Return the state and the statistics after two updates of a copy of the network."""
    network = copy.deepcopy(network)
    spec = plan.spec.algorithm
    start = {"shared": PolicyState(arrays_of(network), {}, {})}
    updater = updater_class(spec, {"shared": network}, start, CPU)
    for seed in (1, 2):
        data = OnPolicyData(StepSource(fragment, network.description, CPU), network, spec)
        schedules = SCHEDULES | ({"clip": 0.1} if getattr(spec, "clip", None) else {})
        statistics = updater.sgd_epochs(data, ["shared"], 2, schedules, seed)
        updater.update_normalizer("shared", fragment)
    return updater.states()["shared"], statistics


@pytest.mark.parametrize("name", CASES)
def test_updates_equal_autograds(name):
    plan, network, fragment = experience(CASES[name] | {"algorithm.epochs": 2})
    assert KernelUpdater.can_train(plan.spec.algorithm, [network], CPU)
    expected, theirs = train(Updater, plan, network, fragment)
    found, ours = train(KernelUpdater, plan, network, fragment)
    assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-5)
    assert (0 < theirs["clipped"] < 1) != (name == "impala")
    assert found.optimizer.keys() == expected.optimizer.keys()
    for key, moment in expected.optimizer.items():
        assert np.abs(found.optimizer[key] - moment).max() <= 2e-3 * np.abs(moment).max(), key
    for key, weights in expected.weights.items():
        # Adam turns the rounding of a gradient near zero into a step, so single weights may stray.
        assert np.abs(found.weights[key] - weights).mean() < 1e-3 * SCHEDULES["learning_rate"], key


@pytest.mark.parametrize("name", CASES)
def test_acting_equals_torchs(name):
    _, network, fragment = experience(CASES[name])
    inputs = dict(fragment.inputs)
    if size := network.rnn_state_size:
        rows = len(fragment.steps["reward"])
        inputs[RNN_STATE] = np.random.default_rng(0).normal(size=(rows, size)).astype(np.float32)
    found, expected = (f(network, True)(inputs) for f in (KernelForward, TorchForward))
    if size:
        np.testing.assert_allclose(found.rnn_state, expected.rnn_state, atol=1e-4)
        without_values = KernelForward(network, False)(inputs)
        assert np.array_equal(without_values.rnn_state, found.rnn_state)
    np.testing.assert_allclose(found.logits, expected.logits, atol=1e-4)
    np.testing.assert_allclose(found.values, expected.values, atol=1e-4)


def test_a_deviation_beyond_its_limit_is_held_there_as_in_torch():
    plan, network, fragment = experience(CASES["continuous"])
    network.log_std.data[0] = 3
    found, expected = (train(u, plan, network, fragment)[0] for u in (KernelUpdater, Updater))
    assert found.weights["log_std"][0] == 3
    np.testing.assert_allclose(found.weights["log_std"], expected.weights["log_std"], atol=1e-5)


@pytest.mark.parametrize("activation", ["tanh", "swish"])
def test_smooth_activations_hold_for_large_inputs(activation):
    _, network, fragment = experience(signals() | {"network.activation": activation})
    network.trunk.hidden[0].weight.data *= 40
    found, expected = (f(network, True)(fragment.inputs) for f in (KernelForward, TorchForward))
    np.testing.assert_allclose(found.values, expected.values, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "lstm"])
def test_the_number_of_threads_does_not_change_a_bit(monkeypatch, name):
    monkeypatch.setattr("harness.training.kernel_updater._LEAST_SHARED_WORK", 0)
    plan, network, fragment = experience(CASES[name])
    # Values from acting keep torch's own threads out of the comparison.
    values = np.linspace(0, 1, len(fragment.steps["reward"]), dtype=np.float32)
    fragment.steps["value"] = values
    before = torch.get_num_threads()
    states = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        states.append(train(KernelUpdater, plan, network, fragment)[0].weights)
    torch.set_num_threads(before)
    assert all(np.array_equal(states[0][key], weights) for key, weights in states[1].items())


def test_a_loss_that_is_not_finite_is_named():
    plan, network, fragment = experience({})
    fragment.steps["reward"][3] = np.inf
    with pytest.raises(RunError, match="shared"), np.errstate(invalid="ignore"):
        train(KernelUpdater, plan, network, fragment)


@pytest.mark.parametrize(
    "overrides",
    [
        {"network": {"kind": "conv", "conv": [{"filters": 2, "kernel": 3, "stride": 2}]}},
        {"algorithm.name": "mappo"},
        {"algorithm.precision": "bfloat16"},
    ],
)
def test_anything_else_is_left_to_autograd(overrides):
    plan = plan_of(HARVEST | overrides)
    assert not KernelUpdater.can_train(plan.spec.algorithm, Runner(plan).networks.values(), CPU)


@pytest.mark.parametrize(
    "name", ["observation/RGB", "observation/READY_TO_SHOOT", "previous_action", RNN_STATE]
)
def test_the_kernels_are_not_handed_an_array_of_another_width(name):
    _, network, fragment = experience(MEMORY)
    inputs = {key: values[:3] for key, values in fragment.inputs.items()}
    inputs[RNN_STATE] = np.zeros((3, network.rnn_state_size), np.float32)
    forward = KernelForward(network, with_values=True)
    assert len(forward(inputs).logits) == 3
    with pytest.raises(ValueError, match="but was given an array of the shape"):
        forward(inputs | {name: np.tile(inputs[name], 2)})
