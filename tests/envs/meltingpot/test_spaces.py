"""Observation spaces follow a changed view, another size of sprite, and a config's own names."""

import sys

import numpy as np
import pytest

import harness
from envs.errors import EnvSetupError
from envs.meltingpot import SUBSTRATES, MeltingPotEnv
from envs.meltingpot.names import PERMITTED_OBSERVATIONS
from envs.meltingpot.substrate import Substrate
from tests.support import plan_of, same_arrays, weights

GAME = "commons_harvest__open"
WIDE = {"Avatar": {"view": {"left": 7, "right": 6, "forward": 11, "backward": 3}}}
SPEC = {
    "name": "spaces",
    "env": {"substrate": GAME, "players": 2, "max_length": 20, "components": WIDE},
    "network": {"hidden": [8]},
    "algorithm": {"env_steps_per_update": 40},
    "resources": {"runners": 1, "envs_per_runner": 1},
    "stop": {"env_steps": 80},
    "report": False,
}
OWN_GAME = """
from meltingpot.configs.substrates import clean_up as stock


def get_config():
    config = stock.get_config()
    config.individual_observation_names = [*config.individual_observation_names, "CLEANED"]
    return config


def build(roles, config):
    settings = stock.build(roles, config)
    settings["spriteSize"] = {side}
    metric = dict(name="CLEANED", type="Doubles", shape=[], component="Cleaner", variable={name!r})
    reporter = dict(component="AvatarMetricReporter", kwargs=dict(metrics=[metric]))
    for each in settings["simulation"]["gameObjects"]:
        each["components"].append(reporter)
    return settings
"""
DRAWN_VIEW = """
import random
from meltingpot.configs.substrates import commons_harvest__open as stock

get_config = stock.get_config


def build(roles, config):
    settings, reach = stock.build(roles, config), random.randrange(99)
    for each in settings["simulation"]["gameObjects"]:
        for part in each["components"]:
            part.get("kwargs", {{}}).get("view", {{}}).update({drawn})
    return settings
"""


