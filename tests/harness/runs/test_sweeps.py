"""Several seeds, and sweeps. Most tests simulate training: each episode returns the wage."""

import json
import os
import signal

import pytest
import yaml

import harness
from harness import InputError, RunError
from harness.runs.sweep.state import SweepState
from harness.spec import machine
from harness.store.run_folder import RunFolder
from tests.harness.runs.fake_training import wage_of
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

WAGE = "env.parameters.wage"
RATE = "algorithm.learning_rate"
ASHA = {"name": "asha", "env_steps": 200, "reduction": 2}
PBT = {"name": "pbt", "env_steps": 200, "share": 0.5}
RANGE = {"uniform": [0, 100]}


def wages(values, **sweep):
    """Return the overrides of a sweep over the wage."""
    return scored_game("Wage") | {"sweep": {"parameters": {WAGE: values}, **sweep}}


def column(folder, key):
    """Return one value from each row of a sweep's summary."""
    return [row[key] for row in summary(folder)["runs"]]


def stored_state(folder):
    return json.loads((folder / "trials.json").read_text())


def histories(folder):
    """Return each simulated run's `history`: the wage of every update that led to its weights."""
    return [weights(run.path)["history"].tolist() for run in RunFolder(folder).members()]


def test_each_seed_is_the_run_that_it_would_be_alone(train):
    short = {"stop.env_steps": 100}
    seeds = train(short | {"seeds": 2, "seed": 5})
    assert [run.folder.name for run in seeds.runs] == ["seed-5", "seed-6"]
    assert same_arrays(weights(seeds.runs[1].folder), weights(train(short | {"seed": 6}).folder))
    assert not same_arrays(*(weights(run.folder) for run in seeds.runs))


def test_each_seed_starts_from_its_own_parent(train):
    short = {"stop.env_steps": 100, "seeds": 2}
    parents = train(short)
    children = train(short | {"algorithm.learning_rate": 0}, init_from=parents.folder)
    for parent, child in zip(parents.runs, children.runs, strict=True):
        assert same_arrays(weights(parent.folder), weights(child.folder))
    assert harness.load_results(children.folder).metrics["setting"].nunique() == 1
    with pytest.raises(InputError, match="has no seed-2"):
        train(short | {"seeds": 3}, init_from=parents.folder)


def test_seeds_add_up_and_more_can_follow(simulate):
    def returns(spec, env_steps):
        return spec.seed

    seeds = simulate({"seeds": 2, "seed": 5}, returns=returns)
    assert (seeds.env_steps, seeds.return_per_capita) == (600, 5.5)
    more = simulate({"seeds": 3, "stop.env_steps": 500}, None, returns, resume=seeds.folder)
    for run in more.runs:
        assert_curves_are_whole(run.folder, range(100, 501, 100))
    assert [len(summary(run.folder)["attempts"]) for run in more.runs] == [2, 2, 1]


def test_seeds_that_have_been_trained_cannot_change(simulate):
    seeds = simulate({"seeds": 2, "stop.env_steps": 100})
    for change in ({"seeds": 1}, {"seed": 1}, {"sweep": {"parameters": {RATE: [1]}}}):
        with pytest.raises(InputError, match="cannot change"):
            simulate(change, spec=None, resume=seeds.folder)
    with pytest.raises(InputError, match="cannot change"):
        simulate({"seeds": 2}, spec=None, resume=seeds.runs[0].folder)


def test_seeds_of_a_run_with_phases(train):
    phased = QUICK | {"phases": [{"name": "a"}, {"name": "b"}], "stop": {"env_steps": 20}}
    seeds = train({"seeds": 2}, phased)
    assert [[phase.env_steps for phase in run.phases] for run in seeds.runs] == [[20, 20]] * 2
    assert train(spec=None, resume=seeds.folder).env_steps == 80


def test_a_grid_over_seeds_names_a_winner_that_is_ready_to_train(simulate, train, capsys):
    overrides = wages([2, 1], goal="min") | {"seeds": 2}
    overrides["sweep"]["parameters"]["algorithm.name"] = ["ppo", "dqn"]
    grid = simulate(overrides | {"algorithm": {"env_steps_per_update": 20}, "stop.env_steps": 20})
    assert column(grid.folder, "score") == [2] * 4 + [1] * 4
    assert grid.runs[-1].folder.name == "trial-003-seed-1"
    assert (summary(grid.folder)["winner"], grid.return_per_capita) == (2, 1)
    assert f"Best: {WAGE}=1, algorithm.name=ppo." in capsys.readouterr().out
    again = train(spec=grid.folder / "winner.yaml")
    assert (again.return_per_capita, again.runs) == (10, ())


