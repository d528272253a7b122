"""Compares random play on every scenario that can be played with DeepMind's random baseline."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

OUT = Path(__file__).resolve().parents[2] / "results/reference/random_baseline.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baselines", default="download")
    parser.add_argument("--episodes", default="100")
    parser.add_argument("--bots", default="download")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        command = [
            sys.executable,
            "-m",
            "harness.evaluate",
            "random",
            "--scenario",
            "all",
            "--json",
        ]
        command += ["--episodes", flags.episodes, "--baselines", flags.baselines]
        output = subprocess.check_output([*command, "--results-dir", empty, "--bots", flags.bots])
    rows = []
    for entry in (entry for entry in json.loads(output) if entry["episodes"]):
        ours, error = entry["focal_per_capita_return"], entry["standard_error"]
        published = entry["baselines"] and entry["baselines"]["methods"]["random"]
        row = {"scenario": entry["scenario"], "ours": ours, "standard_error": error}
        row["published"] = published
        if published is not None:
            row["within_three_errors"] = abs(ours - published) <= 3 * error
        rows.append(row)
        print(row)
    record = {"table": Path(flags.baselines).name, "episodes": int(flags.episodes), "rows": rows}
    OUT.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
