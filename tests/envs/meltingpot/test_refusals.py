"""Variants that no engine can play, and those that only Lua can."""

import numpy as np
import pytest

from envs.errors import EnvSetupError
from envs.meltingpot import SUBSTRATES, MeltingPotEnv, MeltingPotVectorEnv, substrate
from envs.meltingpot.components import plain_copy
from envs.meltingpot.engines import choose_engine, make_games
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant

HARVEST, DILEMMA = "commons_harvest__open", "prisoners_dilemma_in_the_matrix__repeated"
ENDING = "StochasticIntervalEpisodeEnding"
INSIDE_ONLY = {"players": 2, "map": "WWWWWW\nWQAAQW\nWWWWWW"}


def changed(component, **arguments):
    return {"components": {component: arguments}}


@pytest.mark.parametrize("engine", ["compiled", "lua"])
@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (DILEMMA, changed("Resource", resourceClass=9), "resourceClass .* from 1 to 2.*not 9"),
        (HARVEST, changed(ENDING, probabilityTerminationPerInterval=0), "above 0 and at most 1"),
        (HARVEST, changed(ENDING, minimumFramesPerEpisode=0), "minimumFrames.* must be above 0"),
        (HARVEST, INSIDE_ONLY, "comes back at a spawn point .* none. Each 'P' in the map is one"),
        (HARVEST, changed("Edible", waitState="gone"), "waitState of apple must be among"),
        (HARVEST, changed("Edible", waitState="apple"), "a state in which it is gone"),
        (HARVEST, changed("Edible", rewardForEating=float("nan")), "cannot be nan"),
        (HARVEST, changed("DensityRegrow", radius=3), "radius of apple must be from 0 to 2"),
        (HARVEST, changed("DensityRegrow", regrowthProbabilities=[]), "cannot be empty"),
        (HARVEST, changed("Zapper", beamColor=[1, 2]), "3 or 4 numbers from 0 to 255"),
        (HARVEST, changed("Avatar", view={"left": -1}), "whole numbers from 0 to 100"),
        (HARVEST, changed("Avatar", view={"ahead": 3}), "Avatar.view has no 'ahead'"),
        (HARVEST, {"max_length": -5}, "max_length must be a whole number above 0"),
        (HARVEST, {"players": 17}, "at most 16 players, not 17"),
        ("clean_up", {"roles": ["default"] * 40}, "at most 15 players, not 40"),
        ("clean_up", changed("avatar1/Avatar", view={"left": 2}), "they share one space"),
        ("clean_up", changed("Taste", role="fisher"), "one of free, cleaner, consumer"),
        (DILEMMA, changed("GameInteractionZapper", cooldownTime=0), "READY_TO_SHOOT is divided"),
        ("coop_mining", changed("Ore", minNumMiners=3), "minNumMiners .* from 1 to 2"),
        ("collaborative_cooking__ring", changed("CookingPot", cookingTime=40), "at least 38"),
        ("paintball__king_of_the_hill", {"players": 2, "map": "WPQW"}, "the map has no hill"),
    ],
)
def test_both_engines_refuse_with_the_cause_before_play(name, changes, cause, engine):
    with pytest.raises(EnvSetupError, match=cause):
        MeltingPotEnv(name, engine=engine, **changes)


@pytest.mark.parametrize(
    ("component", "cause"),
    [
        ("RiverMonitor", "needs the component RiverMonitor on the scene"),
        ("GlobalData", "of avatar1 needs the component GlobalData on the scene"),
    ],
)
def test_a_config_that_lacks_a_component_which_another_needs_is_refused(
    monkeypatch, component, cause
):
    draw = Substrate._draw_settings

    def without(self, seed):
        settings = plain_copy(draw(self, seed)[0])
        scene = settings["simulation"]["scene"]
        scene["components"] = [c for c in scene["components"] if c["component"] != component]
        return settings, False

    monkeypatch.setattr(Substrate, "_draw_settings", without)
    with pytest.raises(EnvSetupError, match=cause):
        MeltingPotEnv("clean_up", players=2)


def test_every_published_game_passes_the_checks():
    for name in SUBSTRATES:
        assert Substrate(name, variant=Variant(max_length=5000)).max_steps == 5000


def test_a_map_needs_no_place_to_come_back_to_if_nobody_can_be_zapped():
    env = MeltingPotVectorEnv(HARVEST, 1, disabled_actions=["fireZap"], **INSIDE_ONLY)
    assert env.reset(seed=0)["RGB"].shape == (1, 2, 11, 11, 3)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("territory__rooms", changed("ResourceClaimer", beamLength=40, beamRadius=9), "beams"),
        (HARVEST, {"map": "QQPA\nWWWW", "players": 3, "max_length": 9000}, "respawns"),
    ],
)
def test_a_game_that_could_outgrow_the_compiled_engine_is_left_to_lua(name, changes, reason):
    engine, note = choose_engine(Substrate(name, variant=Variant(**changes)), "auto", True)
    assert engine == "lua"
    assert reason in note


def test_an_error_in_a_lua_callback_is_raised_and_ends_no_process(monkeypatch):
    monkeypatch.setattr(substrate, "check_settings", lambda *_: None)
    env = MeltingPotVectorEnv(HARVEST, 1, engine="lua", **INSIDE_ONLY)
    env.reset(seed=0)
    with pytest.raises(EnvSetupError, match=r"2 players: \[Grid.teleportToGroup\].*'spawnPoints'"):
        for actions in np.random.default_rng(0).integers(8, size=(900, 1, 2)):
            env.step(actions)


def test_lua_s_own_refusal_has_its_cause(monkeypatch):
    monkeypatch.setattr(substrate, "check_settings", lambda *_: None)
    env = MeltingPotEnv(HARVEST, engine="lua", **changed(ENDING, intervalLength=0))
    with pytest.raises(EnvSetupError, match=r'players: \S+ Error parsing "intervalLength": 0 is'):
        env.reset(seed=0)


@pytest.mark.parametrize("action", [1.7, float("nan"), "1", None, [1, 2], -1, 7])
def test_step_refuses_what_is_no_action(action):
    env = MeltingPotEnv("coins")
    env.reset(seed=0)
    with pytest.raises(ValueError, match="Actions run from 0 to 6, in whole numbers"):
        env.step({"player_0": 0, "player_1": action})
    env.step({"player_0": np.int8(1), "player_1": 2.0})


@pytest.mark.parametrize("engine", ["compiled", "lua"])
@pytest.mark.parametrize("actions", [[[1]], [[1, 1, 1]], [[1, 1], [1, 1]], [1, 1], [[1.5, 1]]])
def test_no_engine_is_handed_actions_of_another_shape(engine, actions):
    games = make_games(Substrate("coins"), 1, engine, True)
    games.start([0], [0])
    with pytest.raises(ValueError, match="up to 1 games of 2 players"):
        games.advance(np.array(actions))
