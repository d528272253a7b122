"""Runs the tests that need a GPU, and measures training on it, within a time limit.

Each figure is a whole run through Ray, in bfloat16, and is stored as soon as it is known. Whatever
the time has no room for is named at the end, and `--parts` runs only that.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import REFERENCE, ROOT, Figures, record
from works import Work

from harness.spec.machine import available_cores

_ON_THE_GPU = {"resources.gpus": 1, "env.device": "cuda", "algorithm.precision": "bfloat16"}
_LARGE = Work("benchmark_large", _ON_THE_GPU)
# Each work, with the env steps a second that it should reach on an H100.
RATES = {
    "benchmark": (Work("benchmark", _ON_THE_GPU), 85_000),
    "benchmark_large": (_LARGE, 750_000),
    "4096_games": (
        _LARGE.changed(
            {"algorithm.env_steps_per_update": 131_072, "algorithm.minibatch_size": 32_768}
        ),
        1_250_000,
    ),
    "deepmind": (
        _LARGE.changed(
            {
                "env.downsample": False,
                "network": {"kind": "deepmind", "lstm": 128},
                "algorithm.minibatch_size": 32_768,
            }
        ),
        350_000,
    ),
}
LEARNING = Work(
    "clean_up",
    _ON_THE_GPU
    | {
        "network.shared_trunk": True,
        "resources.runners": 1,
        "resources.envs_per_runner": 1024,
        "algorithm.env_steps_per_update": 16_384,
        "algorithm.minibatch_size": 8192,
        "algorithm.learning_rate": 1e-3,
        "stop.time": 20,
        "stop.target": {"metric": "return_per_capita", "at_least": 250, "over_episodes": 100},
    },
)
SEEDS, GOAL_SECONDS = 5, 10
TESTS = [
    "tests/envs/meltingpot/test_gpu_env.py",
    "tests/harness/algorithms/test_devices.py",
    "tests/harness/policy/test_graphs.py",
    "tests/harness/runs/test_device_runs.py",
]
# The tests in those files that need a card.
_NEED_A_CARD = "cuda or real or thousands_of_games or a_captured_step or a_gpu_learns"
PARTS = ["tests", *RATES, "time_to_250"]
# About what a run takes to start and to end.
_START_SECONDS = 20


def run_tests(seconds: float) -> Figures:
    """Run them side by side, as most of their time goes into compiling levels."""
    flags = ["-q", "-k", _NEED_A_CARD, "-n", str(min(8, available_cores())), "--dist", "load"]
    command = [sys.executable, "-m", "pytest", *TESTS, *flags]
    try:
        return {"passed": subprocess.run(command, cwd=ROOT, timeout=seconds).returncode == 0}
    except subprocess.TimeoutExpired:
        return {}


def seconds_to_250(seed: int) -> float:
    """Return the training time until the target is met, or infinity if it is not."""
    with tempfile.TemporaryDirectory() as results:
        command = LEARNING.changed({"seed": seed}).command(results)
        subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        summary = json.loads(Path(results, "work/run/summary.json").read_text())
    return round(summary["seconds"], 1) if summary["stop_criterion"] == "target" else math.inf


def measure(part: str, seconds: float, seconds_left: float) -> dict[str, object]:
    """Return a part's figures, or none if it does not fit into the time that is left."""
    if part == "tests":
        return {**run_tests(seconds_left / 2)}
    if part in RATES:
        work, goal = RATES[part]
        fits = seconds_left > _START_SECONDS + seconds
        return {**work.time(seconds), "goal": goal} if fits else {}
    deadline, times = time.monotonic() + seconds_left, []
    for seed in range(SEEDS):
        if deadline - time.monotonic() < _START_SECONDS + LEARNING.settings["stop.time"]:
            return {}
        times.append(seconds_to_250(seed))
    median, *each = (None if math.isinf(t) else t for t in [statistics.median(times), *times])
    return {"median_seconds": median, "seconds": each, "goal": GOAL_SECONDS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=5, help="of training for each rate")
    parser.add_argument("--limit", type=float, default=470, help="seconds for all of it")
    parser.add_argument("--out", type=Path, default=REFERENCE / "gpu.json")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and torch finds none.")
    deadline, card = time.monotonic() + flags.limit, torch.cuda.get_device_name()
    unfinished = []
    for part in flags.parts:
        try:
            figures = measure(part, flags.seconds, deadline - time.monotonic())
        except (SystemExit, subprocess.CalledProcessError) as error:
            print(error, file=sys.stderr)
            figures = {}
        print(part, figures, flush=True)
        if figures:
            record(flags.out, part, {"gpu": card, **figures})
        if not (figures and figures.get("passed", True)):
            unfinished.append(part)
    if unfinished:
        sys.exit(f"These failed or ran out of time: --parts {' '.join(unfinished)}")


if __name__ == "__main__":
    main()
