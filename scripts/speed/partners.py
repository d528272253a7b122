"""Measures the CPU time of training in a kitchen beside 1, 24 and 100 checkpoints.

They are the members of one guest, which act together, or else a guest each, which act one by one.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from timing import REFERENCE, record

import harness
from harness.training.worker import Worker

NETWORKS: dict[str, dict[str, Any]] = {
    "mlp": {"normalize": True},
    "lstm": {"kind": "lstm"},
    "conv": {"kind": "conv"},
}
UPDATE = 4096
SPEC = {
    "env": {"substrate": "collaborative_cooking__cramped", "max_length": 200},
    "algorithm": {"env_steps_per_update": UPDATE, "epochs": 1},
    "resources": {"runners": 1, "envs_per_runner": 64, "threads": 1},
    "stop": {"iterations": 5},
    "report": False,
}


def train(results: str, overrides: dict[str, Any]) -> tuple[Path, float]:
    """Return a run's folder, and the µs of CPU time for an env step in its median update."""
    update, seconds = Worker.update, []

    def timed(*arguments: Any) -> Any:
        began = time.process_time()
        result = update(*arguments)
        seconds.append(time.process_time() - began)
        return result

    with mock.patch.object(Worker, "update", timed):
        run = harness.run(SPEC, overrides=overrides, results_dir=results, local=True, quiet=True)
    return run.folder, round(1e6 * statistics.median(seconds[1:] or seconds) / UPDATE, 1)


def measure(network: dict[str, Any], results: str) -> dict[str, float]:
    """Return the cost beside so many checkpoints. Those of a guest that is `apart` act alone."""
    short = {"algorithm.env_steps_per_update": 8, "resources.envs_per_runner": 1}
    short["checkpoints.every_env_steps"] = 8
    costs = {}
    for count in (1, 24, 100):
        run, _ = train(results, {"network": network, **short, "stop.iterations": count})
        apart = {f"at-{n}": {"run": str(run), "weights": 8 * n} for n in range(1, count + 1)}
        ways: dict[str, Any] = {str(count): {"all": {"run": str(run), "weights": "all"}}}
        if count > 1:
            ways[f"{count} apart"] = apart
        for name, guests in ways.items():
            population = {"mix": dict.fromkeys(guests, 1), "guests": guests}
            costs[name] = train(results, {"network": network, "population": population})[1]
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--out", type=Path, default=REFERENCE / "partners.json")
    flags = parser.parse_args()
    for name in flags.networks:
        with tempfile.TemporaryDirectory() as results:
            costs = measure(NETWORKS[name], results)
        print(name, costs, flush=True)
        record(flags.out, name, {"cpu_microseconds_per_env_step": costs})


if __name__ == "__main__":
    main()
