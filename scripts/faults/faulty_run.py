"""One run whose processes can be found by role, and waited for until a chosen moment."""

import contextlib
import json
import multiprocessing
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

import harness
from harness.commands import run_command

MOMENTS = ("start-up", "sampling", "learning", "saving")
UPDATE = 400
HANG_SECONDS = 15
# How the titles of Ray's processes begin. A lone worker lives in the trial's process.
TITLES = {
    "trial": ("ray::Trial", "ray::ResourceTrainable"),
    "worker": ("ray::_WrappedExecutable",),
    "runner": ("ray::ArrayEnvRunner",),
}

# Small updates and many checkpoints, so that a run passes through every moment often.
SPEC = f"""
name: faults
env: {{substrate: commons_harvest__open, players: 2, max_length: 70}}
network: {{hidden: [96, 96]}}
algorithm: {{env_steps_per_update: {UPDATE}, minibatch_size: 200}}
resources: {{envs_per_runner: 2, runner_threads: false, threads: 1}}
faults: {{max_restarts: 100}}
report: false
checkpoints: {{every_env_steps: {2 * UPDATE}, keep: 2}}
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


@dataclass(frozen=True)
class Layout:
    """How a run is spread over processes."""

    workers: int
    runners: int
    local: bool = False

    def roles(self) -> list[str]:
        """Return the kinds of process that such a run has."""
        has = {
            "trial": True,
            "worker": self.workers > 1,
            "runner": not 1 < self.workers == self.runners,
        }
        return ["driver", *(role for role in TITLES if has[role] and not self.local)]

    def flags(self) -> list[str]:
        sizes = [f"--num-learners={self.workers}", f"--num-workers={self.runners}"]
        return [*sizes, "--local" if self.local else f"--set=faults.hang_timeout={HANG_SECONDS}"]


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

    def __init__(self, folder: Path, algorithm: str, layout: Layout, budget: int) -> None:
        self.folder = folder
        self.layout = layout
        self.budget = budget
        self.run = folder / "faults" / "run"
        self.flags = ["--exp", str(folder / "spec.yaml"), "--results-dir", str(folder)]
        self.flags += ["--run-id", "run", "--algo", algorithm, *layout.flags()]
        if algorithm in ("dqn", "sac", "vdn", "qmix"):
            self.flags.append("--set=algorithm.agent_steps_per_gradient=200")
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

    def target(self, role: str, rng: random.Random) -> psutil.Process | None:
        """Return one of the processes that have this role, if there is one yet."""
        if role == "driver":
            return self.driver
        found = [each for each in self.descendants() if title(each).startswith(TITLES[role])]
        return max(found, key=lambda _: rng.random(), default=None)

    def reach(self, moment: str, role: str, rng: random.Random) -> psutil.Process | None:
        """Wait for the moment, and return the process to signal, or None if the run ended."""
        if moment == "start-up" and role == "driver":
            time.sleep(rng.uniform(0.2, 5 if self.layout.local else 12))
            return self.driver
        self.wait_for(lambda: self.target(role, rng), pause=0.2)
        if moment == "start-up":
            return self.target(role, rng)
        self.wait_for(lambda: self.marks("sampled") > self.layout.runners, pause=0.02)
        target = self.target(role, rng)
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
        """Return whether the run goes on training, as it should after losing a process."""
        goal = self.marks("sampled") + (1 + updates) * self.layout.runners
        return self.wait_for(lambda: self.marks("sampled") >= goal, pause=0.05)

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
        if self.status() != 0:
            return False
        summary = json.loads((self.run / "summary.json").read_text())
        metrics, episodes, events = self.steps()
        harness.load_policy(self.run / "policies" / "shared")
        return bool(
            summary["status"] == "finished"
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
