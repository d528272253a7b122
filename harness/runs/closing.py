"""A run's last words, and the exit status that goes with them."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from harness.errors import HarnessError
from harness.runs import progress_text
from harness.runs.display import Display
from harness.runs.report import Ending
from harness.runs.request import Request
from harness.store.run_folder import LOGS, RunFolder


def close(
    run: RunFolder, ending: Ending, request: Request, display: Display, signal: int | None
) -> int:
    last = [run, *run.phases()][-1]
    for file in last.exports().values():
        display.say(f"ONNX model: {file}")
    if ending.status == "interrupted":
        display.say(f"The run was {ending.reason}. {_what_is_saved(last)} To resume:")
        display.say(f"  {_resume_command(run, request)}")
        return 128 + (signal or 2)
    if ending.status == "failed":
        cause, _, log = ending.reason.partition("\n")
        if log:
            display.alert(log)
        display.say(f"{_what_is_saved(last)} Details are in {last.path / LOGS}.")
        display.say(f"To resume once the cause is mended: {_resume_command(run, request)}")
        display.alert(f"Failed: {cause}")
        return 1
    score = last.summary().get("return_per_capita")
    outcome = progress_text.NO_EPISODE if score is None else progress_text.figure(score)
    display.say(f"Return per capita: {outcome}. Policies: {last.path / 'policies'}")
    display.say(f"Stopped because {ending.reason}.")
    if request.as_test and ending.criterion != "target":
        display.alert("Failed --as-test: the run stopped before it met its target.")
        return 1
    return 0


def _resume_command(run: RunFolder, request: Request) -> str:
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    # -P keeps a user's own `envs` in the working directory from hiding ours.
    safe = ["-P"] if Path("envs").exists() and not Path("envs/description.py").exists() else []
    flags = ["--local"] * request.local + ["--as-test"] * request.as_test
    command = [python, *safe, "-m", "harness.train", "--resume", str(run.path), *flags]
    return subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)


def _what_is_saved(run: RunFolder) -> str:
    with contextlib.suppress(HarnessError):
        if checkpoint := run.checkpoints.latest()[0]:
            return f"It is saved at {checkpoint.snapshot.env_steps:,} env steps."
    return "It has no checkpoint yet."
