"""Evaluating with partners, with other numbers of players, and from checkpoints."""

import csv
import json
from collections import Counter

import av
import pytest

from harness.metrics import scores
from harness.reporting.sections.line_ups import schelling_curves
from harness.store.evaluations import evaluations_in
from tests.support import lines, stored_episodes

FOCAL, BACKGROUND = "focal_per_capita_return", "background_per_capita_return"
HARVEST = {
    "name": "harvest",
    "env": "commons_harvest__open",
    "network": {"hidden": [8], "agent_id": True},
    "stop": {"env_steps": 20},
    "report": False,
}
BRIEF = ["--episodes", 6, "--max-length", 150]


def table_in_report(cli, run, name):
    """Make a run's report, and return the rows of one of its tables."""
    status, _, err = cli("report", run)
    assert status == 0, err
    with (run / "report-files" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def players_of(episode):
    """Return the name of each slot's player."""
    return [agent["policy"] for agent in episode["agents"].values()]


def test_each_number_of_players_is_played_and_drawn(trained, evaluate, cli):
    entries = evaluate(trained, "--with", "random", "--greedy")
    assert [(e["players"], e["partner_players"]) for e in entries] == [(0, 2), (1, 1), (2, 0)]
    assert [e[FOCAL] for e in entries] == [None, 10, 10]
    assert [e[BACKGROUND] for e in entries] == [pytest.approx(2.5, abs=0.5)] * 2 + [None]
    own, partner = schelling_curves(entries)
    assert own == [(0, 10, 0), (1, 10, 0)]
    assert [point[:2] for point in partner] == [(k, entries[k][BACKGROUND]) for k in (0, 1)]
    mixed = Counter(tuple(players_of(e)) for e in stored_episodes(trained)[100:200])
    assert mixed.keys() == {("shared", "random"), ("random", "shared")}
    assert [row["players"] for row in table_in_report(cli, trained, "line-ups")] == ["0", "1", "2"]
    assert "Schelling" in (trained / "report.html").read_text()


def test_another_run_can_be_the_partner(train, trained, evaluate):
    untrained = train({"stop.env_steps": 2}, run_id="bad").folder
    (entry,) = evaluate(untrained, "--with", trained, "--players", 1, "--greedy", "--episodes", 20)
    assert (entry["run"], entry["partner"], entry[BACKGROUND]) == ("bad", "good", 10)
    assert entry[FOCAL] < 7


def test_cross_play_with_random_gives_a_win_rate(trained, evaluate, cli):
    entries = evaluate("random", trained, "--cross-play", "--greedy", "--episodes", 20)
    rates = {(entry["run"], entry["partner"]): entry["win_rate"] for entry in entries}
    assert (rates["good", "random"], rates["random", "good"], rates["good", "good"]) == (1, 0, None)
    assert "win rate" in cli("evaluate", trained, "idle", "--cross-play", "--episodes", 2)[1]


def test_a_draw_counts_half_and_a_lone_side_counts_by_its_result():
    def episode(own, other, **more):
        agents = [{"return": r} for r in own] + [{"return": r, "guest": True} for r in other]
        return {"agents": dict(enumerate(agents)), **more}

    records = [
        episode([1, 3], [2]),
        episode([3], [1, 4]),
        episode([], [9], result=0),
        episode([1], []),
    ]
    assert (scores.wins(records, False), scores.wins(records, True)) == ([0.5, 1], [0.5, 0, 0])


def test_every_kept_checkpoint_gives_a_point_and_displaces_nothing(train, evaluate, cli):
    run = train(
        {"stop.env_steps": 1500, "checkpoints": {"every_env_steps": 100, "keep": 20}}
    ).folder
    (latest,) = evaluate(run, "--episodes", 20)
    entries = evaluate(run, "--weights", "all", "--episodes", 20)
    by_steps = {entry["checkpoint"]: entry[FOCAL] for entry in entries}
    assert by_steps.keys() >= set(range(100, 1600, 100))
    assert by_steps[100] + 2 < by_steps[1500] == latest[FOCAL]
    assert evaluate(run, "--weights", "0.2k", "--episodes", 20)[0][FOCAL] == by_steps[200]
    rows = table_in_report(cli, run, "checkpoints")
    assert {int(row["env steps"]): float(row["score"]) for row in rows} == by_steps
    (row,) = table_in_report(cli, run, "scenarios")
    assert (float(row["focal return"]), row["players"]) == (
        latest[FOCAL],
        "latest weights, sampled",
    )


def test_a_changed_game_is_a_row_of_its_own(train, evaluate, cli):
    run = train(spec=HARVEST).folder
    evaluate(run, *BRIEF)
    change = "env.substrate=commons_harvest__closed"
    assert evaluate(run, "--set", change, *BRIEF)[0]["scenario"] == f"own with {change}"
    # The first release stored such an entry as `own`.
    results = evaluations_in(run)[-1].folder / "results.json"
    data = json.loads(results.read_text())
    data["scenarios"][0]["scenario"] = "own"
    results.write_text(json.dumps(data | {"format_version": 1}))
    names = [row["scenario"] for row in table_in_report(cli, run, "scenarios")]
    assert names == ["own", f"own with {change}"]


@pytest.mark.parametrize("policies", ["shared", "independent", {"player_6": "a", "*": "b"}])
def test_policies_play_with_another_number_of_players(train, evaluate, policies):
    run = train({"policies": {"sharing": policies}}, HARVEST).folder
    for count in (2, 9):
        evaluate(run, "--set", f"env.roles=[{','.join(['default'] * count)}]", *BRIEF)
        assert {len(episode["agents"]) for episode in stored_episodes(run)} == {count}


def test_a_pool_is_shuffled_over_the_slots_by_role(train, evaluate):
    spec = HARVEST | {"env": "bach_or_stravinsky_in_the_matrix__repeated"}
    settings = {"policies": {"sharing": "by_role", "pool": 3}, "stop.env_steps": 60_000}
    result = train(settings | {"algorithm.env_steps_per_update": 20_000}, spec)
    members = [{f"{role}_fan_{n}" for n in range(3)} for role in ("bach", "stravinsky")]
    assert result.policies.keys() == members[0] | members[1]
    evaluate(result.folder, "--episodes", 30, "--max-length", 2)
    for episodes in (lines(result.folder, "episodes.jsonl"), stored_episodes(result.folder)):
        assert list(map(set, zip(*map(players_of, episodes), strict=True))) == members


def test_both_engines_give_the_same_episodes(train, evaluate):
    """They play in batches of different sizes, so greedy actions are needed to compare them."""
    run = train({"network.lstm": 4}, HARVEST).folder
    played = []
    for engine in ("compiled", "lua"):
        evaluate(
            run, "--with", "idle", "--players", 5, "--greedy", *BRIEF, f"--set=env.engine={engine}"
        )
        played.append(stored_episodes(run))
    assert played[0] == played[1]
    assert len({tuple(players_of(episode)) for episode in played[0]}) > 1
    assert any(episode["return_per_capita"] for episode in played[0])


def test_a_video_marks_the_focal_players(evaluate, tmp_path):
    def marked_pixels(players):
        flags = ["--with", "idle", "--players", players, "--episodes", 1, "--max-length", 3]
        (entry,) = evaluate("random", "--exp", "commons_harvest", "--video", *flags)
        with av.open(evaluations_in(tmp_path / "results/random")[-1].video(entry)) as video:
            frame = next(video.decode()).to_ndarray(format="rgb24").astype(int)
        assert frame.shape[1] == 768
        return (abs(frame[:576] - [255, 225, 77]).max(axis=2) < 45).sum()

    none, some, every = map(marked_pixels, (0, 2, 7))
    assert none + 100 < some < every - 100
