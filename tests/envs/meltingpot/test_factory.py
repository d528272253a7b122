"""The machines of factory_commons, which Melting Pot 2.4.1's own Lua code cannot run."""

import numpy as np
import pytest

from envs.meltingpot.engines import make_games
from envs.meltingpot.lua_engine import LuaGames
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant

NAME = "factory_commons__either_or"
MOVE_TURN_OR_GRASP = [1, 2, 3, 4, 5, 6, 8]


def total_reward(rows, steps):
    games = LuaGames(Substrate(NAME, variant=Variant(map=rows, max_length=steps)), 1, True)
    games.start([0], [1])
    rng, total = np.random.default_rng(0), 0
    while games.is_running[0]:
        games.advance(rng.choice(MOVE_TURN_OR_GRASP, size=games.rewards.shape))
        total += games.rewards.sum()
    assert games.steps[0] == steps
    return total


def test_a_cube_in_a_hopper_makes_apples_on_the_lua_engine():
    rows = ["_______", "!  lt |", "! CO# |", "! CCz |", "!   x |", "!     |", "_______"]
    assert total_reward(rows, 1000) >= 2


def test_an_avatar_may_face_the_edge_of_the_map():
    assert total_reward(["z   z"], 50) == 0


@pytest.mark.system
@pytest.mark.parametrize("engine", ["lua", "compiled"])
@pytest.mark.parametrize(("sign", "belt", "returns_cube"), [("t", "#", False), ("s", "j", True)])
def test_the_events_tell_the_two_machines_apart(engine, sign, belt, returns_cube):
    rows = ["_______", f"!  l{sign} |", f"! CO{belt} |", "! CCz |", "!   x |", "!     |", "_______"]
    substrate = Substrate(NAME, variant=Variant(map=rows, max_length=1500))
    games = make_games(substrate, 1, engine, True)
    games.start([0], [1])
    rng, counts, rewards = np.random.default_rng(0), 0, 0
    while games.is_running[0]:
        games.advance(rng.choice(MOVE_TURN_OR_GRASP, size=games.rewards.shape))
        counts, rewards = counts + games.event_counts[0].astype(int), rewards + games.rewards[0]
    found = dict(zip(substrate.event_names, counts.T, strict=True))
    assert found["edible_consumed"].tolist() == rewards.tolist()
    assert (found["picked_up"] >= found["dropped_into_hopper"]).all()
    assert found["dropped_into_hopper"].sum() > 0
    # The map has three cubes.
    assert found["cube_used_up"].sum() in ([0] if returns_cube else [1, 2, 3])
