"""Sends random signals to runs at chosen moments, and resumes each run to its budget.

Counts runs lost, processes left behind, steps that repeat or go backward in any output, and runs
that end otherwise than an unbroken one. It adds to the counts in --out until they reach --faults.
The folder of a run that goes wrong is kept.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

import harness
from harness.cluster.local_ray import confined_to_loopback
from harness.commands import run_command

SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL")
ROLES = ("driver", "runner", "learner")
MOMENTS = ("start-up", "sampling", "learning", "saving")
ALGORITHMS = ("ppo", "mappo", "poca", "dqn", "sac", "vdn", "qmix", "appo", "impala")
# These sample ahead, so they do not repeat.
ASYNCHRONOUS = ("appo", "impala")
# Of ten runs, one has two learners, two have one, and the others are a single process.
LAYOUTS = ("--num-learners=2", *["--num-learners=1"] * 2, *["--local"] * 7)
FAILURES = ("runs_lost", "runs_that_differ", "processes_left", "backward_steps")
UPDATE = 400
TRIAL_TITLES = ("ray::Trial", "ray::ResourceTrainable")

# Small updates, each with a checkpoint, so that a run passes through every moment often.
SPEC = f"""
name: faults
env: {{substrate: commons_harvest__open, players: 2, max_length: 70}}
network: {{hidden: [96, 96]}}
algorithm: {{env_steps_per_update: {UPDATE}, minibatch_size: 200}}
resources: {{runners: 1, envs_per_runner: 4}}
faults: {{max_restarts: 100}}
report: false
checkpoints: {{every_env_steps: {UPDATE}, keep: 2}}
callbacks: marks:Marks
"""
MARKS = """
from pathlib import Path
from ray.rllib.callbacks.callbacks import RLlibCallback

def mark(name):
    with Path(__file__).with_name(name).open("a") as file:
        file.write(".")

class Marks(RLlibCallback):
    def on_sample_end(self, **_):
        mark("sampled")

    def on_train_result(self, **_):
        mark("began")
"""


# Starting a child reads the others' exit statuses, each of which can be read only once.
STARTING = threading.Lock()
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "harness.runs.launch",
        "envs.meltingpot.compiled.games",
        "torch._dynamo",  # Making an optimiser imports it.
        "harness.training.rllib.worker_start",
    ]
)


def drive(flags: list[str], output: Path, is_cold: bool) -> None:
    """Be a run's driver. Unless it `is_cold`, it starts with the large libraries imported."""
    with output.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if is_cold:
        os.execv(sys.executable, [sys.executable, "-m", "harness.train", *flags])
    run_command("train", flags)