def test_an_interrupted_random_search_goes_on_as_it_would_have_and_can_grow(simulate):
    search = wages(RANGE, trials=3) | {"stop.env_steps": 200}
    whole = simulate(search).folder
    cut = simulate(search, updates=3)
    assert cut.status == "interrupted"
    assert column(cut.folder, "status") == ["finished", "interrupted"]
    first = fingerprint(cut.folder / "trial-000")

    simulate({"sweep.trials": 4}, spec=None, resume=cut.folder)
    assert column(cut.folder, "status") == ["finished"] * 4
    assert stored_state(cut.folder)["trials"][:3] == stored_state(whole)["trials"]
    assert fingerprint(cut.folder / "trial-000") == first
    assert_curves_are_whole(cut.folder / "trial-001", [100, 200])
    for change in ({"sweep.trials": 3}, {"sweep.goal": "min"}, {"seeds": 2}):
        with pytest.raises(InputError, match="cannot change"):
            simulate(change, spec=None, resume=cut.folder)


def test_a_longer_sweep_reads_no_more_folders_for_each_trial(simulate, monkeypatch):
    scored = []
    score = SweepState.score
    monkeypatch.setattr(SweepState, "score", lambda s, run: scored.append(run) or score(s, run))
    simulate(wages(RANGE, trials=12) | {"stop.env_steps": 100})
    assert 0 < max(map(scored.count, scored)) <= 3


def test_a_failed_trial_ends_no_other_and_is_tried_again_on_resume(simulate):
    def returns(spec, env_steps):
        if wage_of(spec) == 7 and env_steps == 200:
            raise OSError("The bank failed.")
        return wage_of(spec)

    result = simulate(wages([1, 7, 2]), returns=returns)
    assert result.stop_reason == "1 of 3 runs failed. trial-001: The bank failed."
    assert column(result.folder, "status") == ["finished", "failed", "finished"]
    assert summary(result.folder / "trial-001")["stop_reason"] == "The bank failed."
    assert (summary(result.folder)["status"], summary(result.folder)["winner"]) == ("failed", 2)
    assert simulate(spec=None, resume=result.folder).status == "finished"
    assert summary(result.folder)["winner"] == 1


def test_a_trial_that_cannot_start_has_a_folder_with_the_reason(train):
    sweep = {"parameters": {"env.args.players": [2, "text"]}}
    with pytest.raises(RunError, match="1 of 2 runs failed") as raised:
        train({"sweep": sweep, "stop.env_steps": 10})
    folder = raised.value.result.folder
    assert column(folder, "status") == ["finished", "failed"]
    assert "TypeError" in summary(folder / "trial-001")["stop_reason"]


@pytest.mark.parametrize(
    ("resources", "local", "at_once"),
    [
        ({"runners": 2}, False, 2),
        ({"runners": 8}, False, 1),
        ({"runners": 8, "concurrent_runs": 3}, False, 3),
        ({"runners": 1}, True, 1),
    ],
)
def test_as_many_runs_train_at_once_as_fit(simulate, monkeypatch, resources, local, at_once):
    monkeypatch.setattr(machine, "available_cores", lambda: 5)
    monkeypatch.setattr(machine, "memory_bytes", lambda: 64 * 10**9)
    result = simulate({"seeds": 4, "resources": resources, "stop.env_steps": 100}, local=local)
    assert simulate.supervisor.most_at_once == at_once
    assert column(result.folder, "status") == ["finished"] * 4


def test_asha_cuts_those_that_lag_and_remembers_them(simulate):
    folder = simulate(wages([5, 1, 9, 2], scheduler=ASHA) | {"stop.env_steps": 600}).folder
    assert column(folder, "env_steps") == [600, 200, 600, 200]
    assert "stopped by the scheduler" in summary(folder / "trial-001")["stop_reason"]
    assert histories(folder)[1] == [1, 1]
    cut = fingerprint(folder / "trial-003")
    simulate({"stop.env_steps": 700}, spec=None, resume=folder)
    assert column(folder, "env_steps") == [700, 200, 700, 200]
    assert fingerprint(folder / "trial-003") == cut
    assert summary(folder)["winner"] == 2


