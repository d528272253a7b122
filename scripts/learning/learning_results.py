"""Trains shipped experiments, scores their saved policies, and does the same for random play.

Each gets a file in `results/reference/learning/`, with its commands, curves and scores.
A run that was stopped is resumed.
"""

import argparse
import json
import math
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness.spec.machine import available_cores

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "results/reference/learning"
RUN_ID = "reference"
# These get three seeds and Melting Pot's 100 episodes, on this scenario.
HEADLINES = {
    "clean_up": "own",
    "clean_up_long": "own",
    "territory_rooms": "territory__rooms_2",
    "cooking": "collaborative_cooking__cramped_2",
}
CURVE_POINTS = 20


def commands_for(name: str, local: bool) -> dict[str, list[str]]:
    """Return the commands that train an experiment, score it, and score random play."""
    where = ["--local"] if local else []
    game = ["--env", "tests/players/balance"] if name.startswith("unity") else []
    train = ["train", "--exp", name, "--run-id", RUN_ID, "--resume-or-start", *game, *where]
    if not game:  # The figures depend on it, and its default on the machine.
        train += ["--num-workers", "2"]
    scoring = ["--episodes", "20", "--json", *where]
    if name in HEADLINES:
        train += ["--seeds", "3"]
        scoring = ["--scenario", HEADLINES[name], "--json", *where]
    return {
        "train": train,
        "evaluate": ["evaluate", f"results/{name}/{RUN_ID}", *scoring],
        "random": ["evaluate", "random", "--exp", name, *game, *scoring],
    }


def run(command: list[str]) -> str:
    """Run a `harness` command, and return its output."""
    return subprocess.check_output([sys.executable, "-m", "harness", *command], cwd=ROOT, text=True)


def curve(metrics: Path) -> dict[int, float]:
    """Return, by env step, the mean return per capita of the last 20 training episodes."""
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    known = [line for line in lines if line["return_per_capita"] is not None]
    chosen = known[:: -math.ceil(len(known) / CURVE_POINTS) or -1][::-1]
    return {line["env_steps"]: round(line["return_per_capita"], 1) for line in chosen}


def score(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the part of an evaluation's entry that is recorded."""
    return {
        **{key: entry[key] for key in ("run", "scenario", "episodes")},
        "return": round(entry["focal_per_capita_return"], 2),
        "standard_error": round(entry["standard_error"], 2),
    }


def record(name: str, local: bool) -> dict[str, Any]:
    """Train an experiment unless it has finished, and return its commands, scores and curves."""
    commands = commands_for(name, local)
    folder = ROOT / "results" / name / RUN_ID
    summary = folder / "summary.json"
    if not summary.exists() or json.loads(summary.read_text())["status"] != "finished":
        run(commands["train"])
    logs = [each for each in sorted(folder.rglob("metrics.jsonl")) if "logs" not in each.parts]
    return {
        "commands": [shlex.join(["harness", *command]) for command in commands.values()],
        "cores": available_cores(),
        "scores": [score(entry) for entry in json.loads(run(commands["evaluate"]))],
        "random": score(json.loads(run(commands["random"]))[0]),
        "curves": {str(each.parent.relative_to(folder.parent)): curve(each) for each in logs},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+")
    parser.add_argument("--local", action="store_true", help="in one process, without Ray")
    flags = parser.parse_args()
    OUT.mkdir(exist_ok=True)
    for name in flags.experiments:
        found = record(name, flags.local)
        (OUT / f"{name}.json").write_text(json.dumps(found, indent=1) + "\n")
        scores = [(each["return"], each["standard_error"]) for each in found["scores"]]
        print(name, scores, "random:", found["random"]["return"], flush=True)


if __name__ == "__main__":
    main()
