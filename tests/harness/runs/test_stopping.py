"""A run ends for a stated reason, and what it had learned is there afterwards."""

import errno
import json
import os
from importlib import metadata

import numpy as np
import pytest
import torch

import harness
from harness.store.run_folder import RunFolder
from tests.support import (
    QUICK,
    assert_curves_are_whole,
    game,
    last_checkpoint,
    lines,
    same_arrays,
    summary,
    weights,
)


def test_the_criteria_are_printed_first_and_the_one_met_last(train, capsys):
    result = train({"stop.env_steps": "1M", "stop.target": {"at_least": 4}})
    first, *_, last = capsys.readouterr().out.splitlines()
    assert "1,000,000 env steps; return_per_capita over 20 episodes is at least 4" in first
    assert last.endswith(f"is at least 4, at {result.return_per_capita:.6g}.")
    assert result.stop_criterion == "target"
    assert lines(result.folder)[-2]["return_per_capita"] < 4 <= result.return_per_capita


def test_the_run_folder(train):
    result = train({"stop.env_steps": 250, "seed": 3})
    assert_curves_are_whole(result.folder, [100, 200, 250])
    written = summary(result.folder)
    assert (written["status"], written["seed"], written["agent_steps"]) == ("finished", 3, 500)
    assert written["packages"]["torch"] == metadata.version("torch")
    returns = [episode["return_per_capita"] for episode in lines(result.folder, "episodes.jsonl")]
    assert lines(result.folder)[-1]["return_per_capita"] == pytest.approx(np.mean(returns[-20:]))
    # The last two updates have too few episodes, so the final window has all three.
    assert written["return_episodes"] == len(returns) == 24
    assert written["return_per_capita"] == pytest.approx(np.mean(returns))
    assert written["return_standard_error"] == pytest.approx(np.std(returns, ddof=1) / 24**0.5)
    timers = json.loads((result.folder / "timers.json").read_text())
    assert {"simulator", "acting", "reset"} < timers["children"]["sampling"]["children"].keys()
    repeated = train(spec=result.folder / "spec.yaml")
    assert same_arrays(weights(result.folder), weights(repeated.folder))


def test_without_an_episode_there_is_no_return_and_no_nan(train, capsys):
    result = train({"stop.env_steps": 8})
    printed = capsys.readouterr()
    assert "too small for an episode to end" in printed.err
    assert "no episode has ended yet" in printed.out
    assert result.return_per_capita is lines(result.folder)[0]["return_per_capita"] is None


def test_a_time_budget_ends_sampling_and_what_was_played_is_learned_from(train):
    overrides = {"stop": {"time": "0.3s"}, "algorithm.env_steps_per_update": 10**6}
    result = train(game("Faulty", delay=0.005) | overrides)
    [update] = lines(result.folder)
    assert result.stop_criterion == "time"
    assert 0 < update["env_steps"] < 300
    assert "policy_loss" in update["policies"]["shared"]


def test_a_plateau_is_counted_across_a_resume(simulate):
    def returns(spec, env_steps):
        return min(env_steps, 300)

    plateau = {"patience_env_steps": 300, "over_episodes": 10}
    simulate({"stop.env_steps": "1M", "stop.plateau": plateau}, returns=returns, updates=4)
    result = simulate(returns=returns, resume=True)
    assert (result.stop_criterion, result.env_steps) == ("plateau", 600)


def test_a_time_budget_counts_the_training_of_every_attempt(simulate):
    """Each update takes ten seconds."""
    timed = QUICK | {"stop": {"time": "45s"}}
    assert simulate(spec=timed, updates=3).seconds == 30
    result = simulate(spec=timed, resume=True)
    assert (result.stop_criterion, result.seconds) == ("time", 50)
    assert simulate({"stop.time": "1m"}, timed, resume=True).seconds == 60


def test_a_met_target_is_done_until_it_is_raised(simulate, capsys):
    def returns(spec, env_steps):
        return env_steps / 100

    target = {"stop.env_steps": "1M", "stop.target": {"at_least": 3, "over_episodes": 10}}
    assert simulate(target, returns=returns).env_steps == 300
    assert simulate(returns=returns, resume=True).env_steps == 300
    assert "already done" in capsys.readouterr().out
    raised = simulate({"stop.target.0.at_least": 5}, returns=returns, resume=True)
    assert (raised.stop_criterion, raised.env_steps) == ("target", 500)


