"""Measures what an env step costs in bytes and time, for sizing a cluster, and what timers cost.

Run it with nothing else running. It trains in one process, so every time is one core's.
"""

import json
import pickle
import tempfile
import time
import timeit
import types
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import harness
from harness.data.messages import SampleRequest
from harness.metrics.timers import Stopwatch
from harness.rollout.adapters import multi_agent_env
from harness.training.rllib.env_runner import ArrayEnvRunner

OUT = Path(__file__).resolve().parents[1] / "results/reference/costs.json"
WORKS: dict[str, dict[str, Any]] = {
    "MLP": {"stop.iterations": 4},
    "LSTM of 128": {"stop.iterations": 3, "network": {"kind": "lstm", "hidden": [128, 128]}},
    "88×88 pixels, DeepMind's network": {
        "stop.iterations": 2,
        "env.downsample": False,
        "network": {"kind": "deepmind"},
    },
}


def measure(overrides: dict[str, Any]) -> dict[str, float]:
    """Train briefly with these settings, and return the bytes and times of one env step."""
    sizes: Counter[str] = Counter()
    sample = ArrayEnvRunner.sample

    def weighed(self: ArrayEnvRunner, request: SampleRequest, quota: int) -> Any:
        reply = sample(self, request, quota)
        if reply.rollout:
            sizes["rollouts"] += len(pickle.dumps(reply, protocol=5))
            sizes["request"] = len(pickle.dumps(request, protocol=5))
        return reply

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(ArrayEnvRunner, "sample", weighed),
    ):
        settings = {**overrides, "resources.runners": 1, "report": False}
        run = harness.run(
            "benchmark", overrides=settings, results_dir=folder, local=True, quiet=True
        )
        parts = json.loads((run.folder / "timers.json").read_text())["children"]
    sampling = parts["sampling"]["seconds"] - parts["sampling"]["children"]["other"]["seconds"]
    runner_ms, learner_ms = (
        1000 * s / run.env_steps for s in (sampling, parts["learning"]["seconds"])
    )
    return {
        "bytes_per_env_step": round(sizes["rollouts"] / run.env_steps),
        "weight_sync_bytes": sizes["request"],
        "runner_ms_per_env_step": round(runner_ms, 3),
        "learner_ms_per_env_step": round(learner_ms, 3),
    }


def timer_microseconds() -> float:
    """Return the time that the statements which time one env step take by themselves."""
    stopwatch, clock = Stopwatch(), time.perf_counter
    simulator: Any = types.SimpleNamespace()
    simulator.env, simulator._context = simulator, simulator
    simulator.stopwatch, simulator.decoding_seconds = stopwatch, 0.0

    def step() -> None:
        for part in ("acting", "simulator"):
            start = clock()
            stopwatch.seconds[part] += clock() - start
        start = clock()
        simulator.decoding_seconds += clock() - start
        multi_agent_env.MultiAgentEnvAdapter._take_decoding_time(simulator, "simulator")

    return 1e6 * timeit.timeit(step, number=100_000) / 100_000


def main() -> None:
    record: dict[str, Any] = {name: measure(overrides) for name, overrides in WORKS.items()}
    timers = timer_microseconds()
    share = timers / 1000 / record["MLP"]["runner_ms_per_env_step"]
    record["timers"] = {"microseconds_per_env_step": round(timers, 2), "share": round(share, 4)}
    OUT.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n")
    print(OUT.read_text())


if __name__ == "__main__":
    main()
