"""Whole runs of IMPALA, APPO, DQN and SAC."""

import numpy as np
import pytest

import harness
from tests.support import (
    assert_curves_are_whole,
    last_checkpoint,
    lines,
    method_game,
    same_arrays,
    score,
)
from tests.support.unity import player, unity_spec

REPLAY = {"warmup": 200, "agent_steps_per_gradient": 4, "tau": 0.05, "learning_rate": 0.003}
REPLAY |= {"env_steps_per_update": 100, "minibatch_size": 64, "gamma": 0.8}
EXPLORATION = {"exploration": {"start": 1, "end": 0.02, "over": 1000}}


@pytest.mark.learning
@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "appo", "env_steps_per_update": 100, "minibatch_size": 50, "learning_rate": 0.005},
        {"name": "impala", "env_steps_per_update": 50, "learning_rate": 0.01, "gamma": 0.5},
        {"name": "dqn", **REPLAY, **EXPLORATION, "n_step": 1},
        {"name": "sac", **REPLAY},
    ],
    ids=lambda algorithm: algorithm["name"],
)
def test_it_meets_a_target_and_resumes_where_it_was(train, algorithm):
    stop = {"env_steps": 9000, "target": {"at_least": 9}}
    result = train({"algorithm": algorithm, "stop": stop})
    assert result.stop_criterion == "target"
    assert score(result.policies["shared"], "envs.probes:Identity") == 10

    before = last_checkpoint(result.folder).policies["shared"]
    end = result.env_steps + 400
    still = {"stop": {"env_steps": end}, "algorithm.learning_rate": 0}
    still |= {"algorithm.tau": 1e-30} if "tau" in algorithm else {}
    assert train(still, None, resume=result.folder).return_per_capita > 8.5
    after = last_checkpoint(result.folder).policies["shared"]
    assert same_arrays(before.weights, after.weights)
    assert same_arrays(before.aux_modules, after.aux_modules)
    assert after.optimizer["action_head.bias/step"] > before.optimizer["action_head.bias/step"]
    size = algorithm["env_steps_per_update"]
    assert_curves_are_whole(result.folder, range(size, end + 1, size))


@pytest.mark.learning
def test_sac_learns_continuous_actions_from_a_later_reward(train):
    overrides = {"algorithm": {"name": "sac", **REPLAY}, "stop.env_steps": 3000}
    result = train(method_game("Aim") | overrides)
    assert score(result.policies["shared"], "tests.method_games:Aim") > 0.9
    assert lines(result.folder)[-1]["policies"]["shared"]["temperature"] < 0.15


@pytest.mark.learning
@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_it_learns_the_maze_within_its_masks_and_exports(train, name):
    algorithm = {"name": name, **REPLAY, "agent_steps_per_gradient": 12, "learning_rate": 0.002}
    algorithm |= {"env_steps_per_update": 20, "temperature": 0.02}
    algorithm |= {"exploration": {"start": 1, "end": 0.02, "over": 300}}
    spec = unity_spec(player("maze"), 9000) | {"algorithm": algorithm, "network": {"hidden": [64]}}
    result = train(spec=spec, quiet=True)
    scores = [line["return_per_capita"] for line in lines(result.folder, "episodes.jsonl")]
    assert min(scores) == 0
    assert np.mean(scores[-150:]) > 0.9
    assert result.exports["Maze"].exists()


def test_policies_can_have_different_algorithms(train):
    own = {"agent_1": {"algorithm": {"name": "dqn", "warmup": 0}}}
    result = train({"policies": {"sharing": "independent", "overrides": own}})
    policies = lines(result.folder)[-1]["policies"]
    assert "policy_loss" in policies["agent_0"]
    assert "q" in policies["agent_1"]
    train({"algorithm.max_lag": 1, "stop.env_steps": 500}, None, resume=result.folder)
    lags = [line.get("pipeline", {}).get("max_policy_lag") for line in lines(result.folder)]
    assert lags[:4] == [None, None, None, 0]
    assert lags[4] in (0, 1)
    with pytest.raises(harness.InputError, match="cannot change from 'dqn' to 'sac'"):
        train({"policies.overrides.agent_1.algorithm": "sac"}, None, resume=result.folder)


def test_another_algorithms_keys_draw_a_warning(train, capsys):
    train({"algorithm.name": "dqn", "algorithm.entropy": 0.1, "algorithm.clip": 0.1})
    assert "dqn has no clip, entropy, so that has no effect" in capsys.readouterr().err
