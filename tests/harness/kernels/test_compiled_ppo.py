"""PPO's compiled terms, and Adam's short step, against torch's own."""

import copy
import dataclasses

import pytest
import torch

from harness.methods import Ppo
from harness.training import gradients
from tests.harness.algorithms.batches import batch_of, learning_for, signals_plan
from tests.harness.algorithms.test_devices import after_two_updates, assert_close
from tests.harness.algorithms.test_workers import LSTM

TWO_TRUNKS = {"network.shared_trunk": False}


def compare_with_torch(overrides, **game):
    """Hold the shortcut equal to `Ppo.loss`, and return the statistics of the batch."""
    overrides = {"algorithm.entropy": 0.3, "algorithm.value_weight": 0.7} | overrides
    plan = signals_plan(overrides, kernels=True, **game)
    updater = learning_for(plan).updaters["shared",]
    ppo, schedules = updater.algorithm, plan.spec.algorithm.schedules_at(0, 0)
    data = ppo.prepare_batch(batch_of(plan, range(8)))
    for each in updater.parameters:
        each.data += 0.3 * torch.randn(each.shape)
    *_, minibatch = ppo.minibatches(data, 7, seed=0)
    loss, terms = ppo.loss(minibatch, schedules)
    slopes = torch.autograd.grad(loss, updater.parameters, allow_unused=True)
    expected, statistics = (slopes, minibatch.new_log_probs.clone()), ppo.batch_statistics(data)

    *_, minibatch = ppo.minibatches(data, 7, seed=0)
    assert not minibatch.mask.all()
    gradient = gradients.FlatGradient(updater.parameters, ppo.learner.peers)
    ours, our_terms = updater._shortcut(minibatch, schedules, gradient.collect)
    assert ours == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
    means = {key: each.item() for key, each in terms.items()}
    assert our_terms == pytest.approx(means, rel=1e-4, abs=1e-5)
    found = [each.grad for each in updater.parameters], minibatch.new_log_probs
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    return statistics


@pytest.mark.parametrize("name", ["ppo", "impala"])
@pytest.mark.parametrize("actions", ["discrete", "branches", "continuous", "hybrid"])
@pytest.mark.parametrize("network", [{}, LSTM | TWO_TRUNKS])
def test_the_compiled_loss_equals_ppos(monkeypatch, name, actions, network):
    if actions == "hybrid":
        monkeypatch.setattr("harness.kernels.passes._part_count", lambda seen: 2)
    senses = ["action_mask"] if actions in ("discrete", "hybrid") else []
    overrides = {"algorithm.name": name} | network
    statistics = compare_with_torch(overrides, actions=actions, senses=senses)
    assert (statistics["clipped"] > 0) == (name == "ppo")


class Changing(Ppo):
    """Each `way` is something else that a subclass may do in `loss_terms`."""

    class Settings(Ppo.Settings):
        way: str = "adds"

    def loss_terms(self, minibatch, outputs, schedules):
        way = self.spec.way
        self.state["calls"] = self.state.get("calls", 0) + 1
        if way == "replaces advantages":
            minibatch.advantages = minibatch.advantages + 1
        elif way == "writes to targets":
            minibatch.value_targets.mul_(2)
        elif way == "replaces outputs":
            outputs = dataclasses.replace(outputs, values=outputs.values.tanh())
        elif way == "narrows the clip":
            schedules = {**schedules, "clip": 0.01}
        terms = super().loss_terms(minibatch, outputs, schedules)
        if way == "adds":
            terms["logits"] = outputs.logits.softmax(1)[:, 0] * outputs.values
            terms["others"] = outputs.log_probs * outputs.entropies + outputs.features.mean(1)
            terms["weights"] = self.network.action_head.weight.double().square().sum()
            terms["constant"] = minibatch.advantages > 0
        elif way == "scales a term":
            terms["policy_loss"] *= minibatch.value_targets
            terms["again"] = super().loss_terms(minibatch, outputs, schedules)["policy_loss"]
        elif way == "drops the critic":
            del terms["value_loss"]
        elif way == "differentiates":
            weight = self.network.trunk.hidden[0].weight
            total = terms["policy_loss"] @ minibatch.weights
            terms["slope"] = torch.autograd.grad(total, weight, create_graph=True)[0].square().sum()
        elif way == "hooks the logits":
            outputs.logits.register_hook(lambda gradient: 0 * gradient)
        elif way == "hooks the log-probabilities":
            outputs.log_probs.register_hook(lambda gradient: 3 * gradient)
        elif way.startswith("differentiates"):
            names, keeps_graph = ("logits", "log_probs", "values"), "twice" in way
            total = sum(terms.values()).sum() + outputs.logits.softmax(1)[:, 0].sum()
            inputs = [getattr(outputs, name) for name in names]
            slopes = torch.autograd.grad(total, inputs, retain_graph=True, create_graph=keeps_graph)
            for name, slope in zip(names, slopes, strict=True):
                terms[name] = slope.reshape(len(slope), -1).tanh().mean(1)
        return terms


LOOKS = [
    *("hooks the logits", "hooks the log-probabilities"),
    *("differentiates by the outputs", "differentiates by the outputs twice"),
]


@pytest.mark.parametrize(
    "way",
    [
        *("adds", "scales a term", "drops the critic", "differentiates", *LOOKS),
        *("replaces advantages", "writes to targets", "replaces outputs", "narrows the clip"),
    ],
)
def test_a_subclass_gets_the_gradient_of_whatever_it_makes_of_the_terms(way):
    overrides = {"algorithm.name": f"{__name__}:Changing", "algorithm.way": way}
    compare_with_torch(overrides | TWO_TRUNKS, actions="hybrid")


@pytest.mark.parametrize("way", LOOKS)
def test_a_subclass_that_looks_between_the_outputs_and_the_terms_learns_as_in_torch(way):
    overrides = {"algorithm.name": f"{__name__}:Changing", "algorithm.way": way}
    found, expected = (after_two_updates(signals_plan(overrides, own)) for own in (True, False))
    assert_close(found, expected)
    calls = [each.updaters["shared",].algorithm.state["calls"] for each in (found, expected)]
    assert calls[0] == calls[1]


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}, {"amsgrad": True}])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_the_short_step_of_adam_gives_torchs_bits(options, is_hooked):
    first, results = [torch.randn(3, 5, requires_grad=True) for _ in range(2)], []
    for step in (gradients.step, lambda optimizer: optimizer.step()):
        weights, calls = copy.deepcopy(first), []
        optimizer = torch.optim.Adam(weights, fused=True, **options)
        if is_hooked:
            optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        for index in range(6):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + index)
            weights[0].grad = weights[0].detach().sin()
            weights[1].grad = weights[1].detach().cos() if index % 2 else None
            step(optimizer)
        results.append((weights, optimizer.state_dict()["state"], len(calls)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
