"""Measures speed as a ratio to stock RLlib, on each kind of work. Run nothing else meanwhile.

Both sides are timed from outside, by when a line for each update appears in their log.
"""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrix_limit import blas_kernel, limit

SCRIPTS = Path(__file__).resolve().parent
OUT = SCRIPTS.parents[1] / "results/reference/speed.json"
Figures = dict[str, float]


@dataclass(frozen=True)
class Work:
    """One row of the speed table."""

    # How it differs from the `benchmark` experiment. `stock_rllib.py` has the peer's side.
    settings: tuple[str, ...]
    # Each side's number of updates, so that it trains for about twenty seconds or more.
    our_updates: int
    stock_updates: int
    env_steps_per_update: int = 4096


WORKS = {
    "reference": Work((), 100, 3),
    "territory": Work(("env.substrate=territory__rooms",), 60, 5),
    "independent": Work(("policies.sharing=independent",), 60, 3),
    "lstm": Work(("network.lstm=128",), 32, 3),
    # With whole updates, the peer needs more than 18 GB of memory for these views.
    "pixels": Work(("env.downsample=false", "network={kind: deepmind}"), 32, 3, 2048),
}


def measure(command: list[str], log: Path) -> Figures:
    """Run a command that adds a line to `log` at each update, and return its timings."""
    # Loopback addresses and no usage report for the peer either.
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    quiet["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
    times: list[float] = []
    with tempfile.TemporaryFile("w+") as output:
        start = time.monotonic()
        process = subprocess.Popen(command, env=os.environ | quiet, stdout=output, stderr=output)
        running = True
        while running:
            time.sleep(0.05)
            running = process.poll() is None
            lines = log.read_bytes().count(b"\n") if log.exists() else 0
            times += [time.monotonic() - start] * (lines - len(times))
        if process.returncode != 0:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read()[-3000:]}")
    env_steps = [json.loads(line)["env_steps"] for line in log.read_text().splitlines()]
    return {
        "first_update_seconds": round(times[0], 1),
        "env_steps_per_second": round((env_steps[-1] - env_steps[0]) / (times[-1] - times[0]), 1),
    }


def ours(work: Work) -> Figures:
    """Time marl-harness on this work."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "harness.train", "--exp", "benchmark"]
        command += ["--results-dir", folder, "--run-id", "run"]
        ending = [f"stop.iterations={work.our_updates}", "report=false"]
        size = f"algorithm.env_steps_per_update={work.env_steps_per_update}"
        for setting in [*work.settings, size, *ending]:
            command += ["--set", setting]
        return measure(command, Path(folder, "benchmark", "run", "metrics.jsonl"))


def stock(name: str, envs: int) -> Figures:
    """Time stock RLlib on the named work, with `envs` environments in each runner."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "updates.jsonl")
        sizes = WORKS[name].stock_updates, WORKS[name].env_steps_per_update
        arguments = [SCRIPTS / "stock_rllib.py", name, envs, *sizes, log]
        return measure([sys.executable, *map(str, arguments)], log)


def compare(sides: dict[str, Callable[[], Figures]], rounds: int) -> dict[str, Any]:
    """Run the sides in turn, and return their figures and the first side's median ratios."""
    runs: dict[str, list[Figures]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, run in sides.items():
            runs[side].append(run())
            print(" ", side, runs[side][-1], flush=True)
    first, *others = sides
    ratios = {}
    for other in others:
        pairs = list(zip(runs[first], runs[other], strict=True))
        ratios[f"ratios_to_{other}"] = {
            figure: round(statistics.median(a[figure] / b[figure] for a, b in pairs), 2)
            for figure in runs[other][0]
        }
    print(" ", ratios, flush=True)
    return {**ratios, **runs}


def sides_of(name: str, envs: int) -> dict[str, Callable[[], Figures]]:
    """Return the measurements to compare for a work, ours first."""
    sides = {"ours": lambda: ours(WORKS[name]), "stock": lambda: stock(name, envs)}
    if name == "reference":
        sides["matrix_limit"] = lambda: {"env_steps_per_second": limit()}
    return sides


def cpu_name() -> str:
    """Return the processor's model."""
    about = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", about.read_text()) if about.exists() else None
    return found[1] if found else platform.processor()


def main() -> None:
    names = list(WORKS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=names, default=names)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--envs", type=int, default=4, help="for each of the peer's runners")
    parser.add_argument("--out", type=Path, default=OUT)
    flags = parser.parse_args()
    record = json.loads(flags.out.read_text()) if flags.out.exists() else {}
    for name in flags.works:
        print(name, flush=True)
        setting = {
            "cpu": cpu_name(),
            "cores": os.cpu_count(),
            "blas": blas_kernel(),
            "peers_envs_per_runner": flags.envs,
        }
        record[name] = setting | compare(sides_of(name, flags.envs), flags.pairs)
        flags.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
