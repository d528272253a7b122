"""The loop's arrays, what it tells its listeners, and how networks act in it."""

import copy
import dataclasses
from typing import ClassVar

import numpy as np
import pytest
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback

from envs.probes import Identity
from harness.data.user_state import decode_state, encode_state
from harness.policy.distributions.sampling import draw_noise, sample
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.network import PolicyNetwork, tensor_of
from harness.rollout.collector import Collector
from harness.rollout.columns import Columns
from harness.rollout.listener import Listener
from tests.saved_games import Walk
from tests.support import game, lines, plan_of
from tests.support.rollouts import Runner, start_runner
from tests.support.unity import player, unity_spec

COINS = {"env": {"substrate": "coins", "max_length": 10}, "resources.envs_per_runner": 3}
CONV = {"network": {"kind": "conv", "conv": [{"filters": 2, "kernel": 3}], "hidden": [4]}}


def assert_drawn_by(network, fragment):
    """Check the fragment's logits and log-probabilities against the network's, in torch."""
    device = next(network.parameters()).device
    inputs = {name: tensor_of(column, device) for name, column in fragment.inputs.items()}
    logits = network.outputs(inputs).logits.detach().cpu()
    logp = HybridDistribution(logits, network.codec).logp(torch.tensor(fragment.steps["action"]))
    decided = fragment.is_decision()
    assert logits.std() > 0.01
    np.testing.assert_allclose(fragment.steps["logits"][decided], logits[decided], atol=2e-3)
    np.testing.assert_allclose(fragment.steps["log_prob"][decided], logp[decided], atol=2e-3)


