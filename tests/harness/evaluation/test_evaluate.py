"""The `evaluate` command, and evaluation during training."""

import json
import os
import shutil
import signal

import av
import pytest

import harness
from harness.evaluation import evaluate as evaluating
from harness.evaluation import periodic
from harness.store.evaluations import evaluations_in, evaluations_of
from harness.store.run_folder import RunFolder
from tests.support import (
    Command,
    fingerprint,
    game,
    lines,
    same_arrays,
    scored_game,
    stored_episodes,
    summary,
    tensorboard_points,
    weights,
)
from tests.support.stored_runs import copy_stored
from tests.support.unity import player, unity_spec

FOCAL = "focal_per_capita_return"
COOKING = {"name": "cook", "env": "collaborative_cooking__cramped", "report": False}
SHORT = {"stop.env_steps": 20}
# The crash comes after the steps that the checks of a game play.
LATE_CRASH = {"crash_at_wage": 1, "length": 1000}
pytestmark = pytest.mark.usefixtures("no_cached_baselines")


def test_it_scores_the_saved_policy_and_changes_nothing_else(trained, evaluate):
    before = fingerprint(trained)
    (greedy,) = evaluate(trained, "--greedy")
    assert (greedy["scenario"], greedy["episodes"]) == ("own", 100)
    assert (greedy[FOCAL], greedy["standard_error"]) == (10, 0)
    assert evaluations_in(trained)[0].entries == [greedy]
    assert before.items() <= fingerprint(trained).items()


def test_sampled_actions_depend_on_the_seed_alone(trained, evaluate):
    (sampled,) = evaluate(trained)
    assert 8 < sampled[FOCAL] < 10
    assert evaluate(trained) == [sampled]
    assert evaluate(trained, "--seed", 1) != [sampled]


def test_random_play_scores_by_chance(evaluate):
    (uniform,) = evaluate("random", "--exp", "quick.yaml", "--episodes", 400)
    assert abs(uniform[FOCAL] - 2.5) < 3 * uniform["standard_error"] < 0.2


@pytest.mark.parametrize("kind", ["mappo", "dqn", "sac", "lstm", "self-play", "population"])
def test_the_best_weights_play_without_guests_or_opponents(evaluate, tmp_path, kind):
    run = copy_stored(tmp_path / "run", kind)
    (entry,) = evaluate(run, "--episodes", 4, "--weights", "best", "--trust-code")
    assert sorted(entry["policies"]) == sorted(RunFolder(run).policy_names())
    assert (entry["episodes"], entry["background_per_capita_return"]) == (4, None)


@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithm": {"name": "appo", "env_steps_per_update": 20}},
        {"algorithm": {"name": "impala", "env_steps_per_update": 20}},
        {"network": {"kind": "lstm", "agent_id": True}, "policies": "independent"},
        {"self_play": {"save_every": 100}, "stop.target": {"metric": "elo", "at_least": 9000}},
        {"population": {"mix": {"learner": 1, "idle": 1}}, "callbacks": "tests.games:CountsSteps"},
        game("Scripted"),
        game("Mixed"),
    ],
)
def test_other_kinds_of_run_can_be_evaluated(train, evaluate, overrides):
    result = train(overrides | SHORT)
    (entry,) = evaluate(result.folder, "--episodes", 20, "--weights", "best")
    assert entry["policies"].keys() == result.policies.keys()
    assert (entry["episodes"], entry["background_per_capita_return"]) == (20, None)


def test_the_game_is_at_the_lesson_reached_and_unshaped(train, evaluate):
    lessons = [
        {"name": "poor", "parameters": {"wage": 1}, "until": {"env_steps": 100}},
        {"name": "rich", "parameters": {"wage": 3}, "shaping": {"svo": 90}},
    ]
    run = train(scored_game("Wage") | {"curriculum": lessons, "stop.env_steps": 100}).folder
    assert evaluate(run, "--episodes", 2)[0][FOCAL] == 30
    assert evaluate(run, "--episodes", 2, "--set", "env.parameters.wage=5")[0][FOCAL] == 50
    endless = [run, "--set", "env.args.length=1000000", "--max-length", 7, "--episodes", 2]
    assert [(each[FOCAL], each["cut_short"]) for each in evaluate(*endless)] == [(21, 2)]


def test_a_game_that_keeps_crashing_fails_with_its_cause(train, cli):
    run = train(scored_game("Wage") | SHORT).folder
    crash = [f"--set=env.args.{key}={value}" for key, value in LATE_CRASH.items()]
    status, _, err = cli("evaluate", run, *crash, "--episodes", 1)
    assert status == 1
    assert "the bank failed" in err
    assert "Traceback" not in err


