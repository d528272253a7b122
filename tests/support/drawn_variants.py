"""Draws variants of the compiled levels, and holds the two engines to the same answer on each.

A variant has a small, crowded map, so that its rules come into play within a short episode.
"""

import copy
import multiprocessing
import os
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numba
import numpy as np

from envs.errors import EnvSetupError
from envs.meltingpot import COMPILED_SUBSTRATES
from envs.meltingpot.checks.placed import Placed
from envs.meltingpot.compiled.config import NotCompilableError
from envs.meltingpot.compiled.games import CompiledGames
from envs.meltingpot.lua_engine import LuaGames
from envs.meltingpot.settings.declarations import Declaration
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant
from tests.support.engine_parity import LANES, Case, compare

STEPS = 150
# Any other outcome is the text of a fault.
RIGHT = EQUAL, REFUSED, LUA_PLAYS = "equal", "both refuse", "only Lua plays"

_NUMBERS = (0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 9, 30, -1, -2, 0.5, 1.5, 0.01, 0.99, 40_000, 1e10)
_WIDTH, _HEIGHT = 7, 5
# The boat race has six players, and hardly any drawn map would hold a whole boat.
_BOAT_RACE = "boat_race"
_SHORT_RACES = {"raceStartTime": 12, "semaphoreTimer": 2, "raceDuration": 100}


def substrates_by_level():
    """Return the names of the compiled substrates, by their level."""
    levels = {}
    for name in COMPILED_SUBSTRATES:
        levels.setdefault(Substrate(name).level_name, []).append(name)
    return levels


def draw_case(names, seed):
    """Return a variant of one of these substrates, with up to three arguments changed."""
    rng = random.Random(f"{names[0]} {seed}")
    stock = Substrate(rng.choice(names))
    is_fixed = len(stock.agents) == 2 or stock.name == "hidden_agenda"
    players = len(stock.agents) if is_fixed else rng.choice([2, 4, 4, 6])
    players = len(stock.agents) if stock.level_name == _BOAT_RACE else players
    changes = {"players": players}
    game = Substrate(stock.name, Variant(players=players).roles(stock.roles))
    placed = Placed(game.settings(seed=0), game.action_set)
    if stock.level_name == _BOAT_RACE:
        changes |= {"map": _redraw_some(rng, LANES), "RaceManager": dict(_SHORT_RACES)}
    elif rng.random() < 0.9:
        changes["map"] = _draw_map(rng, game, placed)
    arguments = _arguments(game, placed)
    for _ in range(rng.choice([1, 1, 2, 3])):
        part, key, value, declaration = rng.choice(arguments)
        texts = [*part.states, *(v for _, k, v, _ in arguments if k == key and type(v) is str)]
        owner = f"{part.owner}/" if rng.random() < 0.15 else ""
        drawn = _draw_value(rng, value, declaration, texts)
        changes.setdefault(owner + part.component, {})[key] = drawn
    return Case(stock.name, seed, "persistent", changes=changes, max_steps=STEPS)


def _arguments(game, placed):
    """Return (a component's part, an argument, its value, its declaration), numbers most often."""
    found = {}
    for part in placed.parts:
        declared = game.declarations.get(part.component, {})
        known = {key: each.example for key, each in declared.items()} | dict(part.arguments)
        for key, value in known.items():
            if key != "name" and value is not None:
                entry = part, key, value, declared.get(key, Declaration())
                found.setdefault((part.component, key), entry)
    return [e for e in found.values() for _ in range(4 if isinstance(e[2], int | float) else 1)]


def _draw_value(rng, value, declaration, texts):
    """Return another value of the same type. One part of a list or a mapping is changed."""
    if isinstance(value, bool):
        return rng.random() < 0.5
    if isinstance(value, int | float):
        limits = [edge + step for _, edge in declaration.bounds for step in (0, 0, -0.5, 0.5)]
        return rng.choice([*_NUMBERS, *limits, value + 1, value - 1, 2 * value])
    if isinstance(value, str):
        return rng.choice([*declaration.choices * 8, *texts, "other"])
    if not value:
        return value
    changed = copy.deepcopy(dict(value) if hasattr(value, "items") else list(value))
    key = rng.choice(list(changed) if isinstance(changed, dict) else range(len(changed)))
    if (roll := rng.random()) < 0.2:
        del changed[key]
    elif roll < 0.3 and isinstance(changed, list):
        changed.append(changed[key])
    else:
        changed[key] = _draw_value(rng, changed[key], Declaration(), texts)
    return changed


def _draw_map(rng, game, placed):
    """Return a map of the substrate's characters. It may lack any of them, also spawn points."""
    counts = Counter(game.settings(seed=0)["simulation"]["map"].replace("\n", ""))
    kinds = [each for each in sorted(counts) if rng.random() < 0.95]
    cells = [*kinds, *rng.choices(kinds, [counts[each] for each in kinds], k=_WIDTH * _HEIGHT)]
    points = []
    for avatar in placed.named("Avatar"):
        points += placed.characters_for(avatar["spawnGroup"])[:1]
    cells = [*points, *cells][: _WIDTH * _HEIGHT]
    rng.shuffle(cells)
    edge = rng.choice([points[0], *(each for each in kinds if each in "W#=")])
    rows = ["".join(cells[row * _WIDTH :][:_WIDTH]) for row in range(_HEIGHT)]
    return "\n".join(f"{edge}{row}" for row in rows)


def _redraw_some(rng, text):
    """Return a map in which a few cells have the character of another one."""
    cells = list(text)
    places = [place for place, character in enumerate(cells) if character != "\n"]
    for place in rng.sample(places, rng.choice([0, 2, 6])):
        cells[place] = text[rng.choice(places)]
    return "".join(cells)


def outcome(case):
    """Return what the engines make of a case: one of the right outcomes, or else the fault."""
    try:
        substrate = case.substrate()
    except EnvSetupError:
        return REFUSED
    try:
        try:
            CompiledGames(substrate, 0)
        except NotCompilableError:
            _play_on_lua(substrate, case.seed)
            return LUA_PLAYS
        compare(case)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(' of Case(')[0]}"
    return EQUAL


def _play_on_lua(substrate, seed):
    games, rng = LuaGames(substrate, 1, deterministic=True), np.random.default_rng(seed)
    games.start([0], [seed])
    while games.is_running[0]:
        games.advance(rng.integers(len(substrate.action_set), size=games.rewards.shape))
        for name, values in games.observations(slice(1)).items():
            assert substrate.observation_space[name].contains(values[0, 0]), f"{name} is outside"


def bounds_checked_pool(processes):
    """Return a pool in whose processes compiled code checks every index, and compiles quickly."""
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, NUMBA_BOUNDSCHECK="1", NUMBA_OPT="0"):
        # A process starts for each task that finds none idle, and none has started by then.
        started = [pool.submit(_checks_bounds) for _ in range(processes)]
    assert all(each.result() for each in started)
    return pool


def _checks_bounds():
    return bool(numba.config.BOUNDSCHECK)


def play_drawn(names, seeds):
    """Return each drawn case with its `outcome`."""
    assert _checks_bounds()
    cases = [draw_case(names, seed) for seed in seeds]
    return [(case, outcome(case)) for case in cases]
