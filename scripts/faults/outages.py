"""Submits a run of two workers and a sweep to nodes in network namespaces, and breaks the cluster.

It cuts a link, takes the store away, loses a node, and at last loses the head. Both jobs must say
what happens, and end whole on a new cluster. It needs Linux and SeaweedFS's `weed`.
"""

import argparse
import contextlib
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from slow_runs import ROOT, UPDATE, Record, require, save, seconds_until, whole, write_project

from harness.store import remote
from harness.store.run_folder import RunFolder
from tests.support import Command
from tests.support.namespaces import NamespaceCluster, become_the_switch, host, ray_flags
from tests.support.servers import s3_store

STORE, RESULTS = "10.77.0.253", "s3://runs/outages"
SHORT_CUT_SECONDS, STORE_AWAY_SECONDS = 10, 150
JOBS = {
    "workers": ["--num-learners=2"],
    "sweep": ["--num-workers=0", "--set=sweep.parameters={seed: [0, 1]}"],
}
# The job of each run, by the run's folder.
RUNS = {"workers": "workers", "sweep/trial-000": "sweep", "sweep/trial-001": "sweep"}


class Drill:
    """The cluster, and the `submit` command that follows each job."""

    def __init__(self, cluster: NamespaceCluster, stack: contextlib.ExitStack) -> None:
        self.cluster, self._stack = cluster, stack
        self.jobs: dict[str, Command] = {}
        self.head = 0

    def start_head(self) -> None:
        """Start a head without CPUs, as on Kubernetes."""
        self.head = self.cluster.add_node()
        self._start(self.head, 0, "--head", "--dashboard-host=0.0.0.0")

    def start_node(self, cpus: int) -> int:
        """Start a node, and return its number."""
        self._start(node := self.cluster.add_node(), cpus, f"--address={host(self.head)}:6379")
        return node

    def submit(self, job: str, *more: str) -> None:
        """Submit a job by the command that starts or resumes it, and follow it."""
        flags = ["--address", self.cluster.url, "--", "--exp=slow.yaml", *JOBS[job]]
        flags += ["--results-dir", RESULTS, "--run-id", job, "--resume-or-start", *more]
        command = Command(self.cluster.folder, *flags, name="submit")
        self.jobs[job] = self._stack.enter_context(command)

    def stored(self) -> dict[str, int]:
        """Return the env steps that the store has of each run."""
        for name, job in self.jobs.items():
            require(job.process.poll() is None, f"{name} has ended: {job.output}")
        contents = {run: remote.get(_place(run) / "summary.json") for run in RUNS}
        return {run: json.loads(text or "{}").get("env_steps", 0) for run, text in contents.items()}

    def until_trained(self, what: str, runs: list[str], updates: int = 1) -> int:
        """Wait until the store has more updates of these runs, and return the seconds."""
        before = self.stored()

        def has_trained() -> bool:
            time.sleep(3)
            now = self.stored()
            return all(now[run] >= before[run] + updates * UPDATE for run in runs)

        return seconds_until(what, has_trained)

    def all_say(self, text: str) -> Callable[[], bool]:
        """Return the condition that every job has printed this."""
        return lambda: all(text in job.output for job in self.jobs.values())

    def _start(self, node: int, cpus: int, *flags: str) -> None:
        disk = str(self.cluster.disk)
        every = [*flags, *ray_flags(node, cpus)]
        self.cluster.start_rays({node: every}, TMPDIR=disk, RAY_TMPDIR=disk)


def _place(run: str) -> Path:
    return remote.locate(f"{RESULTS}/slow/{run}")


def _set_store(action: str) -> None:
    subprocess.run(["ip", "address", action, f"{STORE}/32", "dev", "bridge0"], check=True)


