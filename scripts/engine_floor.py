"""The most that two cores could train at: our engine's resets and steps, with nothing else."""

import multiprocessing
import time

import numpy as np

from envs.meltingpot.engine import Engine
from envs.meltingpot.substrate import Substrate

CORES = 2
EPISODES = 16


def floor(name: str) -> float:
    """Env steps a second, over whole episodes of random play in which nothing is observed."""
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        return round(sum(pool.starmap(_rate, [(name, core) for core in range(CORES)], 1)), 1)


def _rate(name: str, core: int) -> float:
    substrate, rng = Substrate(name), np.random.default_rng(core)
    substrate.engine_settings(seed=0)  # They are worked out once, at start-up.
    size = substrate.max_steps, len(substrate.agents)
    actions = rng.integers(len(substrate.action_set), size=size).tolist()
    start, env_steps = time.perf_counter(), 0
    for episode in range(EPISODES):
        engine = Engine(substrate, seed=1 + core * EPISODES + episode, deterministic=True)
        for each in actions:
            env_steps += 1
            if not engine.advance(each):
                break
        del engine
    return env_steps / (time.perf_counter() - start)
