"""A gradient step on other devices, and with the kernels."""

import dataclasses

import numpy as np
import pytest
import torch

from harness.algorithms.learner_info import LearnerInfo
from harness.methods import Ppo
from harness.policy.network import PolicyNetwork
from harness.store.checkpoints import PolicyState
from harness.training import gradients
from harness.training.optimization import Updater
from tests.harness.algorithms.batches import batch_of, learn, learning_for, signals_plan
from tests.harness.algorithms.test_workers import LSTM, REPLAY, REWARDS, arrays

META = torch.device("meta")
NETWORKS = {
    "mlp": {"network.normalize": True, "network.agent_id": True},
    "conv": {"network.kind": "conv", "network.conv": [{"filters": 2, "kernel": 3, "stride": 2}]},
    "lstm": LSTM,
}
METHODS = [
    {"algorithm.name": "ppo", REWARDS: {"name": "rnd", "gamma": 0.5}},
    {"algorithm.name": "tests.own_methods:Bookkeeper"},
    {"algorithm.name": "impala", **LSTM},
    {"algorithm.name": "mappo", "policies.sharing": "independent"},
    {"algorithm.name": "poca"},
    {"algorithm.name": "dqn", **REPLAY},
    {"algorithm.name": "qmix", **REPLAY, **LSTM},
]


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("name", ["ppo", "appo", "mappo", "poca"])
def test_no_gradient_step_reads_a_value_and_all_have_one_shape(name, network):
    """Tensors on the meta device have only shapes, so whatever would wait for a GPU raises."""
    overrides = {"algorithm.name": name, "algorithm.minibatch_size": 16, **NETWORKS[network]}
    plan = signals_plan(overrides, players=3, actions="hybrid", senses=["picture"])
    networks = {"shared": PolicyNetwork(plan.policies["shared"]).to(META)}
    updater = Updater(plan.spec.algorithm, networks, {"shared": PolicyState({})}, LearnerInfo(META))
    for each in updater.parameters:  # torch would refuse to make fused Adam's state there.
        moments = {key: torch.zeros_like(each) for key in ("exp_avg", "exp_avg_sq")}
        updater.optimizer.state[each] = {"step": each.new_zeros(()), **moments}
    data = updater.algorithm.prepare_batch(batch_of(plan, [1, 3, 5]))
    shapes = set()
    for minibatch in updater.algorithm.minibatches(data, 4, seed=0):
        loss, statistics = updater.step(minibatch, plan.spec.algorithm.schedules_at(0, 0))
        fields = [*vars(minibatch).values(), *getattr(minibatch.critic, "args", ())]
        shapes.add(tuple(each.shape for each in fields if isinstance(each, torch.Tensor)))
    assert len(shapes) == 1
    assert {each.device for each in [loss, *statistics.values()]} == {META}
    assert networks["shared"].action_head.weight.grad.is_meta
    with pytest.raises(RuntimeError, match="meta"):
        float(loss.detach())


def test_a_tensor_in_a_users_state_comes_back_on_the_learners_device():
    plan = signals_plan({})
    saved = PolicyState({}, user_state=gradients.state_arrays({"seen": [torch.ones(2)]}, "ours"))
    networks = {"shared": PolicyNetwork(plan.policies["shared"]).to(META)}
    updater = Updater(plan.spec.algorithm, networks, {"shared": saved}, LearnerInfo(META))
    assert updater.algorithm.state["seen"][0].is_meta


def after_two_updates(plan, device="cpu"):
    learning = learning_for(plan, device=torch.device(device))
    for update in range(2):
        learn(learning, batch_of(plan, range(4 * update, 4 * update + 4)), update)
    return learning


def assert_close(found, expected):
    found, expected = arrays(found), arrays(expected)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, 1e-2, 2e-4, err_msg=key)


@pytest.mark.parametrize("overrides", METHODS)
def test_every_method_learns_the_same_through_the_kernels(overrides):
    found, expected = (after_two_updates(signals_plan(overrides, own)) for own in (True, False))
    assert all(each.passes for each in found.networks.values())
    assert_close(found, expected)


class Sparing(Ppo):
    """Freezes one layer, and blanks another one's gradient by a hook."""

    def __init__(self, spec, networks, learner):
        super().__init__(spec, networks, learner)
        self.network.trunk.hidden[0].weight.requires_grad_(False)
        self.network.action_head.weight.register_hook(lambda gradient: 0 * gradient)


class Tiring(Ppo):
    def after_step(self):
        self.network.value_head.requires_grad_(False)
        self.state.setdefault("head", self.network.value_head.weight.detach().clone())


def test_frozen_parameters_and_hooks_hold_with_the_kernels():
    plan = signals_plan({"algorithm.name": f"{__name__}:Sparing"}, kernels=True)
    first, last = learning_for(plan).weights("shared"), after_two_updates(plan).weights("shared")
    still = {name for name in first if np.array_equal(first[name], last[name])}
    assert still == {"trunk.hidden.0.weight", "action_head.weight"}
    plan = signals_plan({"algorithm.name": f"{__name__}:Tiring"}, kernels=True)
    algorithm = after_two_updates(plan).updaters["shared",].algorithm
    assert torch.equal(algorithm.state["head"], algorithm.network.value_head.weight)


class Watching(Ppo):
    def __init__(self, spec, networks, learner):
        super().__init__(spec, networks, learner)
        self.network.value_head.eval()

    def after_step(self):
        self.state["modes"] = [self.network.action_head.training, self.network.value_head.training]


def test_a_network_is_in_train_mode_only_while_it_learns_and_where_its_code_has_left_it_so():
    learning = after_two_updates(signals_plan({"algorithm.name": f"{__name__}:Watching"}))
    assert learning.updaters["shared",].algorithm.state["modes"] == [True, False]
    assert not any(each.training for each in learning.networks["shared"].modules())


def test_an_optimisers_moments_do_not_fade_into_subnormal_numbers():
    plan = signals_plan({"algorithm.value_weight": 0})
    learning = after_two_updates(plan)
    state = learning.updaters["shared",].optimizer.state[
        learning.networks["shared"].value_head.bias
    ]
    state["exp_avg"].fill_(1e-31)
    learn(learning, batch_of(plan, [0]))
    assert state["exp_avg"] == 0


@pytest.mark.parametrize("name", ["ppo", "tests.own_methods:Bookkeeper"])
def test_threads_do_not_change_a_bit(name):
    overrides = {"algorithm.name": name, "algorithm.minibatch_size": 1024}
    plan = signals_plan(overrides | {"network.hidden": [160, 160]}, kernels=True)
    batch, results = batch_of(plan, [*range(204), 209]), []
    assert batch.agent_steps == 2048  # Each minibatch's gradient then has two parts.
    for threads in (1, 2):
        learning = learning_for(
            dataclasses.replace(plan, path=dataclasses.replace(plan.path, threads=threads))
        )
        learn(learning, batch)
        results.append(arrays(learning))
    np.testing.assert_equal(*results)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("name", ["ppo", "mappo", "poca", "dqn", "qmix"])
def test_a_gpu_learns_what_the_cpu_does(monkeypatch, name, network):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    overrides = {"algorithm.name": name, **NETWORKS[network]} | (REPLAY if "q" in name else {})
    plan = signals_plan(overrides, senses=["picture"])
    found = after_two_updates(plan, "cuda")
    assert found.networks["shared"].action_head.weight.is_cuda
    assert_close(found, after_two_updates(plan))
