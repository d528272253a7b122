"""Kills, stops and freezes the processes of runs at chosen moments, and resumes each run.

Counts runs lost, commands that fail, processes left behind, steps that repeat or go backward in any
output, and runs that end otherwise than an unbroken one. It adds to the counts in --out until they
reach --faults. The folder of a run that goes wrong is kept.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import random
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from faulty_run import MOMENTS, TITLES, UPDATE, FaultyRun, Layout, has_ended

from harness.cluster.local_ray import confined_to_loopback

# Ray's processes block SIGINT. The run must notice and end a frozen one, unless that is the driver.
DRIVERS_SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL")
OTHERS_SIGNALS = ("SIGTERM", "SIGKILL", "SIGSTOP")
ALGORITHMS = ("ppo", "mappo", "poca", "dqn", "sac", "vdn", "qmix", "appo", "impala")
# These sample ahead, so they do not repeat.
ASYNCHRONOUS = ("appo", "impala")
LAYOUTS = {
    "two_workers": Layout(workers=2, runners=2),
    "two_workers_with_runners": Layout(workers=2, runners=3),
    "one_worker": Layout(workers=1, runners=1),
    "two_workers_local": Layout(workers=2, runners=2, local=True),
    "one_worker_local": Layout(workers=1, runners=1, local=True),
}
FAILURES = ("runs_lost", "commands_failed", "runs_that_differ", "processes_left", "backward_steps")

# A signal's name, a role and a moment.
Fault = tuple[str, str, str]
Counts = collections.Counter[str]


def send(run: FaultyRun, fault: Fault, rng: random.Random) -> bool:
    """Send the fault at its moment, and return whether that ended its process."""
    name, role, moment = fault
    if target := run.reach(moment, role, rng):
        with contextlib.suppress(psutil.NoSuchProcess):
            target.send_signal(signal.Signals[name])
            run.wait_for(functools.partial(has_ended, target), seconds=60)
            if target == run.driver:
                run.wait_for(lambda: False, seconds=60)
            # With status 0, the process ended only because the run was done.
            return has_ended(target) and run.status() != 0
    return False


def inject_faults(run: FaultyRun, faults: list[Fault], rng: random.Random) -> Counts:
    """Send the faults to the run, finish it, and return the counts of faults and of failures."""
    counts = Counts()

    def end(drivers_signal: str | None) -> None:
        counts["processes_left"] += run.end()
        number = signal.Signals[drivers_signal] if drivers_signal else 0
        counts["commands_failed"] += run.status() not in (0, -number, 128 + number)

    running = False
    for name, role, moment in faults:
        if running and moment == "start-up":
            run.driver.terminate()
            end("SIGTERM")
            running = False
        if not running:
            run.start(is_cold=(role, moment) == ("driver", "start-up"))
        if send(run, (name, role, moment), rng):
            counts.update(["faults", name, role, moment])
        running = role != "driver" and run.outlives(updates=2)
        if not running:
            end(name if role == "driver" else None)
    if not running:
        run.start(is_cold=not faults)
    end(None)
    steps = itertools.chain(*map(itertools.pairwise, run.steps()))
    counts.update(backward_steps=sum(a >= b for a, b in steps), runs_lost=not run.is_whole())
    return counts


@functools.cache
def unbroken(algorithm: str, layout: Layout, budget: int) -> list[bytes]:
    """Return the result of a run without faults."""
    with tempfile.TemporaryDirectory() as folder:
        inject_faults(
            run := FaultyRun(Path(folder), algorithm, layout, budget), [], random.Random()
        )
        return run.result()


def random_fault(layout: Layout, roles: list[str], rng: random.Random) -> Fault:
    """Return a fault for one of these roles, or for the driver if the layout has none of them."""
    role = rng.choice([each for each in roles if each in layout.roles()] or ["driver"])
    name = rng.choice(DRIVERS_SIGNALS if role == "driver" else OTHERS_SIGNALS)
    # A start may rightly take minutes, so a freeze then would take as long to be noticed.
    return name, role, rng.choice(MOMENTS[1:] if name == "SIGSTOP" else MOMENTS)


def try_run(number: int, flags: argparse.Namespace) -> Counts:
    """Send random faults to the run of this number, and return its counts."""
    rng = random.Random(number)
    algorithm = ALGORITHMS[number % len(ALGORITHMS)]
    layout = LAYOUTS[label := flags.layouts[number % len(flags.layouts)]]
    chosen = [random_fault(layout, flags.roles, rng) for _ in range(flags.faults_per_run)]
    run = FaultyRun(Path(tempfile.mkdtemp()), algorithm, layout, UPDATE * (12 * len(chosen) + 4))
    counts = Counts(["runs", algorithm, label])
    counts.update(dict.fromkeys(FAILURES, 0))
    try:
        counts.update(inject_faults(run, chosen, rng))
    except TimeoutError:
        counts["runs_lost"] = 1
    if algorithm not in ASYNCHRONOUS and not counts["runs_lost"]:
        # A run on Ray must also equal the same run in one process.
        twin = dataclasses.replace(layout, local=True)
        differs = run.result() != unbroken(algorithm, twin, run.budget)
        counts.update(runs_compared=1, runs_that_differ=differs)
    print(number, algorithm, label, f"{counts['faults']} faults", flush=True)
    if failures := {name: counts[name] for name in FAILURES if counts[name]}:
        print(f"  Kept in {run.folder}: {failures} after {chosen}", flush=True)
    else:
        shutil.rmtree(run.folder)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--faults-per-run", type=int, default=10)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    roles = ["driver", *TITLES]
    parser.add_argument("--roles", nargs="+", choices=roles, default=roles)
    parser.add_argument("--at-once", type=int, default=2, help="runs")
    default = Path(__file__).resolve().parents[2] / "results/reference/faults.json"
    parser.add_argument("--out", type=Path, default=default)
    flags = parser.parse_args()
    totals = Counts(json.loads(flags.out.read_text()) if flags.out.exists() else {})
    lock = threading.Lock()

    def work(numbers: Iterator[int]) -> None:
        while totals["faults"] < flags.faults:
            counts = try_run(next(numbers), flags)
            with lock:
                totals.update(counts)
                record = {name: int(count) for name, count in sorted(totals.items())}
                flags.out.write_text(json.dumps(record, indent=1) + "\n")

    # A forked driver has imported torch before it could set these variables itself.
    with confined_to_loopback(), ThreadPoolExecutor(flags.at_once) as pool:
        list(pool.map(work, [itertools.count(totals["runs"])] * flags.at_once))
    print(dict(totals))
    sys.exit(any(totals[name] for name in FAILURES))


if __name__ == "__main__":
    main()
