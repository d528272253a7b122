"""Changed substrates, as a spec or `MeltingPotEnv` describes them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import harness
from envs.errors import EnvSetupError
from envs.meltingpot import MeltingPotEnv
from envs.meltingpot.variant import map_rows
from tests.support import lines, spec_of

GAME = "commons_harvest__open"
ORCHARD = "WWWWWWW\nWQAAAQW\nWPAAAPW\nWWWWWWW\n"
SMALL = {"substrate": GAME, "players": 2, "map": ORCHARD, "max_length": 40}
SPEC = {
    "name": "orchard",
    "env": SMALL,
    "network": {"hidden": [8]},
    "algorithm": {"env_steps_per_update": 80},
    "resources": {"runners": 1, "envs_per_runner": 2},
    "stop": {"env_steps": 160},
    "report": False,
}
OWN_CONFIG = """
from meltingpot.configs.substrates import commons_harvest__open as stock

get_config = stock.get_config


def build(roles, config):
    settings = stock.build(roles, config)
    settings["maxEpisodeLengthFrames"] = 25
    return settings
"""


def random_play(**settings):
    """Return an episode's length, its rewards, and the whole world at each step."""
    env = MeltingPotEnv(**SMALL | settings)
    env.reset(seed=1)
    rng, rewards, worlds = np.random.default_rng(0), [], []
    while True:
        _, paid, _, truncated, _ = env.step({agent: rng.integers(8) for agent in env.agents})
        rewards += paid.values()
        worlds.append(env.render().copy())
        if truncated["__all__"]:
            return len(worlds), rewards, np.array(worlds)


@pytest.mark.parametrize("engine", ["compiled", "lua"])
def test_each_change_takes_effect(engine):
    length, rewards, worlds = random_play(engine=engine)
    assert (length, len(rewards), worlds.shape[1:]) == (40, 80, (32, 56, 3))
    assert set(rewards) == {0, 1}
    richer = {"apple/Edible": {"rewardForEating": 2.5}}
    assert random_play(engine=engine, components=richer)[1] == [2.5 * each for each in rewards]
    _, rewards, worlds = random_play(engine=engine, disabled_actions=["move", "turn", "fireZap"])
    assert not any(rewards)
    assert (worlds == worlds[0]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"components": {"Edibel": {"rewardForEating": 2}}}, "no 'Edibel'.*Edible"),
        ({"components": {"Edible": {"reward": 2}}}, "no argument 'reward'.*rewardForEating"),
        ({"components": {"appel/Edible": {"rewardForEating": 2}}}, "no object is 'appel'.*apple"),
        ({"components": {"Edible": {"rewardForEating": "two"}}}, "must be a number"),
        ({"disabled_actions": ["zap"]}, "no action 'zap'.*fireZap"),
        ({"map": "WWW\nWxW\nWWW"}, "row 2 has 'x'"),
        ({"map": "WWW\n\nWWW"}, "row 2 is empty"),
        ({"map": "W" * 201 + "\nW"}, "from 1 to 200"),
        ({"roles": ["default"] * 3}, "3 roles for 2 players"),
        ({"players": 9}, "9 players: Insufficient spawn points. "),
        ({"players": 9, "engine": "lua"}, "9 players: Insufficient spawn points. "),
    ],
)
def test_a_wrong_change_is_answered_with_the_right_ones(change, message):
    with pytest.raises(EnvSetupError, match=message):
        MeltingPotEnv(**SMALL | change).reset(seed=0)


