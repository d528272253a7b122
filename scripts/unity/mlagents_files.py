"""Counts the ML-Agents files under a folder that are accepted as they are, and lists the others.

Each is translated and planned, as by --dry-run. What it names is taken to exist: its build, its
demonstrations, and any run or checkpoint to start from.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from unittest import mock

from harness.errors import InputError
from harness.planning.planner import make_plan
from harness.spec import resolving, sources

OUT = Path(__file__).resolve().parents[2] / "results/reference/mlagents_files.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a folder of files for each repository")
    folder = parser.parse_args().folder
    files = sorted(folder.rglob("*.yaml"))
    refused = Counter[str]()
    for file in files:
        try:
            (phase,) = resolving.resolve(sources.read(file))
            with mock.patch("harness.data.demonstrations.check"):
                make_plan(phase, local=False)
        except InputError as error:
            refused[file.relative_to(folder).parts[0]] += 1
            print(error)
    record = {
        "repositories": len({file.relative_to(folder).parts[0] for file in files}),
        "files": len(files),
        "accepted": len(files) - refused.total(),
    }
    print(record)
    OUT.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
