"""What the parity of whole episodes does not show of hidden agenda and externality mushrooms."""

import subprocess
import sys

import pytest

from envs.errors import EnvSetupError
from envs.meltingpot.engines import choose_engine
from tests.support.engine_parity import BLUE, QUICK_ROUNDS, RED, Case, compare

AGENDA, MUSHROOMS = "hidden_agenda", "externality_mushrooms__dense"


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (AGENDA, {"players": 4}, "no player is an impostor"),
        (AGENDA, {"players": 6}, "num_players of scene must be a whole number from 6"),
        (AGENDA, {"roles": ("impostor", "crewmate"), "Progress": {"num_players": 3}}, "from 4"),
        (AGENDA, {"map": "*****D"}, "group votingSpawnPoints.* Each 'V'"),
        (AGENDA, {"map": "*****V"}, "group teleportSpawnPoints.* Each 'D'"),
        (AGENDA, {"Progress": {"potential_pseudorewards": True}}, "fails at the end"),
        (AGENDA, {"Progress": {"voting_params": {"type": "deliberation"}}}, "votingPhaseCooldown"),
        (AGENDA, {"Tagger": {"removeHitPlayer": "teleport"}}, "freeze or remove"),
        (AGENDA, {"Inventory": {"max_gems": 0}}, "INVENTORY is divided"),
        (MUSHROOMS, {"MushroomEating": {"totalReward": {RED: 1}}}, "each of liveStates"),
        (
            MUSHROOMS,
            {"MushroomEating": {"destroyOnEating": {RED: {"typeToDestroy": BLUE}}}},
            "percentToDestroy",
        ),
        (MUSHROOMS, {"Perishable": {"delayPerState": {"red": 5}}}, "that object's states"),
    ],
)
def test_a_game_that_lua_would_fail_on_is_refused(name, changes, cause):
    with pytest.raises(EnvSetupError, match=cause):
        Case(name, 0, "random", changes=changes).substrate()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"map": "*****VVDDDDD"}, "can be waiting"),
        (
            {
                "Progress": {"voting_params": {"type": "continuous", "votingDelay": 5}},
                "Voting": {"votingMethod": "continuous"},
            },
            "the method 'continuous'",
        ),
    ],
)
def test_lua_plays_other_ways_of_voting_and_a_room_that_is_too_small(changes, reason):
    engine, note = choose_engine(
        Case(AGENDA, 0, "random", changes=changes, max_steps=9000).substrate(), "auto", True
    )
    assert engine == "lua"
    assert reason in note


@pytest.mark.system
def test_the_table_of_votes_grows_with_the_players():
    roles = ("impostor", "crewmate", "crewmate", "crewmate") * 2
    changes = {"Progress": {"num_players": 8, "voting_params": QUICK_ROUNDS}}
    case = Case(AGENDA, 1, "random", roles, changes, max_steps=300)
    assert case.substrate().observation_space["VOTING"].shape == (8, 10)
    assert len(compare(case).actions) > 40  # One round of voting, at least.


@pytest.mark.system
def test_hidden_agenda_prints_nothing_on_the_lua_engine():
    program = (
        f"import envs.meltingpot as m; m.MeltingPotVectorEnv('{AGENDA}', 1, engine='lua').reset(0)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b""
