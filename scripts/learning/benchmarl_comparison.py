"""Trains VDN and QMIX on MPE's simple_spread, here and in BenchMARL, with BenchMARL's settings.

Each side has one thread, and its greedy policy is scored on the same number of episodes.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

import harness

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "results/reference/value_mixing.json"
EPISODES = 50
AGENTS = 3
GAME = {"N": AGENTS, "max_cycles": 100, "local_ratio": 0.5}


def spec_like_benchmarls(algorithm: str, seed: int, env_steps: int) -> dict[str, Any]:
    """Return a spec with BenchMARL's defaults. Its sizes count frames, and ours agent steps."""
    return {
        "seed": seed,
        "env": {"factory": "pettingzoo.mpe.simple_spread_v3:parallel_env", "args": GAME},
        "network": {"hidden": [256, 256], "activation": "tanh"},
        "algorithm": {
            "name": algorithm,
            "learning_rate": 5e-5,
            "max_gradient_norm": 5,
            "env_steps_per_update": 6000,
            "minibatch_size": 128 * AGENTS,
            "agent_steps_per_gradient": 6 * AGENTS,
            "replay_size": 10**6,
            "warmup": 0,
            "n_step": 1,
            "exploration": {"start": 0.8, "end": 0.01, "over": env_steps // 3},
        },
        "resources": {"runners": 1, "envs_per_runner": 10},
        "evaluation": {"every_env_steps": env_steps, "episodes": EPISODES},
        "stop": {"env_steps": env_steps},
        "report": False,
    }


def ours(algorithm: str, seed: int, env_steps: int) -> float:
    """Return our greedy return."""
    with tempfile.TemporaryDirectory() as folder:
        spec = spec_like_benchmarls(algorithm, seed, env_steps)
        result = harness.run(spec, results_dir=folder, local=True, quiet=True)
        last = harness.load_results(result.folder).metrics.iloc[-1]
    return float(last["evaluation/own/focal_per_capita_return"])


def theirs(packages: str, algorithm: str, seed: int, env_steps: int) -> float:
    """Return the same for BenchMARL, which is installed in the folder `packages`."""
    arguments = [ROOT / "scripts/learning/benchmarl_peer.py", algorithm, seed, env_steps, EPISODES]
    output = subprocess.check_output(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": packages},
        stderr=subprocess.DEVNULL,
    )
    return float(output.splitlines()[-1])


def standing_still() -> float:
    """Return the same for agents that never move. The game punishes aimless moving far more."""
    game = importlib.import_module("pettingzoo.mpe.simple_spread_v3").parallel_env(**GAME)
    total = 0.0
    for seed in range(EPISODES):
        game.reset(seed=seed)
        while game.agents:
            total += sum(game.step(dict.fromkeys(game.agents, 0))[1].values())
    return total / AGENTS / EPISODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", help="the folder into which pip has installed BenchMARL")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--env-steps", type=int, default=60_000)
    flags = parser.parse_args()
    psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])
    sys.path.insert(0, flags.packages)  # For the same version of the game.
    rows: list[dict[str, Any]] = []
    record = {"standing_still": standing_still(), "rows": rows}
    for seed, algorithm in [(s, a) for s in range(flags.seeds) for a in ("vdn", "qmix")]:
        work = algorithm, seed, flags.env_steps
        row = dict(zip(["algorithm", "seed", "env_steps"], work, strict=True))
        rows.append(row | {"ours": ours(*work), "benchmarl": theirs(flags.packages, *work)})
        print(rows[-1], flush=True)
        OUT.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