class FaultyRun:
    """One run, which is started as often as it takes to reach its budget."""

    def __init__(self, folder: Path, algorithm: str, layout: str, budget: int) -> None:
        self.folder = folder
        self.budget = budget
        self.run = folder / "faults" / "run"
        self.flags = ["--exp", str(folder / "spec.yaml"), "--results-dir", str(folder)]
        self.flags += ["--run-id", "run", "--algo", algorithm, layout]
        if algorithm in ("dqn", "sac", "vdn", "qmix"):
            self.flags.append("--set=algorithm.agent_steps_per_gradient=200")
        self.learner_titles = ("ray::_WrappedExecutable",) if layout == LAYOUTS[0] else TRIAL_TITLES
        (folder / "spec.yaml").write_text(f"{SPEC}stop: {{env_steps: {budget}}}\n")
        (folder / "marks.py").write_text(MARKS)
        self.processes: set[psutil.Process] = set()

    def start(self, is_cold: bool) -> None:
        """Start or resume the run, as a new Python if it `is_cold`."""
        for name in ("sampled", "began"):
            (self.folder / name).write_text("")
        flags = [*self.flags, "--resume-or-start"]
        self.child = FORKS.Process(target=drive, args=(flags, self.folder / "output", is_cold))
        with STARTING:
            self.child.start()
        self.driver = psutil.Process(self.child.pid)

    def status(self) -> int | None:
        """Return the driver's exit status, or None while it runs."""
        with STARTING:
            return self.child.exitcode

    def marks(self, name: str) -> int:
        """Return how often the callback has marked this event since the last start."""
        return (self.folder / name).stat().st_size

    def is_saving(self) -> bool:
        """Return whether the newest checkpoint is half written."""
        folders = (self.run / "checkpoints").glob("*[0-9]")
        newest = max(folders, default=None)
        return newest is not None and not (newest / "manifest.json").exists()

    def wait_for(
        self, condition: Callable[[], object], seconds: float = 300, pause: float = 0.004
    ) -> bool:
        """Wait until `condition` holds, and return False if the run ends or time runs out first."""
        deadline = time.monotonic() + seconds
        listed_at = 0.0
        while self.status() is None and time.monotonic() < deadline:
            if condition():
                return True
            if time.monotonic() - listed_at > 0.5:
                listed_at = time.monotonic()
                self.descendants()
            time.sleep(pause)
        return False

    def descendants(self) -> list[psutil.Process]:
        """Return the living processes among all that the driver has had as descendants."""
        with contextlib.suppress(psutil.Error):
            self.processes |= set(self.driver.children(recursive=True))
        return [process for process in self.processes if title(process)]

    def target(self, role: str) -> psutil.Process | None:
        """Return a process that has this role, if there is one yet."""
        if role == "driver":
            return self.driver
        titles = ("ray::ArrayEnvRunner",) if role == "runner" else self.learner_titles
        return next((p for p in self.descendants() if title(p).startswith(titles)), None)

    def reach(self, moment: str, role: str, rng: random.Random) -> psutil.Process | None:
        """Wait for the moment, and return the process to signal, or None if the run ended."""
        if moment == "start-up" and role == "driver":
            time.sleep(rng.uniform(0.2, 5 if "--local" in self.flags else 12))
            return self.driver
        self.wait_for(lambda: self.target(role), pause=0.2)
        if moment == "start-up":
            return self.target(role)
        self.wait_for(lambda: self.marks("sampled") >= 2, pause=0.02)
        target = self.target(role)
        if moment == "sampling":
            before = self.marks("began")
            reached = self.wait_for(lambda: self.marks("began") > before)
        elif moment == "learning":
            before = self.marks("sampled")
            reached = self.wait_for(lambda: self.marks("sampled") > before)
            time.sleep(rng.uniform(0, 0.01))
        else:
            reached = self.wait_for(self.is_saving)
        return target if reached else None

    def outlives(self, updates: int) -> bool:
        """Return whether the run goes on training, as it should after losing a runner."""
        before = self.marks("sampled")
        return self.wait_for(lambda: self.marks("sampled") >= before + 2 * updates, pause=0.05)

    def end(self) -> int:
        """Wait for the driver, and return how many processes outlive it by five seconds."""
        self.wait_for(lambda: False, pause=0.1)
        if self.status() is None:
            self.driver.kill()
            raise TimeoutError(f"The run in {self.folder} hangs.")
        deadline = time.monotonic() + 5
        while (left := self.descendants()) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in left:
            process.kill()
        return len(left)

    def steps(self) -> list[list[int]]:
        """Return the env steps in the log of metrics, the log of episodes and TensorBoard."""
        logs = [
            (self.run / name).read_text().splitlines()
            for name in ("metrics.jsonl", "episodes.jsonl")
        ]
        files = sorted(self.run.glob("events.out.tfevents.*"))
        events = [
            Event.FromString(r) for file in files for r in RawEventFileLoader(str(file)).Load()
        ]
        curves = [[json.loads(line)["env_steps"] for line in lines] for lines in logs]
        return [*curves, [event.step for event in events if event.HasField("summary")]]

    def result(self) -> list[bytes]:
        """Return the files that must equal an unbroken run's."""
        weights = harness.load_policy(self.run / "policies" / "shared").module.state_dict()
        episodes = (self.run / "episodes.jsonl").read_bytes()
        return [episodes, *(each.numpy().tobytes() for each in weights.values())]

    def is_whole(self) -> bool:
        """Return whether the run has finished with every update and episode exactly once."""
        summary = json.loads((self.run / "summary.json").read_text())
        metrics, episodes, events = self.steps()
        harness.load_policy(self.run / "policies" / "shared")
        return bool(
            (self.status(), summary["status"]) == (0, "finished")
            and metrics == events == list(range(UPDATE, self.budget + 1, UPDATE))
            and len(episodes) == summary["episodes"]
        )


