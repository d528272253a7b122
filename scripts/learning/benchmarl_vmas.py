"""Trains IPPO and MAPPO on two tasks of VMAS, here and in BenchMARL, with BenchMARL's settings.

A piece is one run of one library, on one core. Each is stored when it ends, and the same command
goes on with those that are left. BenchMARL's checkpoints lack its optimiser, so no run is split.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import harness

ROOT = Path(__file__).resolve().parents[2]
EPISODES = 200
ALGORITHMS = {"ippo": "ppo", "mappo": "mappo"}
# BenchMARL's arguments for each, where they differ from VMAS's defaults.
TASKS: dict[str, dict[str, int]] = {"navigation": {"n_agents": 3}, "balance": {"n_agents": 4}}
# Both sides get these sizes, in env steps. BenchMARL's default of ten games leaves VMAS slow.
GAMES, UPDATE, MINIBATCH = 600, 60_000, 4096


def spec_like_benchmarls(task: str, algorithm: str, seed: int, env_steps: int) -> dict[str, Any]:
    """Return a spec with BenchMARL's network and hyperparameters."""
    args = {"scenario": task, "max_steps": 100, **TASKS[task]}
    return {
        "seed": seed,
        "env": {"factory": "vmas:make_env", "args": args},
        "network": {"hidden": [256, 256], "activation": "tanh", "shared_trunk": False},
        "algorithm": {
            "name": ALGORITHMS[algorithm],
            "learning_rate": 5e-5,
            "max_gradient_norm": 5,
            "gamma": 0.99,
            "gae_lambda": 0.9,
            "entropy": 0,
            "value_weight": 1,
            "epochs": 45,
            "env_steps_per_update": UPDATE,
            "minibatch_size": MINIBATCH * TASKS[task]["n_agents"],
        },
        "resources": {"envs_per_runner": GAMES, "learners": 1, "threads": 1},
        "stop": {"env_steps": env_steps},
        "report": False,
    }


def ours(task: str, algorithm: str, seed: int, env_steps: int) -> dict[str, float]:
    """Return our greedy return, and the CPU time that training took."""
    with tempfile.TemporaryDirectory() as folder:
        spec, began = spec_like_benchmarls(task, algorithm, seed, env_steps), time.process_time()
        run = harness.run(spec, results_dir=folder, local=True, quiet=True).folder
        seconds = time.process_time() - began
        flags = [f"--episodes={EPISODES}", "--greedy", "--json", "--num-workers=0"]
        (scores,) = json.loads(output_of("-m", "harness.evaluate", run, *flags))
    return {"return": scores["focal_per_capita_return"], "cpu_seconds": seconds}


def theirs(task: str, algorithm: str, seed: int, env_steps: int) -> dict[str, float]:
    """Return the same for BenchMARL."""
    sizes = seed, env_steps, EPISODES, GAMES, UPDATE, MINIBATCH
    output = output_of(ROOT / "scripts/learning/benchmarl_vmas_peer.py", task, algorithm, *sizes)
    return dict(json.loads(output.splitlines()[-1]))


def output_of(*arguments: object) -> bytes:
    """Run Python, and return what it prints."""
    return subprocess.check_output([sys.executable, *map(str, arguments)])


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print the mean return and speed of each setting, over the seeds that are done."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        key = row["task"], row["algorithm"], row["env_steps"], row["library"]
        groups.setdefault(key, []).append(row)
    for key, own in sorted(groups.items()):
        score = statistics.fmean(row["return"] for row in own)
        speed = key[2] / statistics.fmean(row["cpu_seconds"] for row in own)
        print(*key, f"{len(own)} seeds: {score:.3g}, at {speed:,.0f} env steps a CPU second")


def main() -> None:
    sides = {"ours": ours, "benchmarl": theirs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", help="the folder into which pip has put BenchMARL and VMAS")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=50, help=f"each of {UPDATE} env steps")
    parser.add_argument("--pieces", type=int, help="stop after so many runs")
    parser.add_argument("--out", type=Path, default=ROOT / "results/reference/vmas.json")
    flags = parser.parse_args()
    psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])
    os.environ |= {"PYTHONPATH": flags.packages, "OMP_NUM_THREADS": "1"}
    sys.path.insert(0, flags.packages)
    rows = json.loads(flags.out.read_text()) if flags.out.exists() else []
    pieces: list[dict[str, Any]] = [
        {"library": library, "task": task, "algorithm": algorithm, "seed": seed}
        | {"env_steps": flags.updates * UPDATE}
        for seed, task, algorithm, library in itertools.product(
            range(flags.seeds), TASKS, ALGORITHMS, sides
        )
    ]
    left = [piece for piece in pieces if not any(piece.items() <= row.items() for row in rows)]
    for piece in left[: flags.pieces]:
        library, *work = piece.values()
        rows.append(piece | sides[library](*work))
        flags.out.write_text(json.dumps(rows, indent=1) + "\n")
    print_table(rows)


if __name__ == "__main__":
    main()
