"""Trains variants of the recipe on the ten substrates that it may be tuned on, and scores them.

A variant is `plain`, or parts of `recipe_parts.yaml` joined by +, as in `cells+muon`. Each run gets
an entry in `results/reference/recipe/`, with its commands, curve and scores. A run that has one is
skipped, and one that was stopped is resumed. It ends with the table of all entries.
"""

import argparse
import hashlib
import json
import os
import shlex
import statistics
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from baseline_results import scored
from filelock import FileLock
from learning_results import ROOT, curve, run

OUT = ROOT / "results/reference/recipe"
PARTS = yaml.safe_load(Path(__file__).with_name("recipe_parts.yaml").read_text())
# All others are held out, and are scored only once the recipe is frozen.
TUNED_ON = {
    "clean_up": "clean_up",
    "coins": "coins",
    "cramped": "collaborative_cooking__cramped",
    "ring": "collaborative_cooking__ring",
    "harvest": "commons_harvest__open",
    "mining": "coop_mining",
    "hill": "paintball__king_of_the_hill",
    "dilemma": "prisoners_dilemma_in_the_matrix__repeated",
    "stag": "stag_hunt_in_the_matrix__repeated",
    "scissors": "running_with_scissors_in_the_matrix__repeated",
}


def training(game: str, variant: str, seed: int, env_steps: str) -> tuple[list[str], Path]:
    """Return the command that trains a run, and its folder. Other settings give another folder."""
    settings = {"env.substrate": TUNED_ON[game], "stop.env_steps": env_steps}
    for part in variant.split("+"):
        settings |= PARTS[part]
    command = ["train", "--exp", "plain", "--seed", str(seed), "--num-workers", "1", "--local"]
    for key, value in settings.items():
        command += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    digest = hashlib.sha256(repr(command).encode()).hexdigest()[:6]
    run_id = "-".join([game, *variant.split("+"), digest])
    return [*command, "--run-id", run_id, "--resume-or-start"], Path("results", "plain", run_id)


def record(game: str, train: list[str], folder: Path, flags: argparse.Namespace) -> dict[str, Any]:
    """Train a run unless it has finished, score it, and return its entry."""
    summary = ROOT / folder / "summary.json"
    entry: dict[str, Any] = {"commands": [shlex.join(["harness", *train])]}
    if not summary.exists():  # A resumed run's time would be only a part.
        before = os.times()
        run(train)
        entry["cpu_seconds"] = round(sum(os.times()[2:4]) - sum(before[2:4]))
    elif json.loads(summary.read_text())["status"] != "finished":
        run(train)
    entry["return_per_capita"] = round(json.loads(summary.read_text())["return_per_capita"], 1)
    entry["curve"] = curve(ROOT / folder / "metrics.jsonl")
    if flags.episodes:
        evaluate, entry["scenarios"] = scored(TUNED_ON[game], folder, flags)
        entry["commands"].append(evaluate)
    return entry


def recorded(game: str) -> dict[str, dict[str, Any]]:
    """Return a game's entries, by variant and budget, such as "muon 10M", and then by seed."""
    file = OUT / f"{TUNED_ON[game]}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def print_table() -> None:
    """Print each variant's means over its seeds. A capped score counts no scenario above 1."""
    rows = []
    for game in TUNED_ON:
        for variant, seeds in recorded(game).items():
            for entry in seeds.values():
                row = {"game": game, "variant": variant, "return": entry["return_per_capita"]}
                if scores := [e["normalised_score"] for e in entry.get("scenarios", {}).values()]:
                    row["capped"] = statistics.mean(min(1, each) for each in scores)
                    row["uncapped"] = statistics.mean(scores)
                rows.append(row | {"cpu_seconds": entry.get("cpu_seconds", float("nan"))})
    if rows:
        groups = pd.DataFrame(rows).groupby(["game", "variant"], sort=False)
        print(groups.mean().round(2).assign(seeds=groups.size()).to_string(na_rep=""))


def variant_of(text: str) -> str:
    """Return a variant's name with its parts in the order in which they are applied."""
    if unknown := set(text.split("+")) - PARTS.keys():
        raise argparse.ArgumentTypeError(f"{min(unknown)} is none of {', '.join(PARTS)}")
    return "+".join(part for part in PARTS if part in text.split("+"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", type=variant_of)
    parser.add_argument("--games", nargs="+", choices=TUNED_ON, default=list(TUNED_ON))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--env-steps", default="10M")
    parser.add_argument("--episodes", type=int, default=20, help="with 0, nothing is scored")
    parser.add_argument("--bots", default="download")
    parser.add_argument("--baselines", default="meltingpot-results-2.1.1.feather")
    flags = parser.parse_args()
    OUT.mkdir(exist_ok=True)
    wanted = [(a, b, c) for c in flags.seeds for b in flags.variants for a in flags.games]
    for game, variant, seed in wanted:
        key = f"{variant} {flags.env_steps}"
        train, folder = training(game, variant, seed, flags.env_steps)
        known = recorded(game).get(key, {}).get(str(seed), {"commands": [""]})
        known = known if folder.name in known["commands"][0] else {}
        if known and ("scenarios" in known or not flags.episodes):
            continue
        entry = known | record(game, train, folder, flags)
        with FileLock(ROOT / "results/plain/lock"):  # One script can run on each core.
            entries = recorded(game)
            entries.setdefault(key, {})[str(seed)] = entry
            (OUT / f"{TUNED_ON[game]}.json").write_text(f"{json.dumps(entries, indent=1)}\n")
    print_table()


if __name__ == "__main__":
    main()
