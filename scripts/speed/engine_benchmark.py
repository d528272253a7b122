"""Measures the compiled engine against the Lua engine on one core, in CPU time.

Each plays at random through `MeltingPotVectorEnv`, with every player's observations and with the
starts of episodes. Each gets the number of games with which it is fastest.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np

from envs.meltingpot import COMPILED_SUBSTRATES, MeltingPotVectorEnv

OUT = Path(__file__).resolve().parents[2] / "results/reference/engine_speed.json"
GAMES = {"compiled": 32, "lua": 1}


def microseconds(env: MeltingPotVectorEnv, seed: int) -> float:
    """Return the time of an env step, from a reset until the games have ended once on average."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(env.action_space.n, size=(1000, env.games, env.players))
    steps = ended = 0
    start = time.process_time()
    env.reset(seed)
    while ended < env.games:
        step = env.step(actions[steps % len(actions)])
        ended += int(np.sum(step.terminated | step.truncated))
        steps += 1
    seconds = time.process_time() - start
    # The last episodes were only started, so one reset for each game is taken off again.
    start = time.process_time()
    env.reset(seed)
    return 1e6 * (seconds - (time.process_time() - start)) / (steps * env.games)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--substrates", nargs="+", choices=COMPILED_SUBSTRATES, metavar="NAME")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=OUT)
    flags = parser.parse_args()
    record = json.loads(flags.out.read_text()) if flags.out.exists() else {}
    for name in flags.substrates or COMPILED_SUBSTRATES:
        envs = [MeltingPotVectorEnv(name, games, engine=engine) for engine, games in GAMES.items()]
        for env in envs:
            env.reset(0)  # This loads the engine.
        pairs = [[microseconds(env, seed) for env in envs] for seed in range(flags.pairs)]
        medians = [round(statistics.median(times), 1) for times in zip(*pairs, strict=True)]
        ratio = round(statistics.median(lua / compiled for compiled, lua in pairs), 1)
        record[name] = {"microseconds": dict(zip(GAMES, medians, strict=True)), "ratio": ratio}
        print(name, record[name], flush=True)
        flags.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