def title(process: psutil.Process) -> str:
    """Return a process's command line, which is empty once it has ended."""
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()) if process.is_running() else ""
    return ""


def has_ended(process: psutil.Process) -> bool:
    return not title(process)


def inject_faults(
    run: FaultyRun, faults: list[tuple[str, str, str]], rng: random.Random
) -> dict[str, Any]:
    """Send each (signal, role, moment) to the run, finish it, and return what went wrong."""
    sent = []
    left = 0
    running = False
    for name, role, moment in faults:
        if running and moment == "start-up":
            run.driver.terminate()
            left += run.end()
            running = False
        if not running:
            run.start(is_cold=(role, moment) == ("driver", "start-up"))
        if target := run.reach(moment, role, rng):
            with contextlib.suppress(psutil.NoSuchProcess):
                target.send_signal(signal.Signals[name])
                run.wait_for(functools.partial(has_ended, target), seconds=60)
                # It counts if the process has ended, and not merely because the run was done.
                if target == run.driver:
                    run.wait_for(lambda: False, seconds=60)
                if has_ended(target) and run.status() != 0:
                    sent.append((name, role, moment))
        running = role != "driver" and run.outlives(updates=2)
        left += 0 if running else run.end()
    if not running:
        run.start(is_cold=not faults)
    left += run.end()
    backward = sum(a >= b for curve in run.steps() for a, b in itertools.pairwise(curve))
    return {"sent": sent, "lost": not run.is_whole(), "left": left, "backward": backward}


@functools.cache
def unbroken(algorithm: str, layout: str, budget: int) -> list[bytes]:
    """Return the result of a run without faults."""
    with tempfile.TemporaryDirectory() as folder:
        inject_faults(
            run := FaultyRun(Path(folder), algorithm, layout, budget), [], random.Random()
        )
        return run.result()


def try_run(number: int, faults: int) -> collections.Counter[str]:
    """Send random faults to the run of this number, and return its counts."""
    rng = random.Random(number)
    algorithm, layout = ALGORITHMS[number % len(ALGORITHMS)], LAYOUTS[number % len(LAYOUTS)]
    kinds = itertools.product(SIGNALS, ROLES[:1] if layout == "--local" else ROLES, MOMENTS)
    # Ray's workers block SIGINT, so that would have no effect.
    possible = [each for each in kinds if each[0] != "SIGINT" or each[1] == "driver"]
    run = FaultyRun(Path(tempfile.mkdtemp()), algorithm, layout, UPDATE * (7 * faults + 2))
    counts = collections.Counter(["runs", algorithm, layout])
    try:
        outcome = inject_faults(run, rng.choices(possible, k=faults), rng)
    except TimeoutError:
        outcome = {"sent": [], "lost": True, "left": 0, "backward": 0}
    differs = False
    if algorithm not in ASYNCHRONOUS and not outcome["lost"]:
        # With one learner, a run on Ray must also equal the same run in one process.
        twin = layout if layout == LAYOUTS[0] else "--local"
        differs = run.result() != unbroken(algorithm, twin, run.budget)
        counts["runs_compared"] = 1
    failures = outcome["lost"], differs, outcome["left"], outcome["backward"]
    counts.update({"faults": len(outcome["sent"]), **dict(zip(FAILURES, failures, strict=True))})
    counts.update(itertools.chain(*outcome["sent"]))
    print(number, algorithm, layout, f"{counts['faults']} faults", flush=True)
    if any(failures):
        print(f"  Kept in {run.folder}: {outcome}, differs: {differs}", flush=True)
    else:
        shutil.rmtree(run.folder)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--faults-per-run", type=int, default=10)
    parser.add_argument("--at-once", type=int, default=2, help="runs")
    default = Path(__file__).resolve().parents[1] / "results/reference/faults.json"
    parser.add_argument("--out", type=Path, default=default)
    flags = parser.parse_args()
    totals = collections.Counter[str](
        json.loads(flags.out.read_text()) if flags.out.exists() else {}
    )
    lock = threading.Lock()

    def work(numbers: Iterator[int]) -> None:
        while totals["faults"] < flags.faults:
            counts = try_run(next(numbers), flags.faults_per_run)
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
