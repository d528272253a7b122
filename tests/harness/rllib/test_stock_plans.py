"""What is refused or said before one of RLlib's own algorithms trains, and how it is stored."""

import base64
import logging
import pickle
import zlib

import numpy as np
import pytest
import torch
import yaml

import harness
from harness.planning import planner
from harness.rllib import stock
from tests.support import ROOT, phases_of

PROJECT = "tests.rllib_project"
SPEC = {
    "name": "quick",
    "env": "envs.probes:Identity",
    "algorithm": {"name": "rllib", "config": f"{PROJECT}:ppo"},
    "stop": {"env_steps": 300},
    "python_path": [str(ROOT)],
}


def plan_with(overrides, spec=SPEC):
    phase = phases_of(spec, overrides)[0]
    return phase, planner.make_plan(phase, local=False)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("algorithm.gamma", 0.99),
        ("algorithm.entropy", 0.1),
        ("network", "lstm"),
        ("shaping", {"sharing": 0.5}),
        ("self_play", True),
        ("population", {"mix": {"learner": 1, "random": 1}}),
        ("policies.pool", 2),
        ("policies.overrides", {"shared": {"shaping": {"svo": 45}}}),
        ("resources.threads", 2),
        ("inference", "greedy"),
    ],
)
def test_a_key_of_our_own_loop_is_refused(key, value):
    with pytest.raises(harness.InputError, match=f"{key}: has no effect on RLlib's own"):
        plan_with({key: value})


def test_a_start_from_only_the_layers_that_fit_is_refused(tmp_path):
    with pytest.raises(harness.InputError, match=r"init_from\.partial: has no effect on RLlib's"):
        plan_with({"init_from": {"run": str(tmp_path), "partial": True}})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm.config": None}, "algorithm.config: is missing"),
        ({"algorithm.confg": 1}, "algorithm.confg: "),
        ({"algorithm.config": f"{PROJECT}:not_a_config"}, "must return the config of an algorithm"),
        ({"algorithm.config": f"{PROJECT}:too_large_a_minibatch"}, "RLlib refuses it"),
        ({"algorithm.config_args.rate": 1}, "unexpected keyword argument 'rate'"),
        ({"env": "coins"}, "FlattenObservations"),
        (
            {"algorithm.config": f"{PROJECT}:with_its_own_game", "policies": "independent"},
            "it has the policies shared, and the spec has agent_0, agent_1",
        ),
    ],
)
def test_a_config_that_cannot_train_is_refused(overrides, message):
    with pytest.raises(harness.InputError, match=message):
        plan_with(overrides)


def test_what_the_spec_replaces_in_a_config_is_named():
    phase, plan = plan_with({"algorithm.config": f"{PROJECT}:with_its_own_game"})
    warnings = [each for each in planner.warnings_about(phase, plan, False) if "replaces" in each]
    assert [each.split()[1] for each in warnings] == [
        "environment(...)",
        "policy_mapping_fn",
        "seed",
    ]


def test_sizes_come_from_the_spec_or_else_the_config_and_the_stored_spec_repeats_them():
    _, plan = plan_with({"resources.learners": 2, "resources.envs_per_runner": 3})
    resources = plan.spec.resources
    assert (resources.runners, resources.learners, resources.envs_per_runner) == (0, 2, 3)
    assert plan.bundles == [{"CPU": 1}] * 3
    stored = yaml.safe_load(yaml.safe_dump(plan.spec.to_data()))
    assert (stored["algorithm"], "network" in stored) == (SPEC["algorithm"], False)
    assert plan_with({}, stored)[1].spec == plan.spec


def test_a_tensor_in_a_connectors_state_comes_back():
    state = stock.from_array(stock.to_array({"mine": torch.arange(3.0)}, "a test"))
    assert state["mine"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("form", [bytes.decode, bytes, lambda b: np.frombuffer(b, np.uint8)])
def test_a_pickle_in_a_connectors_state_is_never_opened(form):
    hidden = form(base64.b64encode(zlib.compress(pickle.dumps([1.0]))))
    stored = stock.to_array({"MeanStdFilter": {"a": [{"mean_array": hidden}]}}, "a test")
    with pytest.raises(harness.InputError, match="holds a pickle"):
        stock.from_array(stored)


def test_planning_logs_none_of_rllibs_remarks(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray.rllib"), "handlers", [caplog.handler])
    caplog.set_level("INFO", "ray.rllib")
    plan_with({})
    logging.getLogger("ray.rllib").info("later")
    assert set(caplog.messages) == {"later"}
