"""A user's algorithm: its settings, its modules and optimisers, and what is refused."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import harness
from tests.support import ROOT, last_checkpoint, lines, same_arrays, score, spec_of, weights

OWN = "tests.own_methods"


def test_a_subclass_that_changes_nothing_is_the_built_in_algorithm(train):
    built_in = train()
    for name in ("harness.methods:Ppo", f"{OWN}:Pulled"):
        assert same_arrays(
            weights(train({"algorithm.name": name}).folder), weights(built_in.folder)
        )


def test_a_term_of_the_loss_follows_its_schedule_and_is_logged(train):
    pull = {"start": 5, "end": 2}
    result = train({"algorithm.name": f"{OWN}:Pulled", "algorithm.pull": pull})
    logged = [line["policies"]["shared"] for line in lines(result.folder)]
    assert [each["schedules"]["pull"] for each in logged] == [5, 4, 3]
    assert logged[-1]["pull_loss"] < logged[0]["pull_loss"]
    policy = harness.load_policy(result.policies["shared"])
    seen = policy.module.description.observations[0]
    for observation in np.eye(seen.size, dtype=seen.dtype):
        assert policy.act({0: observation}, greedy=True) == {0: 0}


def test_modules_optimisers_and_state_in_attributes_are_trained_and_resumed(train):
    result = train({"algorithm.name": f"{OWN}:Bookkeeper"})
    before = last_checkpoint(result.folder).policies["shared"]
    steps = lines(result.folder)[-1]["policies"]["shared"]["steps"]
    count = before.optimizer["helpers.own_head.weight/step"]
    assert before.optimizer["helpers.own_models_0.weight/adam:step"] == count > steps
    assert "helpers.own_models_0.weight/step" not in before.optimizer

    train({"stop.env_steps": 400, "algorithm.learning_rate": 0}, None, resume=result.folder)
    after = last_checkpoint(result.folder).policies["shared"]
    assert (after.aux_modules["own_head.weight"] == before.aux_modules["own_head.weight"]).all()
    assert after.optimizer["helpers.own_models_0.weight/adam:step"] == count * 4 / 3
    assert lines(result.folder)[-1]["policies"]["shared"]["steps"] == steps + count / 3


def test_a_whole_method_trains_several_policies_with_one_loss(train):
    """Giving costs the giver, so only a loss that spans both policies can learn it."""
    overrides = {"algorithm.name": f"{OWN}:TeamReinforce", "policies.sharing": "independent"}
    overrides |= {"env.factory": "tests.method_games:Dilemma", "stop.env_steps": 1500}
    assert train(overrides).return_per_capita > 1.8


def test_a_sweep_reaches_its_settings(train):
    sweep = {"parameters": {"algorithm.pull": [0, 5]}}
    result = train({"algorithm.name": f"{OWN}:Pulled", "sweep": sweep})
    table = harness.load_results(result.folder).metrics
    assert dict(table.groupby("setting")["policies/shared/schedules/pull"].max()) == {
        "pull=0": 0,
        "pull=5": 5,
    }


def test_its_settings_reach_a_process_that_cannot_import_them_yet(tmp_path):
    spec = spec_of({"algorithm.name": f"{OWN}:Pulled", "algorithm.pull": 2})
    code = (
        f"import sys, pickle; sys.path.insert(0, {str(ROOT)!r}); import envs.references, harness;"
        "sys.path.pop(0); print(pickle.load(sys.stdin.buffer).algorithm.pull.at(0))"
    )
    command = [sys.executable, "-I", "-c", code]
    printed = subprocess.check_output(command, input=pickle.dumps(spec), cwd=tmp_path)
    assert printed.strip() == b"2.0"


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"name": f"{OWN}:Pulled", "pul": 1}, "algorithm.pul: unknown key. Did you mean 'pull'"),
        ({"name": f"{OWN}:Pulled", "pull": "much"}, "algorithm.pull: must be a finite number"),
        ({"name": f"{OWN}:Puled", "pull": 1}, "^spec: algorithm.name: .*Did you mean 'Pulled'"),
        ({"name": "nowhere:Pulled"}, "Cannot find the module"),
        ({"name": "numpy:seterr"}, "must be a subclass of harness.methods.Algorithm"),
        ({"name": f"{OWN}:Unfinished"}, "must have the method loss"),
        ({"name": f"{OWN}:Clumsy"}, "constructor .* AttributeError.*own_methods.py"),
    ],
)
def test_what_cannot_work_is_refused_before_training(train, tmp_path, algorithm, message):
    from tests.support import QUICK

    with pytest.raises(harness.InputError, match=message):
        train(spec={**QUICK, "algorithm": algorithm})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [("Broadcast", r"`policy_loss` must be .* not \[50, 50\]"), ("Raises", "own_methods.py, line")],
)
def test_a_mistake_in_a_loss_is_named(train, name, message):
    with pytest.raises(harness.RunError, match=message):
        train({"algorithm.name": f"{OWN}:{name}"})


@pytest.mark.parametrize(
    ("network", "memory"),
    [
        ({"lstm": 8}, "trunk.lstm.weight_hh_l0"),
        ({"lstm": 8, "shared_trunk": False, "previous_action": True}, "trunk.lstm.weight_hh_l0"),
        ({"module": f"{OWN}:Gru"}, "own.module.gru.weight_hh_l0"),
    ],
)
def test_a_whole_method_unrolls_the_memory_that_played(train, network, memory):
    overrides = {"env": "envs.probes:Memory", "network": {**network, "sequence_length": 3}}
    result = train(overrides | {"algorithm.name": f"{OWN}:Recomputing"})
    assert max(line["policies"]["shared"]["gap"] for line in lines(result.folder)) < 1e-5
    moments = last_checkpoint(result.folder).policies["shared"].optimizer
    assert np.abs(moments[f"{memory}/exp_avg"]).max() > 0


def test_a_memory_is_never_passed_by(train):
    with pytest.raises(harness.RunError, match="has a memory, but was given no state"):
        train({"network.lstm": 8, "algorithm.name": f"{OWN}:Copying"})


@pytest.mark.learning
def test_a_whole_method_learns_to_remember(train):
    algorithm = {"name": f"{OWN}:TeamReinforce", "env_steps_per_update": 256, "learning_rate": 0.01}
    overrides = {"env": "envs.probes:Memory", "network.lstm": 32, "algorithm": algorithm}
    resources = {"runners": 0, "envs_per_runner": 16}
    result = train(overrides | {"resources": resources, "stop.env_steps": 25_000})
    assert score(result.policies["shared"], "envs.probes:Memory") == 1