def break_everything(drill: Drill, record: Record) -> None:
    """Do one fault after the other, and note in `record` what came of each."""
    cluster, every = drill.cluster, list(RUNS)
    drill.start_head()
    first, second = drill.start_node(cpus=1), drill.start_node(cpus=1)
    drill.submit("workers")
    seconds_until("The workers are placed", drill.all_say("The runners are on 2 nodes"))
    of_the_sweep = drill.start_node(cpus=2)
    drill.submit("sweep")
    drill.until_trained("The sweep trains", every)

    cluster.set_link(second, is_up=False)
    time.sleep(SHORT_CUT_SECONDS)
    cluster.set_link(second, is_up=True)
    before = drill.stored()
    _set_store("del")
    away_at = time.monotonic()
    told = seconds_until("The store is missed", drill.all_say("Uploading is tried again"))
    time.sleep(max(0, STORE_AWAY_SECONDS - told))
    _set_store("add")
    away = round(time.monotonic() - away_at)
    caught_up = seconds_until("The store has caught up", drill.all_say("has caught up"))
    gained = {run: (now - before[run]) // UPDATE for run, now in drill.stored().items()}
    require(min(gained.values()) > 10, f"training stood still without the store: {gained}")
    record["short_cut"] = {"seconds": SHORT_CUT_SECONDS, "restarts": _restarts(drill)}
    record["store"] = {"seconds_away": away, "told_after": told, "caught_up_after": caught_up}
    record["store"]["updates_meanwhile"] = gained

    cluster.set_link(second, is_up=False)
    cluster.cut_power(of_the_sweep)
    lost_at = time.monotonic()
    spare = drill.start_node(cpus=3)
    seconds_until("The nodes are missed", drill.all_say("starts again from its last update"))
    told = round(time.monotonic() - lost_at)
    cluster.set_link(second, is_up=True)
    drill.until_trained("All train again", every, updates=2)
    stored_after = round(time.monotonic() - lost_at)
    record["link_and_node"] = {"told_after": told, "stored_updates_after": stored_after}

    saved = drill.stored()
    cluster.cut_power(drill.head)
    jobs = drill.jobs.values()
    told = seconds_until("The head is missed", lambda: all(j.process.poll() for j in jobs))
    record["head"] = {"told_after": told, "statuses": [job.finish() for job in jobs]}
    require(drill.all_say("Ray's Jobs API at")(), "submit has not said why it ended")
    for node in (first, second, spare):
        cluster.cut_power(node)
    drill.start_head()
    drill.start_node(cpus=4)
    for job in JOBS:
        budget = max(saved[run] for run in RUNS if RUNS[run] == job) + 4 * UPDATE
        drill.submit(job, f"--set=stop.env_steps={budget}")
    seconds_until("The jobs have ended", lambda: all(j.process.poll() is not None for j in jobs))
    require(not any(job.finish() for job in jobs), "a job has failed")
    record["runs"] = {run: whole(remote.fetch(_place(run), without=())) for run in RUNS}
    for run, facts in record["runs"].items():
        facts["resumed_at"] = RunFolder(_place(run)).summary()["attempts"][-1]["env_steps"]
        require(facts["status"] == "finished" and facts["resumed_at"], f"{run} began anew")
        facts["stored_when_the_head_was_lost"] = saved[run]


def _restarts(drill: Drill) -> int:
    return sum(job.output.count("starts again") for job in drill.jobs.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "results/reference/clusters.json")
    flags = parser.parse_args()
    become_the_switch()
    _set_store("add")
    with contextlib.ExitStack() as stack:
        os.environ.update(stack.enter_context(s3_store(STORE)))
        drill = Drill(stack.enter_context(NamespaceCluster()), stack)
        write_project(drill.cluster.folder)
        record: Record = {"is_complete": False}
        try:
            break_everything(drill, record)
            record["is_complete"] = True
        finally:
            save(flags.out, "outages", record)
            for name, job in drill.jobs.items():
                print(f"--- {name}\n{job.output}")


if __name__ == "__main__":
    main()
