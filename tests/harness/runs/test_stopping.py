"""A run ends for a stated reason, and what it had learned is there afterwards."""

import errno
import json
import os

import numpy as np
import pytest
import torch

import harness
from harness.store.run_folder import RunFolder
from harness.training import stall
from tests.support import (
    assert_curves_are_whole,
    game,
    last_checkpoint,
    lines,
    same_arrays,
    summary,
    weights,
)


def test_criteria_come_first_and_the_one_met_comes_last(train, capsys):
    result = train({"stop.env_steps": "1M", "stop.target": {"at_least": 6}})
    first, *_, last = capsys.readouterr().out.splitlines()
    assert "1,000,000 env steps; return_per_capita over 20 episodes is at least 6" in first
    assert last.endswith(f"is at least 6, at {result.return_per_capita:.6g}.")
    assert result.stop_criterion == "target"
    assert lines(result.folder)[-2]["return_per_capita"] < 6 <= result.return_per_capita


def test_the_run_folder(train):
    result = train({"stop.env_steps": 250, "seed": 3})
    assert_curves_are_whole(result.folder, [100, 200, 250])
    written = summary(result.folder)
    assert (written["status"], written["seed"], written["agent_steps"]) == ("finished", 3, 500)
    assert written["packages"]["torch"] == torch.__version__
    last_twenty = [e["return_per_capita"] for e in lines(result.folder, "episodes.jsonl")[-20:]]
    assert written["return_per_capita"] == pytest.approx(np.mean(last_twenty))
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
    overrides = {"stop": {"time": "1s"}, "algorithm.env_steps_per_update": 10**6}
    result = train(game("Faulty", delay=0.005) | overrides)
    [update] = lines(result.folder)
    assert result.stop_criterion == "time"
    assert 0 < update["env_steps"] < 1000
    assert "policy_loss" in update["policies"]["shared"]


def test_a_plateau_ends_the_run(train):
    plateau = {"patience_env_steps": 300, "min_change": 100}
    result = train({"stop.env_steps": "1M", "stop.plateau": plateau})
    assert (result.stop_criterion, result.env_steps) == ("plateau", 500)


def test_the_best_weights_are_those_of_the_highest_return(train):
    turning = {"shaping.bonuses.scored": [[1000, 0], [1100, -5]], "stop.env_steps": 2500}
    result = train(turning)
    best = max(reversed(lines(result.folder)[1:]), key=lambda line: line["return_per_capita"])
    assert best["env_steps"] < 2000
    stopped_there = train(turning | {"stop.env_steps": best["env_steps"]})
    assert same_arrays(weights(result.folder, which="best"), weights(stopped_there.folder))


def test_checkpoints_by_steps_and_by_time(train):
    def kept(overrides):
        folder = train({"stop.env_steps": 700, "checkpoints.keep": 9, **overrides}).folder
        return list(map(int, RunFolder(folder).checkpoints.names()))

    assert kept({}) == [700]
    assert kept({"checkpoints.every_env_steps": 250}) == [300, 500, 700]
    assert kept({"checkpoints.every": 1e-6}) == list(range(100, 701, 100))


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
        (game("Faulty", fault="nan_observation", at=75), "NaN or infinity in its observation", 100),
        (game("Faulty", fault="huge_reward", at=75), "loss of policy shared is not finite", 100),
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


def test_an_episode_budget_that_can_never_be_met_fails(train, monkeypatch):
    monkeypatch.setattr(stall, "_ENDLESS_ENV_STEPS", 100)
    with pytest.raises(harness.RunError, match="No episode has ended"):
        train(game("Endless") | {"stop": {"episodes": 1}, "algorithm.env_steps_per_update": 2000})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_named(train):
    with pytest.raises(harness.RunError, match="--num-gpus"):
        train({"resources.gpus": 1})


def test_a_crashed_simulator_is_replaced_and_only_its_episode_is_dropped(train, tmp_path, capsys):
    fault = game("Faulty", fault="raise", at=36, once=str(tmp_path / "once"))
    result = train(fault | {"resources.envs_per_runner": 2})
    assert "Restart 1 of the 3 allowed" in capsys.readouterr().out
    assert (summary(result.folder)["restarts"], summary(result.folder)["dropped_episodes"]) == (
        1,
        1,
    )
    assert {episode["length"] for episode in lines(result.folder, "episodes.jsonl")} == {10}
    assert_curves_are_whole(result.folder, [100, 200, 300])
    assert "the reactor melted" in (result.folder / "logs" / "driver.log").read_text()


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
