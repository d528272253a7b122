"""Several seeds, and sweeps."""

import json
import os
import signal

import pytest
import yaml

from harness import InputError, RunError
from harness.runs.sweep import search
from harness.spec.sweep import SweepSpec
from harness.store.run_folder import RunFolder
from tests.support import (
    QUICK,
    Command,
    assert_curves_are_whole,
    fingerprint,
    game,
    lines,
    same_arrays,
    scored_game,
    summary,
    weights,
)

WAGE, RATE = "env.parameters.wage", "algorithm.learning_rate"


def wages(values, args=None, **sweep):
    return scored_game("Wage", **(args or {})) | {"sweep": {"parameters": {WAGE: values}, **sweep}}


def column(folder, key):
    return [row[key] for row in summary(folder)["runs"]]


def test_each_seed_is_the_run_that_it_would_be_alone(train):
    group = train({"seeds": 2, "seed": 5})
    assert [run.folder.name for run in group.runs] == ["seed-5", "seed-6"]
    assert same_arrays(weights(group.runs[1].folder), weights(train({"seed": 6}).folder))
    assert not same_arrays(*(weights(run.folder) for run in group.runs))
    assert group.env_steps == 600
    assert group.return_per_capita == pytest.approx(
        sum(r.return_per_capita for r in group.runs) / 2
    )

    more = train({"seeds": 3, "stop.env_steps": 500}, spec=None, resume=group.folder)
    for run in more.runs:
        assert_curves_are_whole(run.folder, range(100, 501, 100))
    assert [len(summary(run.folder)["attempts"]) for run in more.runs] == [2, 2, 1]
    for change in ({"seeds": 2}, {"seed": 1}, {"sweep": {"parameters": {RATE: [1]}}}):
        with pytest.raises(InputError, match="cannot change"):
            train(change, spec=None, resume=group.folder)
    with pytest.raises(InputError, match="cannot change"):
        train({"seeds": 2}, spec=None, resume=group.runs[0].folder)


def test_seeds_of_a_run_with_phases(train):
    group = train({"seeds": 2}, QUICK | {"phases": [{"name": "a"}, {"name": "b"}]})
    assert [[phase.env_steps for phase in run.phases] for run in group.runs] == [[300, 300]] * 2
    assert train(spec=None, resume=group.folder).env_steps == 1200


def test_a_grid_over_seeds_names_a_winner_that_is_ready_to_train(train):
    overrides = wages([2, 1, 3], goal="min") | {"seeds": 2}
    overrides["sweep"]["parameters"]["algorithm.name"] = ["ppo", "dqn"]
    group = train(overrides | {"algorithm": {"env_steps_per_update": 100}, "stop.env_steps": 100})
    assert column(group.folder, "score") == [20] * 4 + [10] * 4 + [30] * 4
    assert group.runs[-1].folder.name == "trial-005-seed-1"
    assert (summary(group.folder)["winner"], group.return_per_capita) == (2, 10)
    again = train(spec=group.folder / "winner.yaml")
    assert (again.return_per_capita, again.runs) == (10, ())


def test_one_failure_ends_neither_the_others_nor_unnoticed(train):
    with pytest.raises(RunError, match=r"2 of 4 runs failed") as raised:
        overrides = wages([1, 2], {"crash_at_wage": 7})
        overrides["sweep"]["parameters"] = {"env.args.wage": [1, 7, 2, "text"]}
        train(overrides)
    folder = raised.value.result.folder
    assert column(folder, "status") == ["finished", "failed", "finished", "failed"]
    assert "the bank failed" in summary(folder / "trial-001")["stop_reason"]
    assert (summary(folder)["status"], summary(folder)["winner"]) == ("failed", 2)


def test_asha_cuts_those_that_lag_and_remembers_them(train):
    sweep = wages([5, 1, 9, 2], scheduler={"name": "asha", "env_steps": 200, "reduction": 2})
    folder = train(sweep | {"stop.env_steps": 600}).folder
    assert column(folder, "env_steps") == [600, 200, 600, 200]
    assert "stopped by the scheduler" in summary(folder / "trial-001")["stop_reason"]
    assert weights(folder / "trial-001")
    cut = fingerprint(folder / "trial-003")
    train({"stop.env_steps": 700}, spec=None, resume=folder)
    assert column(folder, "env_steps") == [700, 200, 700, 200]
    assert (fingerprint(folder / "trial-003"), summary(folder)["winner"]) == (cut, 2)


@pytest.mark.parametrize("name", ["asha", "pbt"])
def test_a_trial_with_no_episode_is_neither_ranked_nor_cut(train, name):
    sweep = wages([9, 1], {"length": 10**6}, scheduler={"name": name, "env_steps": 100})
    folder = train(sweep).folder
    assert (column(folder, "env_steps"), summary(folder)["winner"]) == ([300, 300], None)
    assert not (folder / "winner.yaml").exists()
    assert json.loads((folder / "trials.json").read_text())["copies"] == []


