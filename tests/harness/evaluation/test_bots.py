"""Scenarios, line-ups and training with DeepMind's real bots, and Melting Pot's own evaluation."""

import shutil

import pytest

from harness.errors import InputError
from harness.metrics import scores
from harness.store.baselines import find_baselines
from harness.store.run_folder import RunFolder
from tests.support import lines, plan_of, stored_episodes
from tests.support.bots import real_bots, real_table

FOCAL = "focal_per_capita_return"
COOKING = "collaborative_cooking__cramped"
DEFECTOR = "coins__puppet_defector_0"
SMALL = {"name": "bots", "network": {"hidden": [8]}, "stop": {"env_steps": 12_000}, "report": False}


def test_random_play_has_deepminds_returns_and_a_score(evaluate, cli):
    flags = ["--scenario", COOKING, "--bots", real_bots(), "--baselines", real_table(), "--local"]
    entry, *_ = evaluate("random", *flags, "--episodes", 30)
    published = entry["baselines"]["methods"]["random"]
    assert abs(entry[FOCAL] - published) < 3 * entry["standard_error"] < published / 2
    out = cli("evaluate", "random", *flags, "--episodes", 2)[1]
    assert f"over the 3 scenarios in the table {real_table().name} ({COOKING} 0-2)" in out
    assert "saw no bot has 0.35 (opre)" in out


@pytest.mark.parametrize(
    ("substrate", "best", "exploiter"),
    [("coins", 0.84, 0.93), ("clean_up", 0.63, 0.71), ("commons_harvest__open", 0.94, 0.84)],
)
def test_the_scores_of_deepminds_methods(substrate, best, exploiter):
    table = find_baselines(str(real_table()))
    names = [name for name in table if name.rpartition("_")[0] == substrate]
    played = {"episodes": 1, FOCAL: 0, "standard_error": 1}
    entries = [scores.with_baseline({**played, "scenario": n}, table[n]) for n in names]
    text = scores.describe_score(entries, names)
    assert f"saw no bot has {best} " in text
    assert f"best exploiter has {exploiter} " in text


@pytest.mark.parametrize(
    "bot", ["coins__puppet_one_strike_reciprocator_0", f"{COOKING}__apprentice_0"]
)
def test_a_bot_plays_the_same_on_both_engines(evaluate, tmp_path, bot):
    flags = ["--exp", bot.rpartition("__")[0], "--with", bot, "--players", 0, "--bots", real_bots()]
    played = []
    for engine in ("compiled", "lua"):
        more = ["--episodes", 2, "--max-length", 300, "--local", f"--set=env.engine={engine}"]
        evaluate("random", *flags, *more)
        played.append(stored_episodes(tmp_path / "results/random"))
    assert played[0] == played[1]
    assert all(agent["behaviour"] for each in played[0] for agent in each["agents"].values())


@pytest.mark.parametrize("callbacks", [[], "tests.games:CountsSteps"], ids=["dense", "ragged"])
def test_a_run_in_a_scenario_learns_its_focal_slots_and_is_an_exploiter(
    train, evaluate, cli, callbacks
):
    env = {"scenario": "coins_1", "bots": str(real_bots())}
    run = train({"callbacks": callbacks}, SMALL | {"env": env}).folder
    agents = [episode["agents"] for episode in lines(run, "episodes.jsonl")]
    assert {(a["player_0"]["policy"], a["player_1"]["policy"]) for a in agents} == {
        ("shared", "background")
    }
    assert min(a["player_1"]["behaviour"]["coin_consumed"] for a in agents) > 0
    assert RunFolder(run).policy_names() == ["shared"]
    names = ["--scenario", "own", "--scenario", "coins_[01]"]
    entries = {e["scenario"]: e for e in evaluate(run, *names, "--episodes", 2, "--local")}
    assert entries["own"]["background_per_capita_return"] is not None
    assert entries["coins_1"]["is_exploiter"]
    assert cli("report", run)[0] == 0
    assert "is an exploiter in" in (run / "report.html").read_text()
    assert "env.scenario=null" in cli("evaluate", run, "--with", "idle")[2]


def test_a_bot_can_be_a_guest(train, evaluate):
    population = {"mix": {"learner": 1, "thief": 9}, "guests": {"thief": {"bot": DEFECTOR}}}
    env = {"substrate": "coins", "bots": str(real_bots())}
    run = train(spec=SMALL | {"env": env, "population": population}).folder
    coins = {"shared": [], "thief": []}
    for episode in lines(run, "episodes.jsonl"):
        for agent in episode["agents"].values():
            coins[agent["policy"]].append(agent["behaviour"].get("coin_consumed", 0))
    assert sum(coins["thief"]) > 3 * sum(coins["shared"])
    entries = evaluate(run, "--scenario", "all", "--episodes", 1, "--max-length", 2, "--local")
    assert [e["scenario"] for e in entries if e.get("is_exploiter")] == ["coins_0", "coins_6"]


@pytest.mark.parametrize(
    ("overrides", "explanation"),
    [
        ({"env": {"scenario": "coins_99"}}, "not a scenario of coins"),
        ({"env": {"substrate": "clean_up", "scenario": "coins_0"}}, "Set env.substrate to coins"),
        ({"env": {"scenario": "coins_0", "roles": ["default"]}}, "has its own roles"),
        ({"env": {"scenario": "coins_0"}}, "env.bots to download"),
        ({"env": {"scenario": "coins_0", "bots": "nowhere"}}, "does not exist"),
        ({"population": {"mix": {"a": 1}, "guests": {"a": {"bot": DEFECTOR}}}}, "Only Melting Pot"),
        ({"population": {"mix": {"a": 1}, "guests": {"a": {}}}}, "needs either"),
    ],
)
def test_a_spec_that_cannot_have_its_bots_is_explained(no_cached_baselines, overrides, explanation):
    with pytest.raises(InputError, match=explanation):
        plan_of(overrides)


def test_a_damaged_model_skips_its_scenarios_by_name(cli, tmp_path):
    shutil.copytree(real_bots() / "coins", tmp_path / "bots/coins", copy_function=shutil.copyfile)
    (model,) = tmp_path.glob("bots/coins/*/saved_model.pb")
    model.write_bytes(model.read_bytes()[:100_000])
    status, out, _ = cli("evaluate", "random", "--scenario", "coins_0", "--bots", tmp_path / "bots")
    assert status == 2
    assert f"{model} does not load" in out