@pytest.fixture
def own_game(tmp_path, monkeypatch):
    """Return a function that writes a config module, and returns its name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(side=8, name="player_cleaned"):
        (tmp_path / "own_river.py").write_text(OWN_GAME.format(side=side, name=name))
        return "own_river"

    yield write
    sys.modules.pop("own_river", None)


def first_view(env):
    seen = env.reset(seed=0)[0]["player_0"]
    assert env.observation_spaces["player_0"].contains(seen)
    return seen["RGB"]


def test_the_published_games_show_what_their_scenarios_permit_in_their_own_shapes():
    for name in SUBSTRATES:
        game = Substrate(name, downsample=False)
        offered = {"COLLECTIVE_REWARD", *game.official_names[0]}
        assert set(game.observation_space) == offered & set(PERMITTED_OBSERVATIONS)
        for key in game.official_names[0]:
            assert game.shape_of(key) == game._config.timestep_spec.observation[key].shape


@pytest.mark.parametrize("downsample", [True, False])
@pytest.mark.parametrize(
    ("view", "cells", "engine"),
    [
        (WIDE["Avatar"]["view"], (15, 14), "compiled"),
        (dict.fromkeys(["left", "right", "forward", "backward"], 0), (1, 1), "compiled"),
        ({"forward": 5, "backward": 5, "centered": True}, (11, 11), "compiled"),
        ({"centered": True}, (19, 19), "lua"),
    ],
)
def test_the_space_follows_the_view_on_both_engines(view, cells, engine, downsample):
    settings = {"components": {"Avatar": {"view": view}}, "downsample": downsample}
    chosen, lua = (MeltingPotEnv(GAME, engine=each, **settings) for each in ("auto", "lua"))
    assert chosen.engine == engine
    side = 1 if downsample else 8
    assert first_view(chosen).shape == (side * cells[0], side * cells[1], 3)
    assert np.array_equal(first_view(chosen), first_view(lua))


@pytest.mark.parametrize("side", [1, 5, 16])
def test_a_cell_of_any_size_is_downsampled_to_its_mean(own_game, side):
    full, small = (MeltingPotEnv(config=own_game(side), downsample=each) for each in (False, True))
    means = first_view(full).reshape(11, side, 11, side, 3).mean(axis=(1, 3))
    assert np.array_equal(first_view(small), np.rint(means))
    assert small.state_space.contains(small.state())
    assert small.render().shape == (21 * side, 30 * side, 3)


@pytest.mark.parametrize("engine", ["compiled", "lua"])
def test_an_inventory_has_as_many_numbers_as_there_are_grades(engine):
    env = MeltingPotEnv(
        "gift_refinements", components={"Inventory": {"numTokenTypes": 2}}, engine=engine
    )
    first_view(env)
    assert env.observation_spaces["player_0"]["INVENTORY"].shape == (2,)


def test_a_policy_sees_a_config_s_own_observation(own_game):
    river = "WWWWWW\nWFFFFW\nWFPPFW\nWFFFFW\nWWWWWW"
    env = MeltingPotEnv(config=own_game(), players=2, map=river)
    env.reset(seed=0)
    seen, *_, infos = env.step(dict.fromkeys(env.agents, 8))
    assert set(seen["player_0"]) == {"RGB", "READY_TO_SHOOT", "COLLECTIVE_REWARD", "CLEANED"}
    assert seen["player_0"]["CLEANED"] == [infos["player_0"]["events"]["player_cleaned"]]
    fewer = MeltingPotEnv(config="own_river", observations=["permitted"])
    assert fewer.observation_spaces == MeltingPotEnv("clean_up").observation_spaces


@pytest.mark.parametrize(
    ("drawn", "message"),
    [
        ('{"left": reach}', "other shapes in some episodes"),
        ('{"left": reach, "right": 99 - reach}', "its view changes between episodes"),
    ],
)
def test_a_view_that_is_drawn_for_each_episode_is_not_misread(own_game, tmp_path, drawn, message):
    name = own_game()
    (tmp_path / f"{name}.py").write_text(DRAWN_VIEW.format(drawn=drawn))
    with pytest.raises(EnvSetupError, match=message):
        MeltingPotEnv(config=name, engine="compiled")


def test_an_observation_that_lua_cannot_give_is_refused(own_game):
    with pytest.raises(EnvSetupError, match=r"the observation \d\.CLEANED is a nil"):
        MeltingPotEnv(config=own_game(name="no_such_variable")).reset(seed=0)


@pytest.mark.parametrize(
    "overrides", [{}, {"env.downsample": False, "network": {"kind": "deepmind"}}]
)
def test_a_changed_view_trains_and_is_played_and_exported(train, cli, overrides):
    folder = train(overrides, SPEC).folder
    if not overrides:
        assert same_arrays(weights(folder), weights(train({"env.engine": "lua"}, SPEC).folder))
    for command in (["evaluate", folder, "--episodes", 1, "--video"], ["export", folder]):
        status, _, err = cli(*command)
        assert status == 0, err


def test_a_policy_is_not_given_views_of_another_size(train, cli):
    folder = train({}, SPEC).folder
    narrow = "--set=env.components.Avatar.view.left=2"
    for flag, cause in ((f"--scenario={GAME}_0", "other observations"), (narrow, "spaces of")):
        status, out, err = cli("evaluate", folder, flag)
        assert status == 2
        assert cause in out + err
    lessons = [
        {"name": "a", "until": {"env_steps": 40}},
        {"name": "b", "env": {"components": WIDE}},
    ]
    with pytest.raises(harness.InputError, match="changes what the players observe"):
        plan_of({"env": GAME, "curriculum": lessons})
    with pytest.raises(harness.InputError, match="bots need RGB"):
        plan_of({"env": {"scenario": f"{GAME}_0", "components": WIDE}})
