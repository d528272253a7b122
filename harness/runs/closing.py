"""What a command prints when its run has ended, and the exit status that goes with that."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.console import progress_text
from harness.console.display import Display
from harness.data.trial_result import RunOutcome
from harness.errors import HarnessError
from harness.runs.setup.request import Request
from harness.runs.sweep.summary import describe_sweep
from harness.store import remote
from harness.store.run_folder import LOGS, REPORT, TRIALS, RunFolder
from harness.text import counted, shell_command, with_error
from harness.usercode import copies

# A job's variable: the `submit` command that made it, without the flags that start or resume.
SUBMITTED_AS = "HARNESS_SUBMITTED_AS"
# And its `--env-args`, which take the rest of the line.
SUBMITTED_TAIL = "HARNESS_SUBMITTED_TAIL"


def close(
    run: RunFolder, outcome: RunOutcome, request: Request, display: Display, signal: int | None
) -> int:
    """Print how the run ended and what to do next, and return the exit status."""
    last = [run, *run.phases()][-1]
    for file in last.exports().values():
        display.say(f"ONNX model: {file}")
    is_sweep = run.storage.exists(TRIALS)
    if is_sweep:
        for line in describe_sweep(run):
            display.say(line)
    saved = "Each run is saved as far as it came." if is_sweep else _what_is_saved(last)
    if outcome.status == "interrupted":
        display.say(f"The run was {outcome.reason}. {saved} To resume:")
        display.say(f"  {_resume_command(run, request)}")
        return 128 + (signal or 2)
    report = f" Report: {run.path / REPORT}" if run.storage.exists(REPORT) else ""
    if outcome.status == "failed":
        cause, _, log = outcome.reason.partition("\n")
        if log:
            display.alert(log)
        display.say(f"{saved} Details are in {run.path / LOGS}.{report if is_sweep else ''}")
        if copies.recorded(run):
            display.say("If you mend your own code, add --accept-changes to the next command.")
        display.say(f"To resume once the cause is mended: {_resume_command(run, request)}")
        display.alert(f"Failed: {cause}")
        return 1
    if not is_sweep:
        shown = _final_return(last.summary())
        display.say(f"Return per capita: {shown}. Policies: {last.path / 'policies'}")
    display.say(f"Stopped because {outcome.reason}.{report}")
    if request.as_test and outcome.criterion != "target":
        display.alert("Failed --as-test: the run stopped before it met its target.")
        return 1
    return 0


def _final_return(summary: Mapping[str, Any]) -> str:
    """Return the final return in words, with its error and what it rests on."""
    if (mean := summary.get("return_per_capita")) is None:
        if not summary.get("episodes"):
            return progress_text.NO_EPISODE
        return "no episode has ended since the game last changed"
    error = summary["return_standard_error"]
    basis = f"the last {counted(summary['return_episodes'], 'episode')}"
    if left := summary.get("lessons_left"):
        basis += f", {counted(left, 'lesson')} before the last"
    return f"{with_error(mean, error)} ({'' if error is None else 'standard error, '}over {basis})"


def _resume_command(run: RunFolder, request: Request) -> str:
    place = remote.shown(run.path)
    if submitted := os.environ.get(SUBMITTED_AS):
        tail = os.environ.get(SUBMITTED_TAIL, "")
        return f"{submitted} --resume {shlex.quote(place)} {tail}".rstrip()
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    # -P keeps a user's own `envs` in the working directory from hiding ours.
    safe = ["-P"] if Path("envs").exists() and not Path("envs/description.py").exists() else []
    command = [python, *safe, "-m", "harness.train", "--resume", place]
    if request.local:
        command.append("--local")
    if request.as_test:
        command.append("--as-test")
    if request.address:
        command += ["--address", request.address]
    return shell_command(command)


def _what_is_saved(run: RunFolder) -> str:
    with contextlib.suppress(HarnessError):
        if checkpoint := run.checkpoints.latest()[0]:
            return f"It is saved at {checkpoint.snapshot.env_steps:,} env steps."
    return "It has no checkpoint yet."
