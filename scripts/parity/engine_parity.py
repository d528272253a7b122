"""Holds the compiled engine equal to the Lua engine, in every frame of many whole episodes.

Each substrate is played with every list of roles that a scenario uses, and with random, persistent
and trained players, and with DeepMind's bots if their folder is named. Further episodes change the
components' arguments. Each substrate's result is stored as soon as it ends. An audit then reports
the branches of the rules that no episode reached, and plants a fault in each of the others.

After a change that leaves the levels' rules alone, --no-audit and --no-training save most of the
time. The episodes stay whole, and all of every frame is still compared.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from envs.meltingpot import COMPILED_SUBSTRATES  # noqa: E402
from envs.meltingpot.bots.assets import models_folder  # noqa: E402
from envs.meltingpot.substrate import Substrate  # noqa: E402

# An agent step teaches about as much in each game, and costs about as much.
TRAINING_AGENT_STEPS = 300_000


def cases_of(name: str, flags: argparse.Namespace) -> list[Any]:
    """Return a substrate's episodes. Each list of roles is played in each style."""
    from tests.support import engine_parity as parity

    roles = parity.role_sets(name)
    ours = [style for style in parity.STYLES if flags.training or style != "trained"]
    styles = [*ours, "bots"] if flags.bots and parity.bots_for(name, flags.bots) else ours
    plays = itertools.cycle(itertools.product(roles, styles))
    seeds = range(max(flags.seeds, len(roles) * len(styles)))
    cases = [
        parity.Case(name, seed, style, own)
        for seed, (own, style) in zip(seeds, plays, strict=False)
    ]
    for changes, style in itertools.product(parity.VARIANTS.get(name, ()), ours):
        cases.append(parity.Case(name, 1000 + len(cases), style, changes=changes))
    return cases


def play(name: str, flags: argparse.Namespace) -> list[Any]:
    """Compare a substrate's episodes, and return their recordings."""
    from tests.support import engine_parity as parity

    with tempfile.TemporaryDirectory() as folder:
        players = {"bots": flags.bots}
        if flags.training:
            env_steps = TRAINING_AGENT_STEPS // len(Substrate(name).roles)
            players["trained"] = parity.train_player(name, folder, env_steps)
        recordings, games = [], {}
        for case in cases_of(name, flags):
            if (key := (case.roles, repr(case.changes))) not in games:
                games[key] = case.substrate()
            player = players.get(case.style)
            recordings.append(parity.compare(case, player, flags.audit, games[key]))
        return recordings


def summary(recordings: list[Any]) -> dict[str, Any]:
    """Return what was played of a substrate."""
    standard = [each.case for each in recordings if not each.case.changes]
    return {
        "episodes": Counter(case.style for case in standard),
        "lists_of_roles": len({case.roles for case in standard}),
        "episodes_of_variants": len(recordings) - len(standard),
        "frames": sum(len(each.checksums) for each in recordings),
    }


def audited(played: dict[str, list[Any]], processes: int) -> dict[str, Any]:
    """Return which branches these substrates' recordings reach, and which faults they catch."""
    from tests.support.rule_branches import audit

    by_level: dict[str, list[Any]] = defaultdict(list)
    for name, recordings in played.items():
        by_level[Substrate(name).level_name] += recordings
    with ThreadPoolExecutor(processes) as threads:
        audits = list(threads.map(audit, by_level.values()))
    # Levels share components, so a branch counts if any level reached it.
    branches, reached, caught = (
        {branch for each in audits for branch in getattr(each, key)}
        for key in ("branches", "reached", "caught")
    )
    return {
        "episodes": sum(map(len, played.values())),
        "frames": sum(len(each.checksums) for own in played.values() for each in own),
        "episodes_by_substrate": {name: len(own) for name, own in played.items()},
        "episodes_by_bots": sum(r.case.style == "bots" for own in played.values() for r in own),
        "branches": len(branches),
        "never_reached": sorted(branches - reached),
        "faults_caught": len(caught),
        "faults_without_effect": sorted(reached - caught),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--substrates", nargs="+", choices=COMPILED_SUBSTRATES, metavar="NAME")
    parser.add_argument("--seeds", type=int, default=21)
    parser.add_argument("--bots", type=models_folder, metavar="FOLDER")
    parser.add_argument("--no-training", dest="training", action="store_false")
    parser.add_argument("--no-audit", dest="audit", action="store_false")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=ROOT / "results/reference", metavar="FOLDER")
    flags = parser.parse_args()
    names = flags.substrates or COMPILED_SUBSTRATES
    flags.out.mkdir(parents=True, exist_ok=True)
    path, played = flags.out / "engine_parity.json", {}
    with ProcessPoolExecutor(flags.processes, multiprocessing.get_context("spawn")) as pool:
        jobs = {pool.submit(play, name, flags): name for name in names}
        for job in as_completed(jobs):
            name = jobs[job]
            if error := job.exception():
                result = {"failure": repr(error)}
            else:
                played[name] = job.result()
                result = summary(played[name])
            print(name, json.dumps(result), flush=True)
            record = (json.loads(path.read_text()) if path.exists() else {}) | {name: result}
            path.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
    if failed := [name for name in names if name not in played]:
        sys.exit(f"The comparison failed for {', '.join(failed)}.")
    if flags.audit:
        path, entry = flags.out / "engine_audit.json", audited(played, flags.processes)
        # The file has an entry for each audit that later ones have not superseded.
        earlier = json.loads(path.read_text()) if path.exists() else []
        kept = [each for each in earlier if each["episodes_by_substrate"].keys() - played.keys()]
        path.write_text(json.dumps([*kept, entry], indent=1) + "\n")
        print(json.dumps(entry, indent=1))


if __name__ == "__main__":
    main()
