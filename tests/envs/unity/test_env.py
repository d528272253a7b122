"""`UnityEnv`, by RLlib's contract and under stock RLlib."""

import contextlib
import math

import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations

from envs.contract import check_env
from envs.unity import UnityEnv, UnityError
from harness.cluster.local_ray import LocalRay, confined_to_loopback
from tests.players.script import announcement, report
from tests.unity_support import player, replaying


@pytest.mark.parametrize("game", ["balance", "maze", "recall", "relay", "duel"])
def test_it_keeps_the_contract_of_any_environment(game):
    with contextlib.closing(UnityEnv(player(game), episode_steps=30)) as env:
        description = check_env(env)
    assert set(description.roles.values()) == {game.capitalize()}
    assert len(set(description.teams.values())) == (2 if game == "duel" else 1)


def test_an_episodes_end_leaves_the_game_as_it_is():
    with contextlib.closing(UnityEnv(player("balance"), episode_steps=2)) as env:
        env.reset()
        env.step({})
        last, _, _, truncated, _ = env.step({})
        assert all(truncated.values())
        first, _ = env.reset()
        assert all((first[name] == last[name]).all() for name in last)
        restarted, _ = env.reset()
        assert not any((restarted[name] == last[name]).all() for name in last)


def test_names_that_run_out_end_the_episode_and_no_name_returns():
    with contextlib.closing(UnityEnv(player("relay"), max_agents=40)) as env:
        env.reset()
        done, steps = set(), 0
        while "__all__" not in done:
            observations, _, terminated, truncated, _ = env.step({})
            assert not done & observations.keys()
            done |= {name for flags in (terminated, truncated) for name in flags if flags[name]}
            steps += 1
    assert steps < 20
    assert 30 < len(done) <= 41


def test_a_late_behaviour_is_reported(tmp_path, caplog):
    a, b = {"A": [report(0, [0])]}, {"B": [report(1, [0])]}
    messages = [
        {"announce": [announcement("A", 1)], "reports": a},
        {"announce": [announcement("B", 1)], "reports": b},
        {"reports": a},
        {"reports": b},
    ]
    with contextlib.closing(UnityEnv(replaying(tmp_path, messages, "--loop-from", 3))) as env:
        env.reset()
        assert list(env.step({})[0]) == ["A/0"]
        env._timeout = 0.5
        with pytest.raises(UnityError, match="No agent has asked"):
            env.step({})
    assert "B appeared too late" in caplog.text


def test_a_wrong_option_is_refused():
    with pytest.raises(UnityError, match="Did you mean 'no_graphics'"):
        UnityEnv(nographics=True)


@pytest.mark.system
def test_it_trains_under_stock_ppo(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))
    games = {"balance": None, "relay": lambda *_: FlattenObservations(multi_agent=True)}
    with confined_to_loopback(), contextlib.ExitStack() as stack:
        private_ray = LocalRay()
        stack.callback(private_ray.stop)
        private_ray.start(1, tmp_path / "logs", "INFO")
        for game, connector in games.items():
            options = {**player(game), "episode_steps": 40, "max_agents": 64}
            config = (
                PPOConfig()
                .environment(UnityEnv, env_config=options)
                .env_runners(num_env_runners=0, env_to_module_connector=connector)
                .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
                .training(train_batch_size_per_learner=64, minibatch_size=64, num_epochs=1)
            )
            algorithm = config.build_algo()
            stack.callback(algorithm.stop)
            result = [algorithm.train() for _ in range(2)][-1]
            assert result["num_env_steps_sampled_lifetime"] == 128
            assert result["env_runners"]["num_episodes_lifetime"] >= 3
            assert math.isfinite(result["learners"]["shared"]["total_loss"])
