"""The `submit` command."""

import argparse
import datetime
import os
import sys
from typing import TYPE_CHECKING

from envs import scratch
from harness.commands.flags import SWITCH, Parser
from harness.console.signals import Interrupted, Interrupts
from harness.errors import InputError
from harness.redaction import redact_text
from harness.text import columns, shell_command

if TYPE_CHECKING:
    from harness.cluster.jobs.client import Jobs


def main(arguments: list[str], interrupts: Interrupts) -> int:
    """Submit a job or manage one, and return the exit status."""
    flags, job_command = _parse(arguments)
    # Imported late, so that --help and a mistyped flag are answered at once.
    from harness.cluster.jobs import packing
    from harness.cluster.jobs.client import Jobs
    from harness.commands.submitted import bundle_of, session_for

    if not job_command:
        return _manage(Jobs(flags.address), flags)
    options = [f"--include={each}" for each in flags.include]
    if flags.runtime_env:
        options.append(f"--runtime-env={flags.runtime_env}")
    if flags.python != "python":
        options.append(f"--python={flags.python}")
    with session_for(job_command), scratch.temporary() as folder:
        bundle = bundle_of(job_command, [*_submit_command(flags.address), *options, "--"])
        jobs = Jobs(flags.address)
        jobs.check_version()
        packed = packing.pack(bundle, folder, flags.include, flags.runtime_env, flags.python)
        job = jobs.submit(**packed)
    print(f"Submitted the job {job}.", flush=True)
    if flags.detach:
        print(_how_to_return(jobs, job))
        return 0
    return _follow(jobs, job)


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the flags of `submit`, and the job's command, which follows `--`."""
    parser = Parser(
        "submit",
        usage="%(prog)s --address URL [flags] -- TRAIN_ARGS | -- evaluate ARGS",
        description="Train on a Ray cluster, and exit as the job does.",
    )
    named = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    add = parser.add_argument
    add("--address", default=named, help="the dashboard's, as in http://HEAD:8265", metavar="URL")
    add("--detach", help="leave the job running, and exit", **SWITCH)
    add("--include", help="ship this too", action="append", default=[], metavar="PATH")
    add("--runtime-env", help="more of Ray's runtime_env, such as pip", metavar="FILE")
    add("--python", help="the nodes' (default: python)", default="python", metavar="PATH")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--list", help="list the cluster's jobs", **SWITCH)
    add("--show", help="print a job's log and status", metavar="JOB")
    add("--follow", help="stream a job's log until it ends", metavar="JOB")
    add("--stop", help="save a job's run, and end it", metavar="JOB")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags = parser.parse(arguments[:end])
    job_command = arguments[end + 1 :]
    manages = flags.list or flags.show or flags.follow or flags.stop
    if not flags.address:
        raise InputError("Name the cluster with --address, as in http://HEAD:8265.")
    if bool(manages) == bool(job_command):
        raise InputError("Give either `-- TRAIN_ARGS`, or one of --list, --show, --follow, --stop.")
    if manages and (flags.detach or flags.include or flags.runtime_env):
        raise InputError("--detach, --include and --runtime-env are for a new job. Drop them.")
    return flags, job_command


def _manage(jobs: "Jobs", flags: argparse.Namespace) -> int:
    """Carry out `--list`, `--show`, `--follow` or `--stop`."""
    from harness.cluster.jobs.packing import ENTRY_FILE

    if flags.list:
        rows = [["job", "status", "started", "command"]]
        for job in jobs.all():
            started = datetime.datetime.fromtimestamp((job.start_time or 0) / 1000)
            command = redact_text(job.entrypoint.rpartition(f"{ENTRY_FILE} ")[2])
            rows.append([job.submission_id, job.status.value.lower(), f"{started:%F %R}", command])
        print("\n".join(columns(rows)))
        return 0
    job = flags.show or flags.follow or flags.stop
    info = jobs.info(job)
    if flags.follow:
        return _follow(jobs, job)
    if flags.stop and not info.status.is_terminal():
        seen = len(jobs.log(job))
        jobs.stop(job)
        jobs.follow(job, seen)
    elif flags.show:
        print(jobs.log(job), end="")
    print(f"Job {job}: {jobs.info(job).status.value.lower()}.")
    return 0


def _follow(jobs: "Jobs", job: str) -> int:
    try:
        return jobs.follow(job)
    except Interrupted as interrupt:
        print(f"\nThe job goes on. {_how_to_return(jobs, job)}", file=sys.stderr)
        return 128 + interrupt.number


def _how_to_return(jobs: "Jobs", job: str) -> str:
    follow, stop = (
        shell_command([*_submit_command(jobs.address), f, job]) for f in ("--follow", "--stop")
    )
    return f"To follow it, or to save and stop it:\n  {follow}\n  {stop}"


def _submit_command(address: str) -> list[str]:
    return ["python", "-m", "harness.submit", "--address", address]