def test_asha_ranks_against_the_trials_of_earlier_attempts(simulate):
    folder = simulate(wages([5, 1], scheduler=ASHA), updates=3).folder
    assert column(folder, "status") == ["finished"]
    simulate(spec=None, resume=folder)
    assert column(folder, "stop_criterion") == ["env_steps", "scheduler"]


def test_asha_judges_a_trial_by_its_first_seed_through_its_phases(simulate):
    spec = QUICK | {"phases": [{"name": "a", "stop": {"env_steps": 100}}, {"name": "b"}]}
    folder = simulate(wages([5, 1], scheduler=ASHA) | {"seeds": 2}, spec).folder
    assert column(folder, "env_steps") == [400, 400, 200, 0]
    assert column(folder, "stop_criterion")[2:] == ["scheduler"] * 2
    simulate(spec=None, resume=folder)
    assert column(folder, "env_steps") == [400, 400, 200, 0]


def test_pbt_copies_seed_by_seed_in_a_later_phase(simulate):
    spec = QUICK | {"phases": [{"name": "a", "stop": {"env_steps": 100}}, {"name": "b"}]}
    result = simulate(wages([9, 1], scheduler=PBT) | {"seeds": 2}, spec)
    assert result.status == "finished", result.stop_reason
    copies = [(each["from"], each["trial"]) for each in stored_state(result.folder)["copies"]]
    assert copies[:2] == [(f"trial-000-seed-{n}", f"trial-001-seed-{n}") for n in (0, 1)]
    assert list(weights(result.folder / "trial-001-seed-1" / "2-b")["history"][:2]) == [9, 9]


def test_pbt_keeps_the_replay_buffer(train):
    sweep = {"parameters": {RATE: [0, 0.01]}, "scheduler": PBT | {"env_steps": 100}}
    folder = train({"sweep": sweep, "algorithm.name": "dqn", "algorithm.warmup": 300}).folder
    for trial in ("trial-000", "trial-001"):
        logged = [line["policies"]["shared"] for line in lines(folder / trial)]
        assert [each["replay_size"] for each in logged] == [200, 400, 600]
        assert "value_loss" in logged[-1]


def test_a_trial_that_asha_has_cut_cannot_win(simulate):
    def returns(spec, env_steps):
        return wage_of(spec) if env_steps <= 200 else -100

    folder = simulate(wages([5, 1], scheduler=ASHA), returns=returns).folder
    assert column(folder, "score") == [-47.5, 1]
    assert summary(folder)["winner"] == 0


@pytest.mark.parametrize("scheduler", [ASHA, PBT], ids=["asha", "pbt"])
def test_a_trial_with_no_episode_is_neither_ranked_nor_cut(simulate, scheduler):
    folder = simulate(wages([9, 1], scheduler=scheduler), returns=lambda *_: None).folder
    assert column(folder, "env_steps") == [300, 300]
    assert summary(folder)["winner"] is None
    assert not (folder / "winner.yaml").exists()
    assert stored_state(folder)["copies"] == []


def test_pbt_gives_the_worst_the_weights_and_nearly_the_settings_of_the_best(simulate):
    folder = simulate(wages({"log_uniform": [1, 1000]}, trials=2, scheduler=PBT)).folder
    (copy,) = stored_state(folder)["copies"]
    source, target = (folder / copy[key] for key in ("from", "trial"))
    best = lines(source)[0]["return_per_capita"]
    assert lines(target)[0]["return_per_capita"] < best
    wage = copy["settings"][WAGE]
    assert wage / best in [pytest.approx(factor, rel=1e-3) for factor in (0.8, 1.25)]
    assert weights(target)["history"] == pytest.approx([best, best, wage])
    assert_curves_are_whole(target, [100, 200, 300])


def test_pbt_ends_the_same_wherever_it_is_interrupted(simulate):
    population = wages(RANGE, trials=2, scheduler=PBT)
    whole = simulate(population).folder
    # Within the first generation, at its end, and after one trial has gone on.
    for updates in (3, 4, 5):
        cut = simulate(population, updates=updates).folder
        assert simulate(spec=None, resume=cut).status == "finished"
        assert stored_state(cut) == stored_state(whole), updates
        assert histories(cut) == histories(whole), updates


