"""Learning is scored from the saved policy, on games whose best score is known."""

import math
import subprocess
import sys

import pytest

from tests.games import Spy
from tests.support import game, lines, same_arrays, score, weights

MEMORY = {"env": "envs.probes:Memory", "stop.env_steps": 6000, "resources.envs_per_runner": 10}
MEMORY |= {"algorithm.env_steps_per_update": 200, "algorithm.minibatch_size": 100}


@pytest.mark.parametrize("sharing", ["shared", "independent"])
@pytest.mark.learning
def test_identity(train, sharing):
    result = train({"stop.env_steps": 2000, "policies.sharing": sharing})
    assert len(result.policies) == (1 if sharing == "shared" else 2)
    for folder in result.policies.values():
        assert score(folder, "envs.probes:Identity") == 10


@pytest.mark.learning
def test_memory_needs_the_lstm(train):
    with_lstm = train(MEMORY | {"network.lstm": 16})
    assert score(with_lstm.policies["shared"], "envs.probes:Memory") == 1
    assert score(train(MEMORY).policies["shared"], "envs.probes:Memory", episodes=100) < 0.65


@pytest.mark.learning
def test_truncation_is_not_termination(train):
    probe = {"env": "envs.probes:Truncation", "stop.env_steps": 4000, "algorithm.gamma": 0.9}
    result = train(probe | {"resources.envs_per_runner": 10, "algorithm.learning_rate": 0.02})
    assert score(result.policies["shared"], "envs.probes:Truncation", episodes=1) == 1


@pytest.mark.learning
def test_images_dictionaries_and_hybrid_actions(train):
    network = {"kind": "conv", "normalize": True, "hidden": [64], "shared_trunk": False}
    overrides = {"network": network, "stop.env_steps": 10_000, "resources.envs_per_runner": 10}
    result = train(game("Mixed") | overrides | {"algorithm.learning_rate": 0.003})
    assert score(result.policies["shared"], "tests.games:Mixed") > 2.7


@pytest.mark.learning
def test_agents_learn_from_shaped_reward_but_returns_stay_the_games(train):
    result = train({"stop.env_steps": 2000, "shaping.bonuses.scored": -2})
    assert score(result.policies["shared"], "envs.probes:Identity") == 0
    for agent in lines(result.folder, "episodes.jsonl")[0]["agents"].values():
        assert agent["return"] == -agent["shaped_return"] == agent["behaviour"].get("scored", 0)


def test_schedules_reach_the_learner_and_the_runners(train):
    falling = [[0, 0.01], [100, 0]]
    overrides = {
        "algorithm.learning_rate": falling,
        "shaping.bonuses.scored": {"start": 3, "end": 0},
    }
    short = train(overrides | {"stop.env_steps": 100})
    long = train(overrides)
    assert same_arrays(weights(short.folder), weights(long.folder))
    for episode in lines(long.folder, "episodes.jsonl"):
        bonus = 3 - (episode["env_steps"] - 1) // 100
        agent = episode["agents"]["agent_0"]
        assert agent["shaped_return"] == pytest.approx(agent["return"] * (1 + bonus))


@pytest.mark.learning
def test_a_large_entropy_bonus_keeps_the_policy_random_until_it_falls(train):
    result = train({"algorithm.entropy": [[1000, 20], [1100, 0]], "stop.env_steps": 3200})
    entropy = [line["policies"]["shared"]["entropy"] for line in lines(result.folder)]
    assert entropy[9] > 1.35
    assert entropy[-1] < 0.7


def test_a_seed_repeats_a_run_and_another_does_not(train):
    first, again, other = train(), train(), train({"seed": 1})
    assert same_arrays(weights(first.folder), weights(again.folder))
    assert not same_arrays(weights(first.folder), weights(other.folder))


