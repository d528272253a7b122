"""Trains variants of the recipe on the ten substrates that it may be tuned on, and scores them.

`recipe_parts.yaml` has the variants. Each seed of each is a suite, whose rows are added to
`results/reference/recipe.json`. What is there already is skipped, and what was stopped is resumed.
It ends with the table of all that is there.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from learning_results import ROOT, run

from harness.reporting.suite import TUNED

OUT = ROOT / "results/reference/recipe.json"
VARIANTS = yaml.safe_load(Path(__file__).with_name("recipe_parts.yaml").read_text())
_KEPT = ("substrate", "env_steps", "episodes", "score", "uncapped_score")

Row = dict[str, Any]


def trial(variant: str, seed: int, substrates: list[str], flags: argparse.Namespace) -> list[Row]:
    """Train and score one seed of a variant, and return a row for each substrate."""
    settings = {"exp": "suite", **VARIANTS[variant], "substrates": substrates}
    experiment, run_id = settings.pop("exp"), f"{variant}-{seed}"
    train = ["train", "--exp", experiment, "--seed", str(seed), "--run-id", run_id]
    for key, value in settings.items():
        train += ["--set", f"{key}={json.dumps(value)}"]
    run([*train, "--resume-or-start"])
    folder = ROOT / "results" / experiment / run_id
    scoring = ["--episodes", flags.episodes, "--bots", flags.bots, "--baselines", flags.baselines]
    run(["evaluate", str(folder), *scoring])
    return [
        {"variant": variant, "seed": seed} | {key: row[key] for key in _KEPT}
        for row in json.loads((folder / "suite.json").read_text())["rows"]
        if row["substrate"] in substrates
    ]


def table(rows: list[Row]) -> str:
    """Return each variant's capped scores, as means over its seeds."""
    scores = pd.DataFrame(rows).pivot_table("score", "substrate", "variant", sort=False)
    scores.loc["mean"] = scores.mean(skipna=False)
    return scores.round(2).to_string(na_rep="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--substrates", nargs="+", choices=TUNED, default=list(TUNED))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--episodes", default="30")
    parser.add_argument("--bots", default="download")
    parser.add_argument("--baselines", default="meltingpot-results-2.1.1.feather")
    flags = parser.parse_args()
    rows: list[Row] = json.loads(OUT.read_text()) if OUT.exists() else []
    for seed in flags.seeds:
        for variant in flags.variants:
            known = {r["substrate"] for r in rows if (r["variant"], r["seed"]) == (variant, seed)}
            if missing := [name for name in flags.substrates if name not in known]:
                rows += trial(variant, seed, missing, flags)
                OUT.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    print(table(rows))


if __name__ == "__main__":
    main()
