"""Sampling that runs ahead of learning."""

import os
import signal

import pytest

import harness
from tests.support import (
    Command,
    assert_curves_are_whole,
    game,
    last_checkpoint,
    lines,
    method_game,
    summary,
)
from tests.support.commands import RUNNER_TITLE
from tests.support.unity import player, two_behaviours, unity_spec


@pytest.mark.parametrize("max_lag", [1, 3])
def test_a_slow_learner_holds_the_runners_back_at_the_bound(train, max_lag):
    overrides = {"algorithm.max_lag": max_lag, "callbacks": "tests.method_games:SlowLearner"}
    result = train(overrides | {"stop.env_steps": 850})
    flows = [line["pipeline"] for line in lines(result.folder)]
    assert max(flow["max_policy_lag"] for flow in flows) == max_lag
    assert max(flow["queue_depth"] for flow in flows) == 2 * max_lag
    assert flows[4]["runner_idle"] > 0.3
    assert_curves_are_whole(result.folder, [*range(100, 801, 100), 850])


def test_every_counted_step_was_learned_from_once(train):
    overrides = {"algorithm.name": "appo", "stop": {"agent_steps": 1500}, "algorithm.epochs": 1}
    result = train(overrides)
    optimizer = last_checkpoint(result.folder).policies["shared"].optimizer
    assert 50 * optimizer["action_head.bias/step"] == result.agent_steps == 1600
    assert result.episodes == 80


def test_a_time_budget_cuts_a_rollout_short(train):
    slow = method_game("Uneven", seconds=0.01) | {"algorithm.name": "appo"}
    result = train(slow | {"stop": {"time": 0.5}, "algorithm.env_steps_per_update": "1M"})
    assert result.stop_criterion == "time"
    assert result.seconds >= 0.5
    # Each step sleeps for 10 ms or more, so this allows a second of sampling, on any machine.
    assert 0 < result.env_steps <= 100


def test_a_failure_in_the_sampling_thread_ends_the_run(train):
    with pytest.raises(harness.RunError, match="on_episode_end raised KeyError"):
        train({"algorithm.name": "appo", "callbacks": "tests.games:Clumsy"})


def test_a_late_behaviour_joins_and_budgets_are_met(train, tmp_path):
    spec = unity_spec(two_behaviours(tmp_path), {"Early": 200, "Late": 60}, 40)
    result = train({"algorithm.name": "appo", "resources.envs_per_runner": 2}, spec)
    assert 60 <= summary(result.folder)["policy_agent_steps"]["Late"] < 100
    assert list(result.exports) == ["Early", "Late"]


def test_it_goes_with_a_central_critic_self_play_and_a_restart(train, tmp_path):
    crash = player("duel", "--crash-after", 30, "--once", tmp_path / "crashed")
    overrides = {"algorithm.name": "mappo", "algorithm.max_lag": 2}
    overrides["self_play"] = {"save_every": 200, "window": 1, "team_change": 400}
    last = summary(train(overrides, unity_spec(crash, 2000)).folder)
    assert last["restarts"] == 1
    assert last["self_play"]["turn"] == 5


@pytest.mark.system
def test_on_ray_neither_a_kill_nor_ctrl_c_loses_a_counted_step(tmp_path):
    overrides = method_game("Uneven", seconds=0.002) | {"stop.env_steps": "1b"}
    with Command(tmp_path, "--algo", "impala", overrides=overrides) as command:
        command.until_updates(8)
        command.titled(RUNNER_TITLE)[0].kill()
        command.until(lambda: "Restart 1 of" in command.output)
        command.until_updates(len(lines(command.run)) + 5)
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
    updates = lines(command.run)
    saved = last_checkpoint(command.run)
    assert saved.env_steps == updates[-1]["env_steps"]
    assert 50 * saved.policies["shared"].optimizer["action_head.bias/step"] == 2 * saved.env_steps
    assert_curves_are_whole(command.run, range(100, saved.env_steps + 1, 100))
    assert max(line["pipeline"]["max_policy_lag"] for line in updates) == 2


@pytest.mark.system
def test_several_learners_agree_under_every_kind_of_algorithm(tmp_path):
    per_policy = {
        f"a{i}": {"algorithm": {"name": name, "warmup": 0}} for i, name in enumerate(["dqn", "sac"])
    }
    overrides = game("Scripted", agents=4) | {
        "policies": {"sharing": "independent", "overrides": per_policy}
    }
    overrides |= {"callbacks": "tests.method_games:LearnersAgree", "resources.runners": 0}
    with Command(tmp_path, "--algo", "mappo", "--num-learners", 2, overrides=overrides) as command:
        assert command.finish() == 0
    assert [line["custom"] for line in lines(command.run)[1:]] == [{"gap": 0}] * 2
    assert all("value_loss" in policy for policy in lines(command.run)[-1]["policies"].values())