def test_cross_play_gives_each_run_its_own_score(train, trained, evaluate):
    untrained = train({"stop.env_steps": 2}, run_id="bad").folder
    entries = evaluate(trained, untrained, "--cross-play", "--greedy", "--episodes", 20)
    cells = {(entry["run"], entry["partner"]): entry[FOCAL] for entry in entries}
    assert cells["good", "good"] == cells["good", "bad"] == 10
    assert max(cells["bad", "good"], cells["bad", "bad"]) < 7
    met = [e["agents"] for e in stored_episodes(trained) if e["runs"] == ["good", "bad"]]
    assert [sum(agents[agent].get("guest", 0) for agents in met) for agent in met[0]] == [10, 10]
    assert stored_episodes(trained) == stored_episodes(untrained)


def test_a_video_has_every_frame(train, evaluate):
    run = train(scored_game("Drawn") | SHORT).folder
    (entry,) = evaluate(run, "--video", "--episodes", 2)
    with av.open(evaluations_in(run)[0].video(entry)) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
        assert video.streams.video[0].codec_context.name == "h264"
    assert frames[0].shape[1] == 676  # The picture of 45 × 33, fifteen times as large.
    reds = [frame[:490, :670, 0].mean() for frame in frames]
    assert reds == pytest.approx(range(0, 220, 20), abs=6)
    assert min(frame[500:].max() for frame in frames) > 200  # The caption.


@pytest.mark.system
def test_scenarios_follow_the_protocol_and_never_give_a_partial_score(
    train, cli, evaluate, tmp_path
):
    settings = {"policies": "independent", "env.downsample": False, "network.hidden": [8]}
    run = train(settings | {"stop.env_steps": 10}, COOKING).folder
    table = tmp_path / "table.csv"
    name = "collaborative_cooking__cramped_2"
    rows = [f"{name},random,-10", f"{name},acb,90", f"{name[:-1]}0,acb,0"]
    table.write_text("\n".join(["scenario,mapla,focal_per_capita_return", *rows]))
    flags = ["--scenario", "all", "--episodes", 6, "--max-length", 20, "--baselines", table]
    *skipped, played = evaluate(run, *flags)
    assert [each[FOCAL] for each in skipped] == [None, None]
    assert all("--bots" in each["skipped"] for each in skipped)
    assert (played["scenario"], played[FOCAL], played["normalised_score"]) == (name, 0, 0.1)
    assert played["background_per_capita_return"] == 0
    drawn = [[agent["policy"] for agent in e["agents"].values()] for e in stored_episodes(run)]
    assert {tuple(each) for each in drawn} == {("player_0", "noop_bot"), ("player_1", "noop_bot")}
    out = cli("evaluate", run, *flags)[1]
    assert "no score for collaborative_cooking__cramped, as 1 of its 2 scenarios" in out
    assert evaluations_in(run)[-1].data["substrate_score"] is None
    assert cli("report", run)[0] == 0
    assert "There is no score for the substrate" in (run / "report.html").read_text()


@pytest.mark.system
def test_unity_counts_the_first_episodes_to_begin(train, evaluate, cli):
    """Each life ends by a fall or after 30 steps, so the first to end are the falls."""
    run = train(spec=unity_spec(player("balance", "--steps", 30))).folder
    (entry,) = evaluate(run, "--episodes", 12)
    assert (entry["episodes"], entry["cut_short"]) == (12, 0)
    lengths = [episode["length"] for episode in stored_episodes(run)]
    assert max(lengths) > 1.3 * min(lengths)
    assert evaluate("random", "--exp", run, "--episodes", 5)[0]["policies"].keys() == {"random"}
    assert "no picture" in cli("evaluate", run, "--video")[2]
    assert "--env names another" in cli("evaluate", run, "--env", "gone")[2]


@pytest.mark.system
def test_in_unity_cross_play_each_run_takes_a_team(train, evaluate):
    runs = [train({"seed": n}, unity_spec(player("duel")), run_id=f"r{n}").folder for n in (0, 1)]
    cells = {(e["run"], e["partner"]): e for e in evaluate(*runs, "--cross-play", "--episodes", 16)}
    assert {cell["episodes"] for cell in cells.values()} == {16}
    met = [a for e in stored_episodes(runs[0]) if len(e["runs"]) == 2 for a in e["agents"].values()]
    assert len({(agent["team"], agent.get("guest")) for agent in met}) == 4


