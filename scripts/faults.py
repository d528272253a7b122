"""Sends random signals to runs at chosen moments, and resumes each run to its budget.

Counts runs lost, processes left behind, steps that repeat or go backward in any output, and runs
that end otherwise than an unbroken one. A --seed above 0 adds its counts to those in --out.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

import harness

SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL")
ROLES = ("driver", "runner", "learner")
MOMENTS = ("start-up", "sampling", "learning", "saving")
ALGORITHMS = ("ppo", "mappo", "poca", "dqn", "sac", "vdn", "qmix", "appo", "impala")
# These sample ahead, so they do not repeat.
ASYNCHRONOUS = ("appo", "impala")
# A run has two learners, has one, or is a single process.
LAYOUTS = ("--num-learners=2", "--num-learners=1", "--local", "--local")
UPDATE = 400
TRIAL_TITLES = ("ray::Trial", "ray::ResourceTrainable")

# A network large enough that learning and saving take a while, and a checkpoint at every update.
SPEC = f"""
name: faults
env: {{substrate: commons_harvest__open, players: 2, max_length: 70}}
network: {{hidden: [512, 512]}}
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

    def start(self) -> None:
        """Start or resume the run."""
        for name in ("sampled", "began"):
            (self.folder / name).write_text("")
        command = [sys.executable, "-m", "harness.train", *self.flags]
        with (self.folder / "output").open("a") as output:
            resume = ["--resume"] if self.run.exists() else []
            self.driver = psutil.Popen([*command, *resume], stdout=output, stderr=output)

    def marks(self, name: str) -> int:
        """Return how often the callback has marked this event since the last start."""
        return (self.folder / name).stat().st_size

    def is_saving(self) -> bool:
        """Return whether the newest checkpoint is half written."""
        folders = (self.run / "checkpoints").glob("*[0-9]")
        newest = max(folders, default=None)
        return newest is not None and not (newest / "manifest.json").exists()

    def wait_for(
        self, condition: Callable[[], object], seconds: float = 300, pause: float = 0.002
    ) -> bool:
        """Wait until `condition` holds, and return False if the run ends or time runs out first."""
        deadline = time.monotonic() + seconds
        listed_at = 0.0
        while self.driver.poll() is None and time.monotonic() < deadline:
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
            reached = self.wait_for(lambda: self.marks("sampled") >= 4)
            time.sleep(rng.uniform(0.02, 0.1))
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
        if self.driver.poll() is None:
            self.driver.kill()
            raise SystemExit(f"The run in {self.folder} hangs.")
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
            (self.driver.returncode, summary["status"]) == (0, "finished")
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
            run.start()
        if target := run.reach(moment, role, rng):
            with contextlib.suppress(psutil.NoSuchProcess):
                target.send_signal(signal.Signals[name])
                run.wait_for(functools.partial(has_ended, target), seconds=60)
                # It counts if the process has ended, and not merely because the run was done.
                if has_ended(target) and run.driver.poll() != 0:
                    sent.append((name, role, moment))
        running = role != "driver" and run.outlives(updates=2)
        left += 0 if running else run.end()
        print(name, role, moment, "went on" if running else run.driver.returncode, flush=True)
    if not running:
        run.start()
    left += run.end()
    backward = sum(a >= b for curve in run.steps() for a, b in itertools.pairwise(curve))
    return {"sent": sent, "lost": not run.is_whole(), "left": left, "backward": backward}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--faults-per-run", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    default = Path(__file__).resolve().parents[1] / "results/reference/faults.json"
    parser.add_argument("--out", type=Path, default=default)
    flags = parser.parse_args()
    rng = random.Random(flags.seed)
    record = json.loads(flags.out.read_text()) if flags.seed else {}
    totals = collections.Counter[str](record)
    budget = UPDATE * (5 * flags.faults_per_run + 2)
    unbroken = {}
    while totals["faults"] < record.get("faults", 0) + flags.faults:
        number = totals["runs"]
        setting = ALGORITHMS[number % len(ALGORITHMS)], LAYOUTS[number % len(LAYOUTS)]
        roles = ROLES[:1] if setting[1] == "--local" else ROLES
        # Ray's workers block SIGINT, so that would have no effect.
        kinds = itertools.product(SIGNALS, roles, MOMENTS)
        possible = [each for each in kinds if each[0] != "SIGINT" or each[1] == "driver"]
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
            run = FaultyRun(Path(folder), *setting, budget)
            outcome = inject_faults(run, rng.choices(possible, k=flags.faults_per_run), rng)
            differs = False
            if setting[0] not in ASYNCHRONOUS and not outcome["lost"]:
                if setting not in unbroken:
                    inject_faults(twin := FaultyRun(Path(other), *setting, budget), [], rng)
                    unbroken[setting] = twin.result()
                differs = run.result() != unbroken[setting]
                totals["runs_compared"] += 1
            if outcome["lost"] or differs:
                print(setting, Path(folder, "output").read_text())
        failures = {
            "runs_lost": outcome["lost"],
            "runs_that_differ": differs,
            "processes_left": outcome["left"],
            "backward_steps": outcome["backward"],
        }
        totals.update({"runs": 1, "faults": len(outcome["sent"]), **failures})
        totals.update([*setting, *itertools.chain(*outcome["sent"])])
        flags.out.write_text(json.dumps({k: int(n) for k, n in totals.items()}, indent=1) + "\n")
    print(dict(totals))
    sys.exit(any(totals[name] for name in failures))


if __name__ == "__main__":
    main()
