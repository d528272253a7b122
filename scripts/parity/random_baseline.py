"""Compares random play on every scenario that can be played with DeepMind's random baseline.

Each substrate's rows are stored at once, so the script can be run for a few at a time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from envs.meltingpot import SUBSTRATES, scenarios
from envs.meltingpot.bots.assets import models_folder
from envs.meltingpot.bots.catalogue import are_present

OUT = Path(__file__).resolve().parents[2] / "results/reference/random_baseline.json"


def play(substrate: str, bots: Path, flags: list[str]) -> list[dict[str, Any]]:
    """Return a row for each of a substrate's scenarios whose bots are in the folder."""
    chosen = [
        f"--scenario={each.name}"
        for each in scenarios.scenarios_of(substrate)
        if all(are_present(names, bots) for names in each.bots_by_role.values())
    ]
    if not chosen:
        return []
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-m", "harness.evaluate", "random", "--json", *chosen, *flags]
        output = subprocess.check_output([*command, f"--results-dir={empty}", f"--bots={bots}"])
    rows = []
    for entry in json.loads(output):
        ours, error = entry["focal_per_capita_return"], entry["standard_error"]
        published = entry["baselines"] and entry["baselines"]["methods"]["random"]
        row = {"scenario": entry["scenario"], "episodes": entry["episodes"], "ours": ours}
        row |= {"standard_error": error, "published": published}
        if published is not None:
            row["within_three_errors"] = abs(ours - published) <= 3 * error
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to evaluate.")
    parser.add_argument("--substrates", nargs="+", choices=SUBSTRATES, metavar="NAME")
    parser.add_argument("--baselines", default="download")
    parser.add_argument("--episodes", default="100")
    parser.add_argument("--bots", type=models_folder, default="download")
    parser.add_argument("--out", type=Path, default=OUT)
    flags, others = parser.parse_known_args()
    others += [f"--episodes={flags.episodes}", f"--baselines={flags.baselines}"]
    table = Path(flags.baselines).name
    earlier = json.loads(flags.out.read_text()) if flags.out.exists() else {}
    rows = (
        {row["scenario"]: row for row in earlier["rows"]} if earlier.get("table") == table else {}
    )
    for substrate in flags.substrates or SUBSTRATES:
        for row in play(substrate, flags.bots, others):
            rows[row["scenario"]] = row
            print(row, flush=True)
        record = {"table": table, "rows": list(rows.values())}
        flags.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