@pytest.mark.parametrize(
    ("line", "explanation"),
    [
        ("nowhere", "is not a run's folder"),
        ("stored", "Its latest run is"),
        ("RUN --episodes 0", "must be from 1"),
        ("RUN --scenario all", "Only Melting Pot has scenarios"),
        ("RUN --baselines download", "are for scenarios"),
        ("RUN --set algorithm.gamma=0.5", "has no effect"),
        ("RUN --set env.factory=envs.probes:Memory", "not those that shared"),
        ("RUN --cross-play", "two runs or more"),
        ("RUN random", "add --cross-play"),
        ("random idle --cross-play", "two runs or more"),
        ("RUN --players 1", "with --with"),
        ("RUN --with idle --players 3", "from 0 to 2"),
        ("RUN --with idle --cross-play", "do not go together"),
        ("RUN --with idle --scenario all", "own game"),
        ("RUN --with idle --with-weights all", "is for a run that --with names"),
        ("RUN --with nobody", "is not a run's folder"),
        ("RUN --with coins__puppet_defector_0", "Only Melting Pot has bots"),
        ("RUN --weights 7", "has no checkpoint at 7"),
        ("RUN --weights newest", "must be latest, best, all"),
        ("random --exp coins --with coins__puppet_defecter_0", "Did you mean"),
        ("random --exp coins --with coins__puppet_defector_0", "--bots"),
        ("RUN --exp coins", "are for `evaluate random`"),
        ("RUN --results-dir elsewhere", "for read-only runs"),
        ("random", "needs a game"),
        ("random --scenario territory__room_2", "Did you mean 'territory__rooms_2'"),
        ("random --scenario coins_0", "Nothing could be played"),
        ("random --scenario coins_0 --bots nowhere", "does not exist"),
        ("random --scenario territory__rooms_2 --baselines quick.yaml", "has no column"),
    ],
)
def test_bad_input_is_explained(trained, cli, line, explanation):
    status, _, err = cli("evaluate", *line.replace("RUN", str(trained)).split())
    assert explanation in err
    assert status == 2
    assert not (trained / "evaluations").exists()


def test_a_run_in_a_read_only_folder_is_scored_and_stored_elsewhere(
    trained, cli, tmp_path, monkeypatch
):
    expected = cli("evaluate", shutil.copytree(trained, tmp_path / "copy/good"), "--json")[1]
    if os.name == "nt" or os.geteuid() == 0:
        (trained / "evaluations").touch()  # Modes bind neither, but a file in the way does.
    trained.chmod(0o555)
    before = fingerprint(trained)
    try:
        status, out, err = cli("evaluate", trained, "--json")
        assert cli("evaluate", trained, "--results-dir", "mine", "--episodes", 1)[0] == 0
    finally:
        trained.chmod(0o755)
    assert (status, out) == (0, expected)
    assert fingerprint(trained) == before
    (stored,) = tmp_path.glob("results/read-only/**/results.json")
    assert f"its results are stored in {stored.parents[2]}" in err
    assert list(tmp_path.glob("mine/read-only/**/results.json"))
    monkeypatch.chdir(tmp_path / "copy")
    assert list(harness.load_results(trained).evaluations["episodes"]) == [100, 1]
    assert cli("report", trained, "--out", "page.html")[0] == 0
    assert (tmp_path / "copy/page-files/scenarios.csv").exists()
    # Neither a namesake nor a later run in the same place has them.
    namesake = copy_stored(tmp_path / "elsewhere" / tmp_path.name / "stored/good")
    (trained / "summary.json").write_text(json.dumps({"format_version": 2, "id": "later"}))
    assert evaluations_of(namesake) == evaluations_of(trained) == []


def test_a_report_finds_the_cross_play_of_read_only_seeds(evaluate, tmp_path):
    seeds = copy_stored(tmp_path / "seeds", "seeds")
    (seeds / "evaluations").touch()
    before = len(harness.load_results(seeds).evaluations)
    evaluate(seeds, "--cross-play", "--episodes", 2)
    assert len(harness.load_results(seeds).evaluations) == before + 4


def test_runs_of_different_games_cannot_meet(trained, cli, tmp_path):
    other = copy_stored(tmp_path / "other", "lstm")
    assert (
        "cannot play together" in cli("evaluate", trained, other, "--cross-play", "--trust-code")[2]
    )


