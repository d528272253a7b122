"""Measures what an env step costs in bytes and time, on each engine and with code of a user's.

Run it with nothing else running. It trains in one process, on one core.
"""

import json
import pickle
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from ray.rllib.callbacks.callbacks import RLlibCallback

import harness
from harness.data.messages import SampleRequest
from harness.training.rllib.env_runner import ArrayEnvRunner

OUT = Path(__file__).resolve().parents[2] / "results/reference/costs.json"
WORKS: dict[str, dict[str, Any]] = {
    "MLP": {"stop.iterations": 16},
    "LSTM of 128": {"stop.iterations": 4, "network.lstm": 128},
    "88×88 pixels, DeepMind's network": {
        "stop.iterations": 2,
        "env.downsample": False,
        "network": {"kind": "deepmind"},
    },
    "MLP on the Lua engine": {"stop.iterations": 4, "env.engine": "lua"},
    "Built-in shaping": {
        "stop.iterations": 16,
        "shaping": {"sharing": 0.5, "bonuses": {"zap": -1}},
    },
    "A shaping function": {"stop.iterations": 16, "shaping.function": "costs:change_nothing"},
    "An episode hook": {"stop.iterations": 2, "callbacks": "costs:WatchSteps"},
}


def change_nothing(rewards: object, observations: object, infos: object) -> dict[str, float]:
    """Return no change: a shaping function with no cost of its own."""
    return {}


class WatchSteps(RLlibCallback):
    """A callback with no cost of its own."""

    def on_episode_step(self, **_: Any) -> None:
        """Do nothing."""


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
        if "env.engine" not in settings:
            settings["resources.envs_per_runner"] = 16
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


def main() -> None:
    psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])
    measure({"stop.iterations": 1})  # This loads the compiled code.
    record = {name: measure(overrides) for name, overrides in WORKS.items()}
    OUT.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n")
    print(OUT.read_text())


if __name__ == "__main__":
    main()
