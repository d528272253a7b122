"""Trains `balance` with PPO and with APPO, on a player that mostly waits, as real ones do."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from unity_tools import PLAYERS

SPEC = {
    "name": "waiting",
    "network": {"normalize": True, "hidden": [256, 256]},
    "algorithm": {
        "agent_steps_per_update": 2400,
        "minibatch_size": 32,
        "epochs": 5,
        "learning_rate": 1e-4,
        "entropy": 0.001,
    },
    "resources": {"runners": 1},
}


def train(algorithm: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    """Train once, and return the rate after the first update and the last 100 episodes' score."""
    player = ["--steps", 200, "--frame-seconds", options.frame_seconds]
    flags = ["--algo", algorithm, "--seed", seed, "--num-areas", options.areas, "--run-id", "run"]
    flags += ["--set", f"stop.policy_agent_steps={options.agent_steps}"]
    flags += ["--env", PLAYERS / "balance", "--env-args", *player]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spec.json").write_text(json.dumps({**SPEC, "env": "unity"}))
        command = [sys.executable, "-m", "harness.train", "--exp", "spec.json", *map(str, flags)]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        updates, episodes = (
            list(
                map(json.loads, Path(folder, "results/waiting/run", name).read_text().splitlines())
            )
            for name in ("metrics.jsonl", "episodes.jsonl")
        )
    first, last = updates[0], updates[-1]
    seconds = last["seconds"] - first["seconds"]
    learning = sum(update["update_seconds"]["learning"] for update in updates[1:])
    flows = [update["pipeline"] for update in updates[1:] if "pipeline" in update]
    return {
        "agent_steps_per_second": (last["agent_steps"] - first["agent_steps"]) / seconds,
        "score": statistics.fmean(episode["return_per_capita"] for episode in episodes[-100:]),
        "learning_share": learning / seconds,
        **{key: statistics.fmean(flow[key] for flow in flows) for key in (flows or [{}])[0]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="pairs of runs")
    parser.add_argument("--areas", type=int, default=4, help="of 12 agents each")
    parser.add_argument("--frame-seconds", type=float, default=0.02, help="a player's wait")
    parser.add_argument("--agent-steps", type=int, default=60_000)
    options = parser.parse_args()
    pairs = []
    for seed in range(options.seeds):
        ppo, appo = (train(algorithm, seed, options) for algorithm in ("ppo", "appo"))
        ratio = appo["agent_steps_per_second"] / ppo["agent_steps_per_second"]
        pairs.append({"seed": seed, "ppo": ppo, "appo": appo, "ratio": ratio})
        print(pairs[-1], file=sys.stderr, flush=True)
    print(json.dumps({**vars(options), "pairs": pairs}, indent=2))


if __name__ == "__main__":
    main()
