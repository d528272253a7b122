"""A guest with many members, in the loop on the CPU and on a device."""

import contextlib
import dataclasses

import pytest
import torch

from harness.data.messages import Orders
from harness.data.plan import FrozenPolicy
from harness.kernels.forward import EnsembleKernelForward
from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.policy.ensemble import Ensemble
from harness.policy.network import PolicyNetwork, arrays_of
from harness.rollout.collector import Collector
from harness.rollout.device.collector import DeviceCollector
from tests.harness.rollout.test_device_collector import BASE, CPU, GAMES, MEMORY, sequences_of
from tests.support import plan_of
from tests.support.devices import needs_the_extra
from tests.support.graphs import ON_A_GPU, cpu_as_gpu


def always(description, action):
    network = PolicyNetwork(description)
    network.action_head.bias.data[action] = 100
    return FrozenPolicy(description, arrays_of(network))


@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=needs_the_extra)])
def test_each_seat_is_played_by_the_member_on_record_in_one_pass(on_device, monkeypatch):
    torch.set_num_threads(1)  # As in a runner.
    population = {"mix": {"few": 1, "many": 2}, "guests": {"few": "here", "many": "there"}}
    overrides = BASE | MEMORY | {"population": population, "algorithm.name": "mappo"}
    owner, name = (Ensemble, "outputs") if on_device else (EnsembleKernelForward, "__call__")
    passes, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: passes.append(1) or real(*given))
    with cpu_as_gpu() if on_device else contextlib.nullcontext():
        plan = plan_of(overrides | (ON_A_GPU if on_device else {}))
        description = plan.policies["shared"]
        guests = {
            name: {str(action): always(description, action) for action in actions}
            for name, actions in {"few": (6, 7), "many": range(6)}.items()
        }
        plan = dataclasses.replace(plan, guests=guests)
        collector = DeviceCollector(plan, 1, 0, CPU) if on_device else Collector(plan, 1, 0)
        collector.add_policy("shared", PolicyNetwork(description))
        orders = Orders(3, env_settings_at(plan.spec, {}, Counters()))
        rollouts = [collector.collect(orders, GAMES * 20) for _ in range(10)]
    actions = {}
    for fragment in (each for rollout in rollouts for each in rollout.critic_only["shared"]):
        for key, own in sequences_of(fragment).items():
            actions.setdefault(key, set()).update(own["action"][:-1, 0].tolist())
    seen = set()
    for record in (each for rollout in rollouts for each in rollout.episodes):
        for player, agent in enumerate(record["agents"].values()):
            if "guest" in agent:
                assert actions[record["id"], player] == {int(agent["member"])}
                seen.add(agent["member"])
    assert len(seen) > 5
    assert 0 < len(passes) <= len(guests) * 200
