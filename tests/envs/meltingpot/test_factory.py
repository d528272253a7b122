"""The machines of factory_commons, which Melting Pot 2.4.1's own Lua code cannot run."""

import numpy as np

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