@pytest.mark.parametrize("updates", [4, 6], ids=["resumed", "whole"])
def test_the_best_weights_are_those_of_the_highest_steady_return(simulate, updates):
    """The return is a mean over two updates, so the first alone does not count."""
    earned = [9, 0, 6, 5, 1, 7]

    def returns(spec, env_steps):
        return earned[env_steps // 100 - 1]

    simulate({"stop.env_steps": 600}, returns=returns, updates=updates)
    folder = simulate(returns=returns, resume=True).folder
    assert weights(folder, which="best")["history"].tolist() == earned[:4]
    assert weights(folder)["history"].tolist() == earned


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ({}, [600, 700]),
        ({"every": "1h"}, [700]),
        ({"every": "15s"}, [200, 400, 600, 700]),
        ({"every": "1h", "every_env_steps": 250}, [300, 500, 700]),
        ({"every": "1h", "every_agent_steps": 600}, [300, 600, 700]),
    ],
)
def test_checkpoints_by_steps_and_by_time(simulate, interval, expected):
    """An update is 100 env steps, 200 agent steps and ten seconds."""
    folder = simulate({"stop.env_steps": 700, "checkpoints": {"keep": 9, **interval}}).folder
    assert list(map(int, RunFolder(folder).checkpoints.names())) == expected


@pytest.mark.parametrize(
    ("overrides", "cause", "saved_at"),
    [
        (
            game("Faulty", fault="raise", at=75) | {"faults.max_restarts": 0},
            "OSError: the reactor melted",
            100,
        ),
        (game("Faulty", fault="raise", at=1), r"games.py, line \d+.*of the 3 allowed in 1h", 0),
        (game("Faulty", fault="exit", at=1), "SystemExit", 0),
        (game("Faulty", fault="nan_reward", at=1), "a reward of nan", 0),
        (game("Faulty", fault="nan_observation", at=75), "of 'agent_0' holds NaN or infinity", 100),
        (game("Faulty", fault="huge_reward", at=75), "the reward of 'agent_0' is 1e", 100),
        ({"algorithm.reward_scale": 1e38}, "loss of policy shared is not finite", 0),
        (game("Deserted") | {"stop.env_steps": "1M"}, "last 3 updates had no samples", 300),
        (game("Deserted") | {"stop.env_steps": 100}, "had no samples", 100),
        ({"callbacks": "tests.games:Clumsy"}, "Clumsy.on_episode_end raised KeyError", 0),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_failure_has_a_cause_and_keeps_the_last_good_weights(train, overrides, cause, saved_at):
    with pytest.raises(harness.RunError, match=cause) as failure:
        train(overrides)
    folder = failure.value.result.folder
    assert summary(folder)["status"] == "failed"
    assert summary(folder)["stop_reason"] in str(failure.value)
    assert last_checkpoint(folder).env_steps == saved_at
    assert all(np.isfinite(array).all() for array in weights(folder).values())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_named(train):
    with pytest.raises(harness.RunError, match="--num-gpus"):
        train({"resources.gpus": 1})


def test_a_crashed_simulator_is_replaced_and_only_its_episode_is_dropped(train, tmp_path, capsys):
    fault = game("Faulty", fault="raise", at=36, once=str(tmp_path / "once"))
    result = train(fault | {"resources.envs_per_runner": 2})
    assert "Restart 1 of the 3 allowed" in capsys.readouterr().out
    assert summary(result.folder)["restarts"] == 1
    assert summary(result.folder)["dropped_episodes"] == 1
    assert {episode["length"] for episode in lines(result.folder, "episodes.jsonl")} == {10}
    assert_curves_are_whole(result.folder, [100, 200, 300])
    assert "the reactor melted" in (result.folder / "logs" / "driver.log").read_text()


def test_on_a_full_disk_force_leaves_the_earlier_run_where_it_is(cli, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = ["train", "--exp", "quick.yaml", "--local", "--run-id", "a"]
    assert cli(*command)[0] == 0
    monkeypatch.setattr(os, "fsync", full)
    status, _, errors = cli(*command, "--force")
    assert (status, "the disk is full" in errors) == (2, True)
    [run] = (tmp_path / "results" / "quick").iterdir()
    assert (run.name, RunFolder(run).checkpoints.names()) == ("a", ["000000000300"])


def test_a_full_disk_is_named_and_spares_the_last_checkpoint(train, tmp_path, monkeypatch):
    train(run_id="run")
    sync = os.fsync

    def full_once_large(descriptor):
        if os.fstat(descriptor).st_size > 4000:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_once_large)
        with pytest.raises(harness.RunError, match="the disk is full") as failure:
            train({"stop.env_steps": 500, "checkpoints.keep": 1}, resume="run")
    assert RunFolder(failure.value.result.folder).checkpoints.names() == ["000000000300"]
    assert_curves_are_whole(train(resume="run").folder, range(100, 501, 100))
