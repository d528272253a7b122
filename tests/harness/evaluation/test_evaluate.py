import json
import os
import signal

import av
import pytest

from harness.store.evaluations import evaluations_in
from tests.support import (
    Command,
    fingerprint,
    game,
    lines,
    method_game,
    same_arrays,
    scored_game,
    summary,
    tensorboard_points,
    weights,
)
from tests.unity_support import player, unity_spec

FOCAL = "focal_per_capita_return"
COOKING = {"name": "cook", "env": "collaborative_cooking__cramped", "report": False}
pytestmark = pytest.mark.usefixtures("no_cached_baselines")


@pytest.fixture
def evaluate(cli):
    def evaluate(*arguments):
        status, out, err = cli("evaluate", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return evaluate


def stored_episodes(run):
    return lines(evaluations_in(run)[-1].folder, "episodes.jsonl")


def test_it_scores_the_saved_policy_and_changes_nothing_else(train, evaluate):
    run = train({"stop.env_steps": 3000}).folder
    before = fingerprint(run)
    (greedy,), (sampled,) = evaluate(run, "--greedy"), evaluate(run)
    assert (greedy["scenario"], greedy["episodes"]) == ("own", 100)
    assert (greedy[FOCAL], greedy["standard_error"]) == (10, 0)
    assert 8 < sampled[FOCAL] < 10
    assert evaluate(run) == [sampled] != evaluate(run, "--seed", 1)
    assert evaluations_in(run)[0].entries == [greedy]
    assert before.items() <= fingerprint(run).items()
    (uniform,) = evaluate("random", "--exp", "quick.yaml", "--episodes", 400)
    assert abs(uniform[FOCAL] - 2.5) < 3 * uniform["standard_error"] < 0.2


@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithm": {"name": name, "env_steps_per_update": 100}}
        for name in ("mappo", "appo", "impala", "dqn", "sac")
    ]
    + [
        {"network": {"kind": "lstm", "agent_id": True}, "policies": "independent"},
        {"self_play": {"save_every": 100}, "stop.target": {"metric": "elo", "at_least": 9000}},
        {"population": {"mix": {"learner": 1, "idle": 1}}, "callbacks": "tests.games:CountsSteps"},
        game("Scripted"),
        game("Mixed"),
    ],
)
def test_every_kind_of_run_can_be_evaluated(train, evaluate, overrides):
    result = train(overrides)
    (entry,) = evaluate(result.folder, "--episodes", 20, "--weights", "best")
    assert entry["policies"].keys() == result.policies.keys()
    assert (entry["episodes"], entry["background_per_capita_return"]) == (20, None)


def test_the_game_is_at_the_lesson_reached_and_unshaped(train, evaluate, cli):
    lessons = [
        {"name": "poor", "parameters": {"wage": 1}, "until": {"env_steps": 100}},
        {"name": "rich", "parameters": {"wage": 3}, "shaping": {"svo": 90}},
    ]
    run = train(scored_game("Wage") | {"curriculum": lessons}).folder
    assert evaluate(run)[0][FOCAL] == 30
    assert evaluate(run, "--set", "env.parameters.wage=5")[0][FOCAL] == 50
    endless = [run, "--set", "env.args.length=1000000", "--max-length", 7, "--episodes", 2]
    assert [(each[FOCAL], each["cut_short"]) for each in evaluate(*endless)] == [(21, 2)]
    late = ["--set=env.args.crash_at_wage=3", "--set=env.args.length=100000"]
    status, _, err = cli("evaluate", run, *late)
    assert (status, "the bank failed" in err, "Traceback" in err) == (1, True, False)


def test_cross_play_gives_each_run_its_own_score(train, evaluate):
    good, bad = (train({"stop.env_steps": n}, run_id=i).folder for n, i in [(3000, "g"), (2, "b")])
    cells = {
        (e["run"], e["partner"]): e[FOCAL] for e in evaluate(good, bad, "--cross-play", "--greedy")
    }
    assert cells["g", "g"] == cells["g", "b"] == 10
    assert max(cells["b", "g"], cells["b", "b"]) < 7
    met = [e["agents"] for e in stored_episodes(good) if e["runs"] == ["g", "b"]]
    assert [sum(own[agent].get("guest", 0) for own in met) for agent in met[0]] == [50, 50]
    assert stored_episodes(good) == stored_episodes(bad)


def test_a_video_has_every_frame(train, evaluate):
    run = train(scored_game("Drawn")).folder
    (entry,) = evaluate(run, "--video", "--episodes", 2)
    with av.open(evaluations_in(run)[0].video(entry)) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
        assert video.streams.video[0].codec_context.name == "h264"
    assert frames[0].shape == (66, 90, 3)
    assert [frame[..., 0].mean() for frame in frames] == pytest.approx(range(0, 220, 20), abs=6)


