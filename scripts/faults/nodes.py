"""Trains on four Ray nodes in network namespaces, counts the bytes, and cuts one node's power.

It compares what that run learns with what one worker learns from the same games. It needs Linux.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import harness  # noqa: E402
from tests.support import Command, lines, summary, weights  # noqa: E402
from tests.support.namespaces import (  # noqa: E402
    NamespaceCluster,
    namespaces_problem,
    sent_bytes,
)

EXPERIMENT, NODES, PLAYERS, EPOCHS = "commons_harvest", 4, 7, 2
SMALL, LARGE = 1024, 16_384
SHARED = {"resources.runners": NODES, "resources.envs_per_runner": 2, "report": False}
SHARED |= {"algorithm.epochs": EPOCHS}
SEEDS, EPISODES, BEFORE_THE_CUT = 3, 40, 30
Record = dict[str, Any]


def start(cluster: NamespaceCluster, folder: Path, batch: int, **stop: int) -> Command:
    """Start a run with a worker on each node, and with updates and minibatches of this size."""
    sizes = {"algorithm.env_steps_per_update": batch, "algorithm.minibatch_size": batch}
    overrides = (
        SHARED
        | sizes
        | {"resources.learners": NODES}
        | {f"stop.{key}": limit for key, limit in stop.items()}
    )
    command = cluster.train(folder, "--exp", EXPERIMENT, "--run-id", "run", overrides=overrides)
    command.run = folder / "results" / EXPERIMENT / "run"
    return command


def finish(command: Command) -> None:
    if command.finish():
        sys.exit(command.output)


def traffic(folder: Path, updates: slice) -> list[int]:
    """Return the bytes that each node sent for a gradient step, with all else that it sent."""
    return [round(mean) for mean in sent_bytes(folder)[updates].mean(axis=0) / (PLAYERS * EPOCHS)]


def learned(run: Path) -> Record:
    """Return a run's curve, and the return of its last weights on new episodes."""
    command = [sys.executable, "-m", "harness.evaluate", str(run), f"--episodes={EPISODES}"]
    (result,) = json.loads(subprocess.check_output([*command, "--json", "--local"]))
    curve = {line["env_steps"]: line["return_per_capita"] for line in lines(run)[9::10]}
    return {
        "return": round(result["focal_per_capita_return"], 1),
        "standard_error": round(result["standard_error"], 1),
        "curve": {steps: round(value, 1) for steps, value in curve.items() if value is not None},
    }


@contextlib.contextmanager
def four_nodes() -> Iterator[NamespaceCluster]:
    with NamespaceCluster() as cluster:
        cluster.start(cpus=[1] * NODES)
        yield cluster


def train_here(folder: Path, overrides: Record) -> Path:
    """Train in this process, and return the run's folder."""
    return harness.run(
        EXPERIMENT, overrides=SHARED | overrides, results_dir=folder, local=True
    ).folder


def over_seeds(workers: int, folder: Path) -> list[Record]:
    """Return what so many workers learn on one machine, for each seed."""
    settings = [{"resources.learners": workers, "seed": seed} for seed in range(SEEDS)]
    return [learned(train_here(folder, each)) for each in settings]


def large_batches(folder: Path) -> Record:
    """Return the traffic of a short run with large batches."""
    with four_nodes() as cluster, start(cluster, folder, LARGE, iterations=6) as command:
        finish(command)
    return {"batch": LARGE, "sent": traffic(folder, slice(1, None))}


def power_cut(folder: Path) -> Record:
    """Train the whole experiment, lose the last node on the way, and return what happened."""
    with four_nodes() as cluster, start(cluster, folder, SMALL) as command:
        command.until_updates(BEFORE_THE_CUT)
        before = {"workers": cluster.workers_by_node(), "sent": traffic(folder, slice(1, None))}
        cluster.cut_power(NODES - 1)
        cut_at, played = time.monotonic(), len(sent_bytes(folder))
        command.until(lambda: len(sent_bytes(folder)) >= played + 3)
        seconds, workers = time.monotonic() - cut_at, cluster.workers_by_node()
        finish(command)
    updates, totals = lines(command.run), summary(command.run)
    logged = [line["env_steps"] for line in updates]
    if logged[:-1] != list(range(SMALL, totals["env_steps"], SMALL)):
        sys.exit(f"Updates are missing or repeated: {logged}")
    twin = train_here(folder, {"resources.learners": NODES, "stop.iterations": BEFORE_THE_CUT})
    equal = [a["policies"] == b["policies"] for a, b in zip(updates, lines(twin), strict=False)]
    return {
        "batch": SMALL,
        "gradient_bytes": sum(each.nbytes for each in weights(command.run).values()),
        "updates_compared_with_one_machine": len(equal),
        "updates_with_equal_statistics": sum(equal),
        "before": before,
        "after": {"workers": workers, "sent": traffic(folder, slice(-30, None))},
        "seconds_without_training": math.ceil(seconds),
        "updates_played_again": len(sent_bytes(folder)) + 1 - len(logged),
        "restarts": totals["restarts"],
        "dropped_episodes": totals["dropped_episodes"],
        **learned(command.run),
    }


def main() -> None:
    parts: dict[str, Callable[[Path], object]] = {
        "one_worker": functools.partial(over_seeds, 1),
        "four_workers": functools.partial(over_seeds, NODES),
        "large_batches": large_batches,
        "power_cut": power_cut,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", type=Path, default=ROOT / "results/reference/nodes.json")
    flags = parser.parse_args()
    if problem := namespaces_problem():
        sys.exit(problem)
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    for name in flags.parts:
        with tempfile.TemporaryDirectory() as folder:
            figures = parts[name](Path(folder))
        record = json.loads(flags.out.read_text()) if flags.out.exists() else {}
        record |= {"experiment": EXPERIMENT, "cores": os.cpu_count(), name: figures}
        flags.out.write_text(json.dumps(record, indent=1) + "\n")
        print(name, json.dumps(figures))


if __name__ == "__main__":
    main()
