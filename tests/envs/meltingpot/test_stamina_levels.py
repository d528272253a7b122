"""Variants of predator_prey, fruit_market and factory_commons that Lua could not play."""

import pytest

from envs.errors import EnvSetupError
from envs.meltingpot.lua_engine import LuaGames
from tests.support.engine_parity import Case

HUNT, MARKET = "predator_prey__open", "fruit_market__concentric_rivers"
FACTORY = "factory_commons__either_or"


@pytest.mark.parametrize("name", [HUNT, "predator_prey__random_forest", MARKET, FACTORY])
def test_deepminds_own_settings_pass_the_checks(name):
    assert Case(name, 0, "random", max_steps=10).substrate().max_steps == 10


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (HUNT, {"Stamina": {"maxStamina": 19, "amountRed": 2}}, "from 1 to 18, as the bars"),
        (HUNT, {"Stamina": {"amountRed": 0}}, "must be 17, which is 1 less than the sum"),
        (HUNT, {"Role": {"isPredator": False}}, "Choose predators and prey with env.roles"),
        (HUNT, {"Inventory": {"playerIndex": 4}}, "each prey has one"),
        (HUNT, {"AppleEdible": {"waitState": "apple"}}, "a state in which it is gone"),
        (MARKET, {"TraversalCost": {"staminaPenaltyAmount": 0.5}}, "whole points of stamina"),
        (MARKET, {"FruitType": {"probabilities": {"apple": 0.5}}}, "sum is exactly 1"),
        (MARKET, {"FruitType": {"probabilities": {"pear": 1}}}, "chances of apple, banana"),
        (MARKET, {"Inventory": {"itemTypes": ["apple"]}}, "must be apple and banana"),
        (FACTORY, {"map": "   lt c\n   Oj  z"}, "row 1 and column 5 is within 2 cells"),
        (FACTORY, {"map": "c  ls z\n   Oj z"}, "finds no spare Apple"),
        (FACTORY, {"map": "   ls z\n   Oj z"}, "finds no spare BlueCube"),
    ],
)
def test_a_game_that_would_crash_is_refused(name, changes, message):
    with pytest.raises(EnvSetupError, match=message):
        Case(name, 0, "random", changes=changes).substrate()


@pytest.mark.parametrize(
    ("changes", "shape"),
    [({"Trading": {"radius": 2}}, (26,)), ({"AllOffersObserver": {"flatten": False}}, (51, 2))],
)
def test_the_space_of_offers_follows_the_markets_components(changes, shape):
    changes = {"players": 2, "map": "P~P", **changes}
    substrate = Case(MARKET, 0, "random", changes=changes).substrate()
    games = LuaGames(substrate, 1, deterministic=True)
    games.start([0], [0])
    assert substrate.observation_space["OFFERS"].shape == shape
    assert games.official_observations(0, [0])[0]["OFFERS"].shape == shape
