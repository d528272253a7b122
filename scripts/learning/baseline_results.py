"""Trains the experiment `plain` on substrates, and scores it on their scenarios.

Each run gets an entry in `results/reference/baseline/`, with its commands, curve and scores. A run
that has one is skipped, and one that was stopped is resumed. It ends with the table of all entries.
"""

import argparse
import json
import shlex
import statistics
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock
from learning_results import ROOT, curve, run

OUT = ROOT / "results/reference/baseline"
SETTINGS = {"selfish": [], "prosocial": ["--set", "shaping.sharing=1"]}


def record(substrate: str, setting: str, seed: int, flags: argparse.Namespace) -> dict[str, Any]:
    """Train a run unless it has finished, score it, and return its entry."""
    run_id = f"{substrate}-{setting}-{flags.env_steps}-{seed}"
    folder = Path("results", "plain", run_id)
    train = ["train", "--exp", "plain", "--set", f"env.substrate={substrate}"]
    train += ["--set", f"stop.env_steps={flags.env_steps}", *SETTINGS[setting]]
    train += ["--seed", str(seed), "--run-id", run_id, "--resume-or-start"]
    train += ["--num-workers", "1", "--local"]
    summary = ROOT / folder / "summary.json"
    if not summary.exists() or json.loads(summary.read_text())["status"] != "finished":
        run(train)
    evaluate, scenarios = scored(substrate, folder, flags)
    return {
        "commands": [shlex.join(["harness", *train]), evaluate],
        "env_steps": json.loads(summary.read_text())["env_steps"],
        "score": round(statistics.mean(e["normalised_score"] for e in scenarios.values()), 3),
        "scenarios": scenarios,
        "curve": curve(ROOT / folder / "metrics.jsonl"),
    }


def scored(substrate: str, folder: Path, flags: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """Score a run on the scenarios in DeepMind's table. Return the command and their results."""
    table = pd.read_feather(flags.baselines)
    listed = sorted(set(table.loc[table["substrate"] == substrate, "scenario"]))
    evaluate = ["evaluate", folder.as_posix(), *(f"--scenario={name}" for name in listed)]
    evaluate += ["--episodes", str(flags.episodes), "--local", "--json"]
    entries = json.loads(run([*evaluate, "--bots", flags.bots, "--baselines", flags.baselines]))
    evaluate += ["--bots", "BOTS", "--baselines", Path(flags.baselines).name]
    keys = ("focal_per_capita_return", "standard_error", "normalised_score")
    scenarios = {e["scenario"]: {key: round(e[key], 3) for key in keys} for e in entries}
    return shlex.join(["harness", *evaluate]), scenarios


def recorded(substrate: str) -> dict[str, dict[str, Any]]:
    """Return a substrate's entries, by setting and budget, such as "selfish 10M", then by seed."""
    file = OUT / f"{substrate}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def print_table() -> None:
    """Print each setting's mean score, and then that of each seed."""
    for file in sorted(OUT.glob("*.json")):
        for setting, seeds in recorded(file.stem).items():
            scores = [each["score"] for each in seeds.values()]
            print(f"{file.stem:45}{setting:16}{statistics.mean(scores):.3f}  {scores}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substrates", nargs="*")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--env-steps", default="10M")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--bots", default="download")
    parser.add_argument("--baselines", default="meltingpot-results-2.1.1.feather")
    flags = parser.parse_args()
    OUT.mkdir(exist_ok=True)
    wanted = [(a, b, c) for a in flags.substrates for b in flags.settings for c in flags.seeds]
    for substrate, setting, seed in wanted:
        key = f"{setting} {flags.env_steps}"
        if str(seed) in recorded(substrate).get(key, {}):
            continue
        entry = record(substrate, setting, seed, flags)
        with FileLock(ROOT / "results/plain/lock"):  # One script can run on each core.
            entries = recorded(substrate)
            entries.setdefault(key, {})[str(seed)] = entry
            text = json.dumps(entries, indent=1)
            (OUT / f"{substrate}.json").write_text(f"{text}\n")
    print_table()


if __name__ == "__main__":
    main()
