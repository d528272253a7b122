"""`UnityEnv` keeps the contract of an RLlib environment."""

import contextlib

import pytest

from envs.contract import check_env
from envs.unity import UnityEnv, UnityError
from tests.players.script import announcement, report
from tests.support.unity import player, replaying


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
        done = set()
        steps = 0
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