def test_scenarios_follow_the_protocol_and_never_give_a_partial_score(
    train, cli, evaluate, tmp_path
):
    settings = {"policies": "independent", "env.downsample": False, "network.hidden": [8]}
    run = train(settings | {"stop.env_steps": 10}, COOKING).folder
    table, name = tmp_path / "table.csv", "collaborative_cooking__cramped_2"
    table.write_text(f"scenario,mapla,focal_per_capita_return\n{name},random,-10\n{name},acb,90\n")
    flags = ["--scenario", "all", "--episodes", 6, "--max-length", 20, "--baselines", table]
    *skipped, played = evaluate(run, *flags)
    assert [(each[FOCAL], "--bots" in each["skipped"]) for each in skipped] == [(None, True)] * 2
    assert (played["scenario"], played[FOCAL], played["normalised_score"]) == (name, 0, 0.1)
    assert played["background_per_capita_return"] == 0
    drawn = [[agent["policy"] for agent in e["agents"].values()] for e in stored_episodes(run)]
    assert {tuple(each) for each in drawn} == {("player_0", "noop_bot"), ("player_1", "noop_bot")}
    out = cli("evaluate", run, *flags)[1]
    assert "no score for collaborative_cooking__cramped, as 2 of its 3 scenarios" in out
    assert evaluations_in(run)[-1].data["substrate_score"] is None
    assert cli("report", run)[0] == 0
    assert "There is no score for the substrate" in (run / "report.html").read_text()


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
        ("quick", "Its latest run is"),
        ("RUN --episodes 0", "must be from 1"),
        ("RUN --scenario all", "Only Melting Pot has scenarios"),
        ("RUN --baselines download", "are for scenarios"),
        ("RUN --set algorithm.gamma=0.5", "has no effect"),
        ("RUN --set env.factory=envs.probes:Memory", "not those that shared"),
        ("RUN --cross-play", "two runs or more"),
        ("RUN --exp coins", "are for `evaluate random`"),
        ("random", "needs a game"),
        ("random --scenario territory__room_2", "Did you mean 'territory__rooms_2'"),
        ("random --scenario coins_0", "Nothing could be played"),
        ("random --scenario coins_0 --bots nowhere", "does not exist"),
        ("random --scenario territory__rooms_2 --baselines quick.yaml", "has no column"),
    ],
)
def test_bad_input_is_explained(train, cli, line, explanation):
    run = train({"stop.env_steps": 2}).folder
    status, _, err = cli("evaluate", *line.replace("RUN", str(run)).split())
    assert (status, explanation in err) == (2, True), err
    assert not (run / "evaluations").exists()


def test_runs_of_different_games_cannot_meet(train, cli):
    runs = [
        train(each, run_id=f"r{n}").folder for n, each in enumerate([{}, method_game("Dilemma")])
    ]
    assert "cannot play together" in cli("evaluate", *runs, "--cross-play")[2]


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


def test_an_evaluation_that_fails_does_not_end_training(train, capsys):
    crashing = scored_game("Wage", crash_at_wage=1, length=10_000)
    run = train(crashing | {"evaluation": {"every_env_steps": 200}}).folder
    assert summary(run)["status"] == "finished"
    assert "failed, and training goes on" in capsys.readouterr().out
    run = train({"evaluation": {"every_env_steps": 200, "video": True}}).folder
    assert "There is no video" in capsys.readouterr().out
    assert lines(run)[-1]["evaluation"]["own"]["episodes"] == 10


def test_each_run_is_played_in_its_own_game(train, evaluate, cli, tmp_path):
    sweep = train(scored_game("Wage") | {"sweep": {"parameters": {"env.args.wage": [1, 2]}}})
    assert [entry[FOCAL] for entry in evaluate(sweep.folder)] == [10, 20]
    runs = []
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "namesake.py").write_text("from envs.probes import Identity")
        own = {"env": "namesake:Identity", "python_path": str(tmp_path / name)}
        runs.append(train(own, run_id=name).folder)
    assert "different modules named namesake" in cli("evaluate", *runs)[2]


def test_workers_give_what_one_process_gives_and_ctrl_c_keeps_what_is_done(
    train, evaluate, tmp_path
):
    quick, slow = train(run_id="a").folder, train(game("Faulty"), run_id="b").folder
    spec = slow / "spec.yaml"
    spec.write_text(spec.read_text().replace("args: {}", "args: {delay: 0.2}"))
    with Command(tmp_path, quick, slow, "--num-workers", 2, name="evaluate") as command:
        command.until(lambda: evaluations_in(quick))
        assert len(command.titled("ray::EvalActor")) == 2
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
    assert not evaluations_in(slow)
    assert evaluations_in(quick)[0].entries == evaluate(quick)