def test_pettingzoo_by_role(train):
    env = {"factory": "mpe2.simple_adversary_v3:parallel_env", "args": {"continuous_actions": True}}
    result = train({"env": env, "policies.sharing": "by_role"})
    assert sorted(result.policies) == ["adversary", "agent"]
    assert result.episodes == 12
    assert result.agent_steps == 900


def test_agents_that_come_and_go_train_an_lstm_on_the_memory_that_they_played_with(train):
    overrides = game("Scripted") | {"network.lstm": 8, "policies.sharing": "independent"}
    overrides["network.sequence_length"] = 2
    # One gradient step for each update, so the logged KL is from before the weights have moved.
    overrides |= {"algorithm.epochs": 1, "algorithm.minibatch_size": 1000}
    first = train(overrides | {"stop.env_steps": 100}).folder
    last = train(overrides).folder
    for name in ("a0", "a1", "a2"):
        # Later updates also hold decisions that waited for their reward across an update.
        assert lines(last)[0]["policies"][name]["kl"] == pytest.approx(0, abs=1e-9)
        before = weights(first, name)
        unchanged = [key for key, new in weights(last, name).items() if (new == before[key]).all()]
        assert unchanged == []


@pytest.mark.system
def test_melting_pot_with_deepminds_network_reports_behaviour(train):
    env = {"substrate": "coins", "downsample": False}
    result = train(
        {
            "env": env,
            "network": "deepmind",
            "stop": {"episodes": 1},
            "resources.runners": 1,
            "algorithm.env_steps_per_update": 500,
            "algorithm.epochs": 1,
            "algorithm.minibatch_size": 500,
        }
    )
    episodes = lines(result.folder, "episodes.jsonl")
    assert episodes[0]["length"] >= 299
    players = [agent for episode in episodes for agent in episode["agents"].values()]
    coins = [player["behaviour"].get("coin_consumed", 0) for player in players]
    assert sum(coins) > 0
    # A coin pays its collector 1, and a coin of the other colour costs the other player 2.
    for player, collected in zip(players, coins, strict=True):
        assert player["return"] <= collected
        assert (collected - player["return"]) % 2 == 0
    reported = lines(result.folder)[-1]["policies"]["shared"]
    behaviour = dict(reported["behaviour"])
    assert behaviour.pop("coin_consumed") == pytest.approx(sum(coins) / len(coins))
    assert behaviour.keys() <= {"coin_consumed_own", "coin_consumed_other"}
    assert sum(behaviour.values()) == pytest.approx(sum(coins) / len(coins))
    assert math.isfinite(reported["policy_loss"])


def test_users_hooks_get_rllibs_episodes_and_their_metrics_are_logged(train):
    Spy.calls.clear()
    result = train({"callbacks": "tests.games:Spy", "checkpoints.every_env_steps": 200})
    calls = {hook: [value for name, value in Spy.calls if name == hook] for hook, _ in Spy.calls}
    episodes = lines(result.folder, "episodes.jsonl")
    assert calls["created"] == [0] * 30
    assert sorted(calls["end"]) == sorted(2 * episode["return_per_capita"] for episode in episodes)
    assert [line["custom"] for line in lines(result.folder)] == [{"steps_seen": 10}] * 3
    assert calls["result"][-1]["env_runners"]["episode_len_mean"] == 10
    assert [(c["policy"], c["env_steps"]) for c in calls["checkpoint"]] == [
        ("shared", 200),
        ("shared", 300),
    ]
    assert (calls["checkpoint"][-1]["checkpoint"] / "manifest.json").exists()


@pytest.mark.system
def test_a_saved_policy_loads_without_ray(train):
    code = (
        "import sys, harness; policy = harness.load_policy(sys.argv[1], 'best');"
        "print(policy.act({'x': [0, 0, 1, 0]}, greedy=True), 'ray' in sys.modules)"
    )
    folder = train({"stop.env_steps": 2000}).policies["shared"]
    assert (
        subprocess.check_output([sys.executable, "-c", code, folder], text=True)
        == "{'x': 2} False\n"
    )
