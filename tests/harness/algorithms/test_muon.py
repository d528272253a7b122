"""Muon, against torch's own, and the cosine schedule that often goes with it."""

import pytest
import torch
from torch import nn

import harness
from harness.algorithms.muon import Muon
from harness.methods import Ppo
from harness.spec.schedule import Schedule


def test_matrices_step_as_with_torchs_muon_and_all_else_as_with_adam():
    first = [torch.randn(shape) for shape in [(32, 80), (64, 40), (40, 4, 3, 3), (8, 64), (64,)]]
    ours = [nn.Parameter(each.clone()) for each in first]
    theirs = [
        nn.Parameter(each.flatten(1) if each.ndim > 1 else each) for each in map(torch.clone, first)
    ]
    optimizers = [
        Muon(ours, lr=0.01),
        torch.optim.Muon(theirs[:3], lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(theirs[3:], lr=0.01),
    ]
    for _ in range(4):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert all(each.grad is not None for each in ours)
    for start, own, other in zip(first, ours, theirs, strict=True):
        # torch's computes in bfloat16.
        assert (own - other.view_as(own)).norm() < 0.05 * (own - start).norm()


def test_a_hook_runs_once_for_a_step_and_sees_the_gradients():
    """Workers average the gradients of an algorithm's own optimisers in such a hook."""
    weight, seen = nn.Parameter(torch.randn(32, 32)), []
    torch.optim.Adam([weight])  # The first one makes torch wrap Adam's `step`.
    optimizer, weight.grad = Muon([weight]), torch.ones(32, 32)
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad is not None))
    optimizer.step()
    assert seen == [True]


def test_a_resumed_run_keeps_its_optimizer(train):
    train({"algorithm.optimizer": "muon", "stop.iterations": 1}, run_id="run")
    with pytest.raises(harness.InputError, match="optimizer: cannot change"):
        train({"algorithm.optimizer": "adam", "stop.iterations": 2}, run_id="run", resume=True)


def test_a_cosine_schedule_is_half_a_wave_between_each_two_corners():
    schedule = Schedule(points=[(100, 0), (400, 4), (700, 2)], shape="cosine")
    values = [schedule.at(step) for step in range(0, 900, 100)]
    assert values == pytest.approx([0, 0, 1, 3, 4, 3.5, 2.5, 2, 2])


class WithSgd(Ppo):
    def build_optimizer(self, parameters):
        return torch.optim.SGD(parameters)


@pytest.mark.parametrize("name", ["ppo", f"{__name__}:WithSgd"])
def test_a_run_says_when_its_algorithm_leaves_muon_out(name, train, capsys):
    train({"algorithm.name": name, "algorithm.optimizer": "muon"})
    assert ("algorithm.optimizer has no effect" in capsys.readouterr().out) == (name != "ppo")
