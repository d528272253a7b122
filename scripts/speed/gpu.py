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
from typing import Any

import torch
from timing import REFERENCE, ROOT, record
from works import Work

from harness.spec.machine import available_cores

_ON_THE_GPU = {"resources.gpus": 1, "env.device": "cuda", "algorithm.precision": "bfloat16"}
_LARGE = Work("benchmark_large", _ON_THE_GPU)
_LARGEST = _LARGE.changed({"algorithm.env_steps_per_update": 131_072})
# Each work, with the env steps a second that it should reach on an H100.
RATES = {
    "benchmark": (Work("benchmark", _ON_THE_GPU), 85_000),
    "benchmark_large": (_LARGE, 750_000),
    "4096_games": (_LARGEST.changed({"algorithm.minibatch_size": 32_768}), 1_250_000),
    "deepmind": (
        _LARGEST.changed(
            {
                "env.downsample": False,
                "network": {"kind": "deepmind", "lstm": 128},
                "algorithm.minibatch_size": 131_072,
            }
        ),
        350_000,
    ),
}
_TARGET = {"metric": "return_per_capita", "at_least": 250, "over_episodes": 100}
LEARNING = Work("clean_up_gpu", {"stop.time": 20, "stop.target": _TARGET})
SEEDS, GOAL_SECONDS = 5, 10
TESTS = [
    "tests/envs/meltingpot/test_gpu_env.py",
    "tests/harness/algorithms/test_devices.py",
    "tests/harness/policy/test_graphs.py",
    "tests/harness/runs/test_device_players.py",
    "tests/harness/runs/test_device_runs.py",
]
# The tests in those files that need a card.
_NEED_A_CARD = "cuda or real or thousands_of_games or a_captured_step or a_gpu_learns or colours"
PARTS = ["tests", *RATES, "time_to_250"]
# About what a run takes to start and to end, and the updates that load kernels and capture graphs.
_START_SECONDS, _FIRST_UPDATES = 15, 3
# What takes the place of each work's own sizes under the stand-ins.
_TINY = {
    "algorithm.env_steps_per_update": 8,
    "algorithm.minibatch_size": 28,
    "algorithm.precision": "float32",
    "resources.runners": 1,
    "resources.envs_per_runner": 2,
    "network.sequence_length": 4,
    "stop.iterations": _FIRST_UPDATES + 1,
    "stop.time": 1000,
}


class PartFailedError(Exception):
    """A run has failed, or has had too little time."""


class Measuring:
    """Takes each part's figures. With `stand_in`, its runs are tiny, local and on the CPU."""

    def __init__(self, seconds: float, limit: float, stand_in: bool) -> None:
        self._seconds, self._stand_in = seconds, stand_in
        self._deadline = time.monotonic() + limit

    def figures(self, part: str) -> dict[str, Any]:
        """Return a part's figures, or raise `PartFailedError`."""
        if part == "tests":
            return self._tests()
        return self._rate(*RATES[part]) if part in RATES else self._time_to_250()

    def _tests(self) -> dict[str, Any]:
        """Run them side by side, as most of their time goes into compiling levels."""
        workers = 0 if self._stand_in else min(8, available_cores())
        flags = ["-q", "-k", _NEED_A_CARD, "-n", str(workers), "--dist", "load"]
        print(self._run([sys.executable, "-m", "pytest", *TESTS, *flags], share=0.45)[-300:])
        return {"passed": True}

    def _rate(self, work: Work, goal: int) -> dict[str, Any]:
        _, lines, output = self._train(work.changed({"stop.time": self._seconds}))
        if len(lines) <= _FIRST_UPDATES:
            raise PartFailedError(f"It made only {len(lines)} updates. Raise --seconds.")
        first, *timed = lines[_FIRST_UPDATES - 1 :]
        env_steps, seconds = (timed[-1][key] - first[key] for key in ("env_steps", "seconds"))
        parts = [line["update_seconds"] for line in timed]
        return {
            "env_steps_per_second": round(env_steps / seconds),
            "goal": goal,
            "first_updates_seconds": round(first["seconds"], 1),
            "update_ms": {
                name: round(1000 * statistics.median(each.get(name, 0) for each in parts), 1)
                for name in parts[0]
            },
            "without_graphs": [line for line in output.splitlines() if "CUDA graph" in line],
        }

    def _time_to_250(self) -> dict[str, Any]:
        times = []
        for seed in range(1 if self._stand_in else SEEDS):
            summary = self._train(LEARNING.changed({"seed": seed}))[0]
            is_met = summary["stop_criterion"] == "target"
            times.append(round(summary["seconds"], 1) if is_met else math.inf)
            print(f"  seed {seed}: {summary['stop_reason']}", flush=True)
        median, *each = (None if math.isinf(t) else t for t in [statistics.median(times), *times])
        return {"median_seconds": median, "seconds": each, "goal": GOAL_SECONDS}

    def _train(self, work: Work) -> tuple[dict[str, Any], list[dict[str, Any]], str]:
        """Return a run's summary, its lines of metrics, and what it has printed."""
        with tempfile.TemporaryDirectory() as results:
            python, _, module, *flags = work.changed(_TINY if self._stand_in else {}).command(
                results
            )
            module = "tests.support.graphs" if self._stand_in else module
            output = self._run([python, "-m", module, *flags])
            run = Path(results, "work/run")
            lines = (run / "metrics.jsonl").read_text().splitlines()
            summary = json.loads((run / "summary.json").read_text())
        return summary, list(map(json.loads, lines)), output

    def _run(self, command: list[str], share: float = 1) -> str:
        """Return the output of a command that may take this share of the time that is left."""
        if (seconds := share * (self._deadline - time.monotonic())) < _START_SECONDS:
            raise PartFailedError("No time is left for it.")
        with tempfile.TemporaryFile("w+") as file:
            with subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file) as process:
                try:
                    process.wait(seconds)
                except subprocess.TimeoutExpired:
                    process.terminate()  # A run then ends its own processes.
            file.seek(0)
            output = file.read()
        if process.returncode:
            raise PartFailedError(f"It ended with status {process.returncode}:\n{output[-6000:]}")
        return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=8, help="of training for each rate")
    parser.add_argument("--limit", type=float, default=470, help="seconds for all of it")
    parser.add_argument("--out", type=Path, default=REFERENCE / "gpu.json")
    about = "try this script on the CPU, with tiny runs, and store nothing"
    parser.add_argument("--stand-in", action="store_true", help=about)
    flags = parser.parse_args()
    if not (flags.stand_in or torch.cuda.is_available()):
        sys.exit("This needs a GPU, and torch finds none. --stand-in tries it without one.")
    card = "none" if flags.stand_in else torch.cuda.get_device_name()
    measuring, unfinished = Measuring(flags.seconds, flags.limit, flags.stand_in), []
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "gpu.json") if flags.stand_in else flags.out
        for part in flags.parts:
            try:
                figures = measuring.figures(part)
            except PartFailedError as error:
                print(f"{part}: {error}", flush=True)
                unfinished.append(part)
            else:
                print(part, json.dumps(figures), flush=True)
                record(out, part, {"gpu": card, **figures})
    if unfinished:
        sys.exit(f"These failed or ran out of time: --parts {' '.join(unfinished)}")


if __name__ == "__main__":
    main()
