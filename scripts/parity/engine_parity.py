"""Holds the compiled engine equal to the Lua engine, in every frame of many whole episodes.

Each substrate is played with every list of roles that a scenario uses, and with random, persistent
and trained players, and with DeepMind's bots if their folder is named. Further episodes change the
components' arguments. The script then reports the branches of the rules that no episode reached,
and plants a fault in each of the others.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from envs.meltingpot import COMPILED_SUBSTRATES  # noqa: E402
from envs.meltingpot.bots.assets import models_folder  # noqa: E402
from envs.meltingpot.substrate import Substrate  # noqa: E402

OUT = ROOT / "results/reference/engine_parity.json"
# An agent step teaches about as much in each game, and costs about as much.
TRAINING_AGENT_STEPS = 300_000


def play(name: str, seeds: int, bots: Path | None) -> list[Any]:
    """Compare a substrate's episodes, and return their recordings, or none if one differs."""
    from tests.support import engine_parity as parity

    roles = parity.role_sets(name)
    cases = [
        # The styles change with every episode, and the roles with every third.
        parity.Case(name, seed, style, roles[seed // 3 % len(roles)])
        for seed, style in zip(range(max(seeds, 3 * len(roles))), itertools.cycle(parity.STYLES))
    ]
    for changes, style in itertools.product(parity.VARIANTS.get(name, ()), parity.STYLES):
        cases.append(parity.Case(name, 1000 + len(cases), style, changes=changes))
    if bots and parity.bots_for(name, bots):
        for index in range(max(seeds // 3, len(roles))):
            cases.append(parity.Case(name, 2000 + index, "bots", roles[index % len(roles)]))
    with tempfile.TemporaryDirectory() as folder:
        policy = parity.train_player(name, folder, TRAINING_AGENT_STEPS // len(roles[0]))
        try:
            recordings = [parity.compare(c, bots if c.style == "bots" else policy) for c in cases]
        except AssertionError as error:
            print(f"{name}: {error}", flush=True)
            return []
    print(f"{name}: {len(cases)} episodes are equal", flush=True)
    return recordings


def main() -> None:
    from tests.support.rule_branches import audit

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--substrates", nargs="+", choices=COMPILED_SUBSTRATES, metavar="NAME")
    parser.add_argument("--seeds", type=int, default=21)
    parser.add_argument("--bots", type=models_folder, metavar="FOLDER")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=OUT)
    flags = parser.parse_args()
    names = flags.substrates or COMPILED_SUBSTRATES
    with ProcessPoolExecutor(flags.processes, multiprocessing.get_context("spawn")) as pool:
        play_one = functools.partial(play, seeds=flags.seeds, bots=flags.bots)
        played = dict(zip(names, pool.map(play_one, names), strict=True))
    if differing := [name for name, recordings in played.items() if not recordings]:
        sys.exit(f"The engines differ in {', '.join(differing)}.")
    by_level: dict[str, list[Any]] = defaultdict(list)
    for name, recordings in played.items():
        by_level[Substrate(name).level_name] += recordings
    with ThreadPoolExecutor(flags.processes) as threads:
        audits = list(threads.map(audit, by_level.values()))
    # Levels share components, so a branch counts if any level reached it.
    branches, reached, caught = (
        {branch for each in audits for branch in getattr(each, key)}
        for key in ("branches", "reached", "caught")
    )
    record = {
        "episodes": sum(map(len, played.values())),
        "frames": sum(len(each.checksums) for own in played.values() for each in own),
        "episodes_by_substrate": {name: len(own) for name, own in played.items()},
        "episodes_by_bots": sum(r.case.style == "bots" for own in played.values() for r in own),
        "branches": len(branches),
        "never_reached": sorted(branches - reached),
        "faults_caught": len(caught),
        "faults_without_effect": sorted(reached - caught),
    }
    # The file has an entry for each use of this script that later ones have not superseded.
    earlier = json.loads(flags.out.read_text()) if flags.out.exists() else []
    kept = [each for each in earlier if each["episodes_by_substrate"].keys() - played.keys()]
    flags.out.write_text(json.dumps([*kept, record], indent=1) + "\n")
    print(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
