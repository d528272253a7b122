"""Whole episodes, side by side with DeepMind's `substrate.build`."""

import functools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import harness
from envs.meltingpot import (
    SUBSTRATES,
    MeltingPotEnv,
    engines,
    forks,
    imports,
    lua_engine,
    pixels,
    shortcuts,
)
from envs.meltingpot.events import count_events
from envs.meltingpot.games import env_seed
from envs.meltingpot.names import PERMITTED_OBSERVATIONS
from tests.support import stored_episodes

pytestmark = pytest.mark.system

SAMPLE = (
    "clean_up",
    "coins",
    "collaborative_cooking__cramped",
    "chicken_in_the_matrix__repeated",
    "territory__inside_out",
)
ORDERED_PAIRS = lua_engine.LEVEL.with_name("ordered_pairs.lua")


def pytest_generate_tests(metafunc):
    """Test a sample of the substrates, or all of them under `--all-substrates`."""
    if "name" in metafunc.fixturenames:
        metafunc.parametrize(
            "name", SUBSTRATES if metafunc.config.option.all_substrates else SAMPLE
        )


@pytest.fixture
def official(monkeypatch):
    """Return a function that builds DeepMind's substrate with a seed and our ordered `pairs`."""
    imports.import_dmlab2d()
    from meltingpot import substrate
    from meltingpot.utils.substrates import builder

    locate = builder.locate_and_overwrite_level_directory
    build = builder.builder

    def locate_ordered_level(settings):
        locate(settings)
        settings.testLevelFolder = str(Path(settings.levelDirectory, settings.levelName))
        settings.testOrderedPairs = str(ORDERED_PAIRS)
        settings.levelName = str(Path(__file__).with_name("ordered_level.lua"))

    def official(name, seed):
        monkeypatch.setattr(builder, "locate_and_overwrite_level_directory", locate_ordered_level)
        monkeypatch.setattr(builder, "builder", functools.partial(build, env_seed=seed))
        random.seed(seed)  # coins draws its map from here
        return substrate.build(name, roles=substrate.get_config(name).default_player_roles)

    return official


def comparable(events):
    """Return events as plain values, with sorted fields, because the engine's order varies."""
    return [
        (
            name,
            sorted(repr(np.asarray(field).tolist()) for field in fields),
            count_events([(name, fields)]),
        )
        for name, fields in events
    ]


def compare(name, official, engine="lua"):
    """Play one random episode in both, check that each step is equal, and return the length."""
    ours = MeltingPotEnv(substrate=name, downsample=False, engine=engine)
    small = MeltingPotEnv(substrate=name, observations=["RGB"], engine=engine)
    observations, _ = ours.reset(seed=7)
    small_views, _ = small.reset(seed=7)
    rng = np.random.default_rng(0)
    ended = cut = {"__all__": False}
    rewards = None
    with official(name, ours.episode_seed) as theirs:
        step = theirs.reset()
        steps = 0
        while True:
            for agent, expected in zip(ours.agents, step.observation, strict=True):
                assert observations[agent].keys() == expected.keys() & set(PERMITTED_OBSERVATIONS)
                for key, seen in observations[agent].items():
                    wanted = np.asarray(expected[key], seen.dtype).reshape(seen.shape)
                    assert np.array_equal(seen, wanted), f"{key} of {agent} differs at step {steps}"
            means = pixels.downsample(np.array([seen["RGB"] for seen in step.observation]))
            assert np.array_equal([seen["RGB"] for seen in small_views.values()], means)
            if steps % 50 == 0:
                assert np.array_equal(ours.render(), step.observation[0]["WORLD.RGB"])
            if rewards is not None:
                assert list(rewards.values()) == list(map(float, step.reward)), "rewards differ"
            # The factory's events are all our own.
            logged = [] if name.startswith("factory") else ours.events()
            assert comparable(logged) == comparable(theirs.events()), (
                f"events differ at step {steps}"
            )
            counted = set().union(*count_events(ours.events()).values())
            assert counted <= set(ours.event_names)
            assert (ended["__all__"] or cut["__all__"]) == step.last(), "endings differ"
            if step.last():
                return steps
            actions = rng.integers(ours.action_spaces["player_0"].n, size=len(ours.agents))
            chosen = dict(zip(ours.agents, actions, strict=True))
            observations, rewards, ended, cut, _ = ours.step(chosen)
            small_views = small.step(chosen)[0]
            step = theirs.step(actions)
            steps += 1


def test_a_whole_episode_is_the_official_one(name, official):
    assert compare(name, official) > 50


def test_a_whole_episode_on_the_compiled_engine_is_the_official_one(official):
    assert compare("commons_harvest__open", official, "compiled") > 50


def test_a_changed_melting_pot_is_played_without_shortcuts(official, monkeypatch, caplog):
    monkeypatch.setattr(forks.Package, "has_stock_rules", property(lambda _: False))
    monkeypatch.setattr(shortcuts, "are_safe", shortcuts.are_safe.__wrapped__)
    engines._log_once.cache_clear()  # Another test may have had the same note.
    assert compare("coins", official, "auto") > 50
    assert "coins runs on the slower Lua engine" in caplog.text
    assert "not those of version 2.4.1" in caplog.text


def test_the_pinned_melting_pot_gets_the_shortcuts():
    env = MeltingPotEnv(substrate="coins", engine="lua")
    env.reset(seed=0)
    assert "ALL.SMALL_RGB" in env._games.episodes[0]._lab.observation_names()


def test_a_planted_change_is_caught(official, monkeypatch, tmp_path):
    shutil.copytree(lua_engine.LEVEL.parent, tmp_path, dirs_exist_ok=True)
    source = lua_engine.LEVEL.read_text()
    planted = """
  for key in next, settings do
    if key:find('dirtSpawnProbability') then settings[key] = '0.45' end
  end
"""
    (tmp_path / "level.lua").write_text(
        source.replace("  local level =", planted + "  local level =")
    )
    monkeypatch.setattr(lua_engine, "LEVEL", tmp_path / "level.lua")
    with pytest.raises(AssertionError, match=r"differs? at step [1-9]"):
        compare("clean_up", official)


def test_our_lists_of_names_are_deepminds(official):
    from meltingpot import scenario, substrate

    assert set(SUBSTRATES) == set(substrate.SUBSTRATES)
    assert set(PERMITTED_OBSERVATIONS) == set(scenario.PERMITTED_OBSERVATIONS)


def test_the_official_evaluation_gives_a_saved_policy_the_returns_that_ours_does(
    official, train, cli
):
    from meltingpot.utils.evaluation.evaluation import evaluate_population

    game = "commons_harvest__open"
    spec = {"name": "a", "env": game, "stop": {"env_steps": 8000}, "report": False}
    run = train({"network": {"kind": "lstm", "previous_action": True}}, spec).folder
    assert cli("evaluate", run, "--greedy", "--episodes", 1)[0] == 0
    (ours,) = stored_episodes(run)
    official(game, env_seed(ours["seed"])).close()  # Later builds have that seed too.
    theirs = evaluate_population(*harness.load_population(run, greedy=True), game, num_episodes=1)
    returns = [agent["return"] for agent in ours["agents"].values()]
    assert theirs["focal_player_returns"][0].tolist() == returns
    assert sum(returns) > 0