def test_pbt_gives_the_worst_the_weights_and_settings_of_the_best(train):
    sweep = {"parameters": {RATE: [0, 0.01]}, "scheduler": {"name": "pbt", "env_steps": 1500}}
    folder = train({"sweep": sweep, "stop.env_steps": 1700}).folder
    (copy,) = json.loads((folder / "trials.json").read_text())["copies"]
    assert (copy["trial"], copy["from"]) == ("trial-000", "trial-001")
    target = folder / "trial-000"
    assert_curves_are_whole(target, range(100, 1701, 100))
    episodes = [episode["return_per_capita"] for episode in lines(target, "episodes.jsonl")]
    assert sum(episodes[140:150]) / 10 < 4 < 7 < sum(episodes[150:160]) / 10
    rate = lines(target)[-1]["policies"]["shared"]["schedules"]["learning_rate"]
    assert rate == copy["settings"][RATE]


def test_searches_stay_in_range_repeat_and_optuna_homes_in():
    axes = {"x": {"uniform": [0, 1]}, "n": {"integers": [1, 3]}, "c": [[1], {"a": 2}]}
    axes["r"] = {"log_uniform": ["1e-5", 1]}
    errors = {}
    for kind in ("random", "optuna"):
        sweep = SweepSpec(parameters=axes, search=kind, trials=40, goal="min")
        points, scores = [], []
        for _ in range(40):
            points.append(search.next_params(sweep, 0, points, scores))
            scores.append(abs(points[-1]["x"] - 0.8) if len(points) != 3 else None)
        assert search.next_params(sweep, 0, points[:9], scores[:9]) == points[9]
        assert {point["n"] for point in points} == {1, 2, 3}
        assert all(1e-5 <= point["r"] <= 1 and point["c"] in axes["c"] for point in points)
        errors[kind] = sum(scores[20:])
    assert errors["optuna"] < 0.7 * errors["random"]


@pytest.mark.parametrize(
    ("sweep", "explanation"),
    [
        ({"parameters": {"algorithm.lerning_rate": [1]}}, "Did you mean 'learning_rate'"),
        ({"parameters": {"algorithm.gamma": [0.9, 7]}}, "at most 1"),
        ({"parameters": {"algorithm.epochs": {"uniform": [1.5, 3]}}, "trials": 2}, "whole number"),
        ({"parameters": {RATE: {"log_uniform": [0, 1]}}, "trials": 2}, "above 0"),
        ({"parameters": {RATE: {"uniform": [0, 1]}}}, "a grid needs a list"),
        ({"parameters": {RATE: [1]}, "search": "optuna"}, "needs `trials`"),
        ({"parameters": {RATE: [1]}, "metric": "behaviour/flying"}, "no event"),
        ({"parameters": {RATE: [1]}, "policy": "nobody"}, "no policy"),
        ({"parameters": {"name": ["a"]}}, "cannot be swept"),
        ({"parameters": {RATE: [1]}, "scheduler": {"name": "asha", "env_steps": 900}}, "never be"),
        (
            {"parameters": {"network.lstm": [0, 8]}, "scheduler": {"name": "pbt", "env_steps": 9}},
            "pbt cannot change",
        ),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(train, tmp_path, sweep, explanation):
    with pytest.raises(InputError, match=explanation):
        train({"sweep": sweep})
    assert not (tmp_path / "quick").exists()


def test_a_flag_for_a_swept_key_is_refused(train):
    with pytest.raises(InputError, match="which overrides sets"):
        train({"sweep": {"parameters": {RATE: [1]}}, RATE: 0.1})


def test_tune_queues_trials_and_an_interrupted_sweep_resumes(tmp_path):
    """The second trial's process dies, once."""
    once, points = str(tmp_path / "died"), {"env.args.at": [0, 150, 0, 0]}
    spec = QUICK | game("Faulty", delay=0.004, fault="die", once=once)
    spec |= {"sweep": {"parameters": points}, "resources": {"runners": 0, "concurrent_runs": 2}}
    spec |= {"stop": {"env_steps": 1000}, "evaluation": {"every_env_steps": 1000, "episodes": 2}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(spec))
    flags = ["--exp", "sweep.yaml", "--run-id", "run", "--resume-or-start"]
    with Command(tmp_path, *flags) as command:
        command.until(lambda: RunFolder(command.run / "trial-002").summary().get("env_steps"))
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
    assert column(command.run, "status")[1:3] == ["failed", "interrupted"]
    assert "holds the learner, died" in column(command.run, "stop_reason")[1]
    with Command(tmp_path, *flags) as resumed:
        assert resumed.finish() == 0
    for trial in RunFolder(command.run).members():
        assert_curves_are_whole(trial.path, range(100, 1001, 100))
    assert column(command.run, "stop_criterion") == ["env_steps"] * 4


def test_a_scheduler_stops_and_restarts_tunes_trials(tmp_path):
    overrides = wages([9, 1], scheduler={"name": "pbt", "env_steps": 200})
    with Command(tmp_path, "--num-workers", 0, overrides=overrides) as command:
        assert command.finish() == 0
    assert "trial-001 goes on from trial-000" in command.output
    assert column(command.run, "env_steps") == [300, 300]
