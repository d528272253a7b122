"""Measures the game engine alone on two cores, which bounds the speed of training."""

import multiprocessing
import time

import numpy as np

from envs.meltingpot.engine import Engine
from envs.meltingpot.substrate import Substrate

CORES = 2
EPISODES = 16


def floor(name: str) -> float:
    """Return env steps a second, over whole episodes of random play without observations."""
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        return round(sum(pool.starmap(_rate, [(name, core) for core in range(CORES)], 1)), 1)


def _rate(name: str, core: int) -> float:
    substrate = Substrate(name)
    rng = np.random.default_rng(core)
    substrate.engine_settings(seed=0)  # They are worked out once, at start-up.
    size = substrate.max_steps, len(substrate.agents)
    actions = rng.integers(len(substrate.action_set), size=size).tolist()
    env_steps = 0
    start = time.perf_counter()
    for episode in range(EPISODES):
        engine = Engine(substrate, seed=1 + core * EPISODES + episode, deterministic=True)
        for each in actions:
            env_steps += 1
            if not engine.advance(each):
                break
        del engine
    return env_steps / (time.perf_counter() - start)