def test_pbt_makes_the_same_copies_after_a_crash_before_they_were_recorded(simulate, monkeypatch):
    class Crash(BaseException):
        pass

    def save_until_a_copy(state, save=SweepState.save):
        if state.copies:
            raise Crash
        save(state)

    population = wages(RANGE, trials=2, scheduler=PBT)
    whole = simulate(population).folder
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(SweepState, "save", save_until_a_copy)
        simulate(population, run_id="crashed")
    resumed = simulate(spec=None, resume="crashed").folder
    assert stored_state(resumed) == stored_state(whole)
    assert histories(resumed) == histories(whole)


def test_pbt_does_not_depend_on_how_many_trials_train_at_once(simulate):
    population = wages(RANGE, trials=3, scheduler=PBT)
    in_turn = simulate(population).folder
    together = simulate(population | {"resources.concurrent_runs": 3}, local=False).folder
    assert simulate.supervisor.most_at_once == 3
    assert stored_state(together) == stored_state(in_turn)
    with pytest.raises(InputError, match="cannot change"):
        simulate({"sweep.trials": 4}, spec=None, resume=together)


@pytest.mark.learning
def test_under_pbt_a_trial_that_learned_nothing_plays_as_the_best_does(train):
    sweep = {"parameters": {RATE: [0, 0.01]}, "scheduler": {"name": "pbt", "env_steps": 1500}}
    folder = train({"sweep": sweep, "stop.env_steps": 1700}).folder
    (copy,) = stored_state(folder)["copies"]
    assert (copy["trial"], copy["from"]) == ("trial-000", "trial-001")
    target = folder / "trial-000"
    assert_curves_are_whole(target, range(100, 1701, 100))
    episodes = [episode["return_per_capita"] for episode in lines(target, "episodes.jsonl")]
    assert sum(episodes[140:150]) / 10 < 4 < 7 < sum(episodes[150:160]) / 10
    rate = lines(target)[-1]["policies"]["shared"]["schedules"]["learning_rate"]
    assert rate == copy["settings"][RATE]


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


def test_a_generation_in_which_no_episode_can_end_is_refused(train):
    with pytest.raises(InputError, match="no episode can end in so short a generation"):
        train({"sweep": {"parameters": {RATE: [1, 2]}, "scheduler": PBT}}, "coins")


def test_a_flag_for_a_swept_key_is_refused(train):
    with pytest.raises(InputError, match="which overrides sets"):
        train({"sweep": {"parameters": {RATE: [1]}}, RATE: 0.1})


@pytest.mark.system
def test_tune_queues_trials_and_an_interrupted_sweep_resumes(tmp_path):
    """The second trial's process dies, once."""
    spec = QUICK | game("Faulty", delay=0.004, fault="die", once=str(tmp_path / "died"))
    spec["sweep"] = {"parameters": {"env.args.at": [0, 150, 0]}}
    spec |= {"resources": {"runners": 0, "concurrent_runs": 2}, "faults": {"max_restarts": 0}}
    spec |= {"stop": {"env_steps": 1000}, "evaluation": {"every_env_steps": 1000, "episodes": 2}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(spec))
    flags = ["--exp", "sweep.yaml", "--run-id", "run", "--resume-or-start"]
    with Command(tmp_path, *flags) as command:
        command.until(lambda: RunFolder(command.run / "trial-002").summary().get("env_steps"))
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
    assert column(command.run, "status")[1:3] == ["failed", "interrupted"]
    assert "holds the learner, died (a crash" in column(command.run, "stop_reason")[1]
    with Command(tmp_path, *flags) as resumed:
        assert resumed.finish() == 0
    for trial in RunFolder(command.run).members():
        assert_curves_are_whole(trial.path, range(100, 1001, 100))
    assert column(command.run, "stop_criterion") == ["env_steps"] * 3


@pytest.mark.system
def test_a_scheduler_stops_and_restarts_tunes_trials(tmp_path):
    overrides = wages([9, 1], scheduler={"name": "pbt", "env_steps": 200})
    with Command(tmp_path, "--num-workers", 0, overrides=overrides) as command:
        assert command.finish() == 0
    assert "trial-001 goes on from trial-000" in command.output
    assert column(command.run, "env_steps") == [300, 300]