@given(
    st.lists(st.text("WAP ", max_size=6).map("W{}".format), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", " ", "\t"]),
)
def test_line_endings_and_blank_margins_do_not_change_a_map(rows, newline, margin):
    messy = newline.join([margin, *(row + margin for row in rows), margin, ""])
    assert map_rows(messy) == map_rows(rows)
    assert [row.rstrip() for row in map_rows(rows)] == [row.rstrip() for row in rows]


def test_a_map_from_a_file_is_stored_in_the_run(train, tmp_path):
    file = tmp_path / "orchard.txt"
    file.write_text(ORCHARD, encoding="utf-8-sig", newline="\r\n")
    folder = train({"env.map": str(file)}, SPEC).folder
    file.unlink()
    assert yaml.safe_load((folder / "spec.yaml").read_text())["env"]["map"] == ORCHARD
    assert train({"stop.env_steps": 240}, None, resume=folder).env_steps == 240


def stag_hunt(engine="compiled", **arguments):
    return MeltingPotEnv(
        "stag_hunt_in_the_matrix__repeated",
        map="WWWWW\nWn1nW\nW 2 W\nWWWWW",
        max_length=600,
        components={"TheMatrix": arguments | {"disallowUnreadyInteractions": False}},
        engine=engine,
    )


@pytest.mark.parametrize("engine", ["compiled", "lua"])
def test_new_payoffs_reach_both_players_also_beyond_the_stock_colours(engine):
    env, rng, rewards = stag_hunt(engine, matrix=[[70, 70], [70, 70]]), np.random.default_rng(0), []
    env.reset(seed=0)
    for _ in range(500):
        rewards += env.step({agent: rng.integers(8) for agent in env.agents})[1].values()
    assert set(np.round(rewards, 3)) == {0, 70}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"matrix": [[1, 2, 3]] * 3}, "2 rows of 2 finite numbers"),
        ({"columnPlayerMatrix": [[1, 2], [3]]}, "columnPlayerMatrix must be 2 rows"),
        ({"resultIndicatorColorIntervals": [[0, 1], [2, 9]]}, "every reward from 0 to 4"),
    ],
)
def test_payoffs_that_would_crash_in_mid_run_are_refused(arguments, message):
    with pytest.raises(EnvSetupError, match=message):
        stag_hunt(**arguments).reset(seed=0)


def test_players_keep_the_proportions_of_the_roles():
    env = MeltingPotEnv(substrate="bach_or_stravinsky_in_the_matrix__arena", players=4)
    assert sorted(env.agent_roles.values()) == ["bach_fan"] * 2 + ["stravinsky_fan"] * 2


def test_a_dry_run_shows_what_can_be_changed(cli):
    Path("orchard.yaml").write_text(yaml.safe_dump(SPEC))
    status, out, err = cli("train", "--exp", "orchard.yaml", "--dry-run")
    assert status == 0, err
    for text in ("WQAAAQW", "'W' wall", "fireZap", "regrowthProbabilities: [0.0, 0.0025"):
        assert text in out + err


def test_a_sweep_changes_a_component(train):
    key = "env.components.Edible.rewardForEating"
    low, high = train({"sweep.parameters": {key: [1, 10]}, "stop.env_steps": 80}, SPEC).runs
    assert high.return_per_capita == 10 * low.return_per_capita > 0


@pytest.mark.parametrize("engine", ["compiled", "lua"])
def test_a_lesson_changes_the_game(train, engine):
    free = {"max_length": 40, "disabled_actions": []}
    first = {"name": "still", "env": {"max_length": 10, "disabled_actions": "move"}}
    lessons = [first | {"until": {"env_steps": 160}}, {"name": "free", "env": free}]
    overrides = {"curriculum": lessons, "env.engine": engine, "stop.env_steps": 480}
    episodes = lines(train(overrides, SPEC).folder, "episodes.jsonl")
    returns = {n: [e["return_per_capita"] for e in episodes if e["length"] == n] for n in (10, 40)}
    assert len(returns[10]) >= 14
    assert not any(returns[10])
    assert sum(returns[40]) > 0


def test_a_users_config_module_trains_on_the_compiled_engine(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "short_harvest.py").write_text(OWN_CONFIG)
    env = {"config": "short_harvest", "engine": "compiled"}
    folder = train({"env": env, "python_path": [str(tmp_path)]}, SPEC).folder
    assert {each["length"] for each in lines(folder, "episodes.jsonl")} == {25}
    assert (folder / "code" / "short_harvest.py").read_text() == OWN_CONFIG


def test_a_variant_is_scored_on_the_official_scenario_and_the_reverse(train, cli):
    name = "collaborative_cooking__cramped"
    brief = ["--episodes", 1, "--max-length", 30, "--json"]
    changed = train({"env": {"substrate": name, "players": 1, "max_length": 10}}, SPEC).folder
    status, out, err = cli("evaluate", changed, "--scenario", f"{name}_2", *brief)
    assert status == 0, err
    assert json.loads(out)[0]["length"] == 30
    stock = train({"env": name}, SPEC).folder
    status, out, err = cli(
        "evaluate", stock, "--set=env.players=1", "--set=env.max_length=9", *brief
    )
    assert status == 0, err
    assert json.loads(out)[0]["length"] == 9


def test_a_lesson_of_another_game_takes_no_env():
    lessons = [{"name": "short", "env": {"max_length": 5}}]
    with pytest.raises(harness.InputError, match="only a Melting Pot lesson"):
        spec_of({"curriculum": lessons})
