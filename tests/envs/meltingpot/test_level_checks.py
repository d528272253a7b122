"""Variants of chemistry, daycare and the boat race on which DeepMind's code would crash."""

import pytest

from envs.errors import EnvSetupError
from envs.meltingpot.compiled.config import NotCompilableError
from envs.meltingpot.compiled.games import CompiledGames
from tests.support.engine_parity import Case

CHEMISTRY, BOAT_RACE = "chemistry__two_metabolic_cycles", "boat_race__eight_races"


def reactions(products, priority=1, reactants=("ax",)):
    reaction = {"reactants": list(reactants), "products": products, "priority": priority}
    return {"ReactionAlgebra": {"reactions": {"Only": reaction | {"fixedSwapOrder": True}}}}


@pytest.mark.parametrize(
    ("name", "changes", "explanation"),
    [
        (CHEMISTRY, reactions(["gold"]), "Only gives gold"),
        (CHEMISTRY, reactions(["bx", "cx"]), "as many products as reactants"),
        (CHEMISTRY, reactions(["bx"], priority=2), "without a gap"),
        (CHEMISTRY, {"Cell": {"radius": 1.5}}, "Cell.radius .* a whole number"),
        (CHEMISTRY, {"Cell": {"interactionLayers": ["upperPhysical"]}}, "only molecules are on"),
        (CHEMISTRY, {"map": "~~~~~\n~~ ~~"}, "row 2 of its map has no molecule in column 3"),
        ("daycare", {"roles": ("child", "child")}, "needs a parent"),
        ("daycare", {"map": "PP~   ~"}, "none around column 5 in row 1"),
        ("daycare", {"Hunger": {"framesTillHungry": 0}}, "HUNGER is divided by it"),
        ("daycare", {"TreeType": {"probabilities": {"empty": 1}}}, "for each of empty, appleTree"),
        (BOAT_RACE, {"map": "______\n~p;:~~"}, "column 4 of row 2 has 0 oars"),
        (BOAT_RACE, {"map": "______\n~~~:q~"}, "has no left one beside it"),
        (BOAT_RACE, {"RaceManager": {"raceInitialDirection": "E"}}, "must be N or S"),
    ],
)
def test_a_game_that_would_crash_is_refused_before_either_engine(name, changes, explanation):
    with pytest.raises(EnvSetupError, match=explanation):
        Case(name, 0, "random", changes=changes).substrate()


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        (CHEMISTRY, {"Cell": {"radius": 7}}, "more than 6 cells between molecules"),
        (CHEMISTRY, reactions(["bx"] * 5, reactants=["ax"] * 5), "more than 4 molecules"),
        ("daycare", {"max_length": 20_000}, "respawns that can be waiting"),
    ],
)
def test_a_game_past_the_compiled_engines_limits_is_left_to_lua(name, changes, reason):
    keys = {key: value for key, value in changes.items() if key != "max_length"}
    case = Case(name, 0, "random", changes=keys, max_steps=changes.get("max_length"))
    with pytest.raises(NotCompilableError, match=reason):
        CompiledGames(case.substrate(), 0)