def test_evaluating_at_intervals_changes_nothing_that_is_learned(train):
    base = scored_game("Drawn") | {"stop.env_steps": 500}
    run = train(
        base | {"evaluation": {"every_env_steps": 200, "episodes": 3, "video": True}}
    ).folder
    evaluated = {e["env_steps"]: e["evaluation"]["own"] for e in lines(run) if "evaluation" in e}
    assert {at: own["episodes"] for at, own in evaluated.items()} == {200: 3, 400: 3, 500: 3}
    assert len(tensorboard_points(run, f"evaluation/own/{FOCAL}")) == 3
    assert len(list(run.glob("videos/*-own.mp4"))) == 3
    assert same_arrays(weights(run), weights(train(base).folder))


@pytest.mark.parametrize(("long_seconds", "notices"), [(3600, 1), (0, 2)])
def test_the_first_evaluation_and_long_ones_are_announced(
    train, capsys, monkeypatch, long_seconds, notices
):
    monkeypatch.setattr(periodic, "_LONG_SECONDS", long_seconds)
    run = train({"evaluation": {"every_env_steps": 200, "episodes": 3}}).folder
    before, _, after = capsys.readouterr().out.partition("Evaluation at 200 env steps")
    assert "An evaluation of 3 episodes begins.\n" in before
    assert after.count("begins. The last one took") == notices - 1
    assert [line["env_steps"] for line in lines(run)] == [100, 200, 300]


def test_an_evaluation_that_fails_does_not_end_training(train, capsys):
    crashing = scored_game("Wage", **LATE_CRASH)
    run = train(crashing | {"evaluation": {"every_env_steps": 200}}).folder
    assert summary(run)["status"] == "finished"
    assert "failed, and training goes on" in capsys.readouterr().out
    run = train({"evaluation": {"every_env_steps": 200, "video": True}}).folder
    assert "There is no video" in capsys.readouterr().out
    assert lines(run)[-1]["evaluation"]["own"]["episodes"] == 10


def test_each_run_of_a_sweep_is_played_in_its_own_game(train, evaluate):
    sweep = {"parameters": {"env.args.wage": [1, 2]}}
    folder = train(scored_game("Wage") | SHORT | {"sweep": sweep}).folder
    assert [entry[FOCAL] for entry in evaluate(folder, "--episodes", 2)] == [10, 20]


@pytest.mark.system
def test_workers_give_what_one_process_gives_and_ctrl_c_keeps_what_is_done(
    train, evaluate, tmp_path
):
    quick = train(SHORT, run_id="a").folder
    slow = train(game("Faulty") | SHORT, run_id="b").folder
    spec = slow / "spec.yaml"
    spec.write_text(spec.read_text().replace("args: {}", "args: {delay: 0.2}"))
    with Command(
        tmp_path, quick, slow, "--num-workers", 2, "--trust-code", name="evaluate"
    ) as command:
        command.until(lambda: evaluations_in(quick))
        assert len(command.titled("ray::EvalActor")) == 2
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
    assert not evaluations_in(slow)
    assert evaluations_in(quick)[0].entries == evaluate(quick)


def test_a_variable_keeps_even_long_work_in_this_process(evaluate, trained, monkeypatch):
    monkeypatch.setattr(evaluating, "_CERTAINLY_LONG_SECONDS", 0)
    monkeypatch.setattr(evaluating._Pace, "workers_would_gain", lambda pace: True)
    monkeypatch.setattr(evaluating, "available_cores", lambda: 2)
    monkeypatch.setattr(evaluating, "LocalRay", lambda: pytest.fail("It started Ray."))
    assert evaluate(trained, "--episodes", 120)[0]["episodes"] == 120


@pytest.mark.system
def test_workers_take_over_from_this_process_and_give_the_same(evaluate, tmp_path, monkeypatch):
    seeds = copy_stored(tmp_path / "seeds", "seeds")
    flags = [seeds, "--episodes", 6, "--trajectories"]
    alone = evaluate(*flags)
    monkeypatch.delenv("HARNESS_EVALUATE_LOCAL")
    monkeypatch.setattr(evaluating, "_CERTAINLY_LONG_SECONDS", float("inf"))
    verdicts = iter([False] * 3 + [True])
    monkeypatch.setattr(evaluating._Pace, "workers_would_gain", lambda pace: next(verdicts))
    monkeypatch.setattr(evaluating, "available_cores", lambda: 2)
    assert evaluate(*flags) == alone
    assert len(list(seeds.glob("*/evaluations/*/logs/ray"))) == 1
    for run in RunFolder(seeds).members():
        first, second = (each.folder for each in evaluations_in(run.path)[-2:])
        for name in ("episodes.jsonl", "own.parquet"):
            assert (first / name).read_bytes() == (second / name).read_bytes()