@pytest.mark.parametrize("overrides", [{}, COINS, COINS | CONV], ids=["onnx", "kernels", "conv"])
def test_a_new_version_acts_with_the_networks_new_weights(overrides):
    runner = start_runner(overrides)
    network = runner.networks["shared"]
    for version in range(2):
        network.action_head.weight.data.normal_()  # As a fused optimiser, this leaves no mark.
        assert_drawn_by(network, runner.roll_out(30, version).fragments["shared"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
@pytest.mark.parametrize("overrides", [COINS, COINS | CONV], ids=["mlp", "conv"])
def test_a_network_acts_on_its_gpu(overrides):
    runner = start_runner(overrides)
    network = runner.networks["shared"].to("cuda")
    network.action_head.weight.data.normal_()
    runner.collector = Collector(runner.plan, 1, 0)
    runner.collector.add_policy("shared", network)
    assert_drawn_by(network, runner.roll_out(45).fragments["shared"])


def test_the_network_the_draw_and_the_row_need_no_value_from_their_device():
    """Tensors on the meta device have no values, so any wait for the host would raise."""
    env = {"factory": "tests.frozen_games:Signals", "args": {"actions": "hybrid"}}
    network = PolicyNetwork(plan_of({"env": env}).policies["shared"]).to("meta")
    noise = draw_noise(5, network.codec, np.random.default_rng(0))
    logits = network.outputs({"observation": torch.empty(5, 4, device="meta")}).logits
    actions = sample(logits, network.codec, [torch.tensor(each).to("meta") for each in noise])
    columns = Columns()
    columns.reserve(20)
    columns.write("action", slice(5, 10), actions)
    assert (columns["action"].shape, columns["action"].is_meta) == ((20, 2), True)


def test_a_column_takes_the_widest_memory_and_keeps_its_rows():
    columns = Columns()
    for row, memory in enumerate([[1, 2], [3, 4, 5], [6, 7]]):
        columns.reserve(row + 1)
        columns.write("memory", slice(row, row + 1), np.array([memory]))
    assert columns["memory"][:3].tolist() == [[1, 2, 0], [3, 4, 5], [6, 7, 0]]


@pytest.mark.parametrize("overrides", [game("Scripted", regular=True), COINS])
def test_rollouts_are_written_into_the_same_arrays_and_leave_their_fragments_alone(overrides):
    runner = start_runner(overrides)
    first = runner.roll_out(210).fragments["shared"]
    kept = {name: column.copy() for name, column in (first.inputs | first.steps).items()}
    (sheet,) = runner.collector._table._sheets.values()
    arrays = dict(sheet.columns)
    runner.roll_out(210)
    assert all(sheet.columns[name] is column for name, column in arrays.items())
    for name, column in (first.inputs | first.steps).items():
        np.testing.assert_array_equal(column, kept[name])


class Steering(Listener):
    """Has every agent take the last action."""

    def before_step(self, groups):
        for group in groups:
            group.behaviour.columns["action"][group.index] = 2


@pytest.mark.parametrize("overrides", [game("Scripted", regular=True), COINS])
def test_a_listeners_actions_are_the_ones_stored_and_remembered(overrides):
    runner = start_runner(overrides | {"network.previous_action": True})
    runner.collector.loop.listeners.append(Steering())
    fragment = runner.roll_out(21).fragments["shared"]
    assert (fragment.steps["action"][fragment.is_decision()] == 2).all()
    expected = np.where(fragment.steps["tick"] == 0, -1, 2)
    assert fragment.inputs["previous_action"][:, 0].tolist() == expected.tolist()


class Unruly(Identity):
    """Names an event that it never declared, and one that never happens. Its twin crashes once."""

    has_crashed = False

    def __init__(self, config):
        super().__init__()
        self._crashes, self._age = config.vector_index == 1, 0

    def step(self, action_dict):
        self._age += 1
        if self._crashes and self._age == 4 and not Unruly.has_crashed:
            Unruly.has_crashed = True
            raise OSError("gone")
        *others, _ = super().step(action_dict)
        return *others, {"agent_1": {"events": {"never": 0, "drifted": 0.5}}}


def test_a_crash_costs_only_that_games_episode_and_events_need_no_declaring(monkeypatch):
    plan = plan_of({"resources.envs_per_runner": 2, "resources.runners": 1})
    env = plan.spec.env.model_copy(update={"factory": f"{__name__}:Unruly"})
    runner = Runner(dataclasses.replace(plan, spec=plan.spec.model_copy(update={"env": env})))
    monkeypatch.setattr(Unruly, "has_crashed", False)
    assert runner.attempt(21) is None
    (fault,) = runner.collector.faults
    assert "gone" in fault.cause
    runner.collector.faults.clear()
    rollout = runner.roll_out(21)
    assert (rollout.env_steps, rollout.agent_steps) == (21, {"shared": 42})
    # The three steps before the crash are counted, but not learned from.
    assert rollout.fragments["shared"].sequences["length"].tolist() == [10, 10, 1, 1, 7, 7]
    (episode,) = rollout.episodes
    counts = [agent["behaviour"] for agent in episode["agents"].values()]
    assert counts == [{}, {"drifted": 5, "never": 0}]


class Late(Identity):
    """Names its first event at its 13th step, and another from its 16th on."""

    age = 0

    def step(self, action_dict):
        self.age += 1
        *others, _ = super().step(action_dict)
        events = {"first": 2} if self.age == 13 else {"second": 1} if self.age >= 16 else {}
        return *others, {"agent_1": {"events": events}}


def test_an_event_that_is_first_named_late_is_counted_from_that_step():
    overrides = {"env.factory": f"{__name__}:Late", "resources.envs_per_runner": 1}
    episodes = Runner(plan_of(overrides | {"resources.runners": 1})).roll_out(30).episodes
    counts = [each["agents"]["agent_1"]["behaviour"] for each in episodes]
    assert counts == [{}, {"first": 2, "second": 5}, {"second": 10}]


class CutShort(Walk):
    """Ends at a time limit, at which the agent whose turn it is not has no new observation."""

    def step(self, actions):
        observations, rewards, ended, _, infos = super().step(actions)
        return observations, rewards, {"__all__": False}, ended, infos


@pytest.mark.parametrize("steps", [5, 22, 23])
def test_a_saved_collector_goes_on_with_the_decisions_that_were_waiting(steps):
    network = {"lstm": 4, "sequence_length": 3, "previous_action": True}
    overrides = {"env": {"factory": f"{__name__}:CutShort"}, "network": network}
    unbroken = start_runner(overrides)
    unbroken.roll_out(steps)
    saved = decode_state(encode_state(unbroken.collector.save(), "the runner"))
    resumed = copy.copy(unbroken)
    resumed.collector = Collector(unbroken.plan, 1, saved["seed"], saved=saved)
    resumed.collector.add_policy("shared", unbroken.networks["shared"])
    expected, found = (each.roll_out(30, version=1) for each in (unbroken, resumed))
    assert expected.episodes and found.episodes == expected.episodes
    np.testing.assert_equal(vars(found.fragments["shared"]), vars(expected.fragments["shared"]))


class Counting(RLlibCallback):
    """Keeps each agent's return, and its numbers of actions and of their log-probabilities."""

    agents: ClassVar[dict] = {}

    def on_episode_end(self, *, episode, **kwargs):
        for agent, own in episode.agent_episodes.items():
            outputs = own.get_extra_model_outputs("action_logp")
            self.agents[agent] = own.get_return(), len(own.get_actions()), len(outputs)


def test_hooks_get_the_actions_of_unity_agents_that_wait_while_others_step(train):
    Counting.agents.clear()
    overrides = {"callbacks": f"{__name__}:Counting", "stop": {"env_steps": 40}}
    result = train(overrides, unity_spec(player("relay")))
    episodes = lines(result.folder, "episodes.jsonl")
    logged = {name: each for episode in episodes for name, each in episode["agents"].items()}
    assert len(logged) > 20
    assert Counting.agents == {n: (pytest.approx(a["return"]), 3, 3) for n, a in logged.items()}
