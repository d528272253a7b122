"""Trains, interrupts, resumes and exports on Windows, through Ray.

Run it with the Python in .venv. Arguments choose among the checks.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import onnx
import psutil

from harness.exporting import contract

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 900
# Windows sends Ctrl-C to all that share a console, so a helper joins the command's own.
PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def harness(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "harness", *arguments]


def finish(command: list[str] | str) -> str:
    """Run a command, which is for cmd if it is a string, and return its output."""
    with running(command) as process:
        return output_of(process, status=0)


@contextlib.contextmanager
def running(command: list[str] | str) -> Iterator[psutil.Popen]:
    """Start a command in a console of its own, with its output in the file `output`."""
    with Path("output").open("wb") as output:
        process = psutil.Popen(
            command,
            shell=isinstance(command, str),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()


def output_of(process: psutil.Popen, status: int) -> str:
    """Wait for a command, and return its output. It must end with `status`."""
    ended_with = process.wait(SECONDS)
    text = Path("output").read_text(errors="replace")
    assert ended_with == status and "Traceback" not in text, f"Status {ended_with}: {text}"
    return text


def interrupt_and_resume(run: Path, *flags: str) -> None:
    """Press Ctrl-C after the first update, and finish the run with the command that it prints."""
    log, deadline = run / "metrics.jsonl", time.monotonic() + SECONDS
    with running(harness("train", *flags, "--run-id", run.name)) as process:
        while not (log.exists() and log.stat().st_size):
            assert process.poll() is None and time.monotonic() < deadline, output_of(process, 130)
            time.sleep(0.1)
        family = process.children(recursive=True)
        subprocess.check_call([sys.executable, "-c", PRESS_CTRL_C, str(process.pid)])
        resume = output_of(process, status=130).splitlines()[-1].strip()
    _, left = psutil.wait_procs(family, timeout=20)
    assert not left, f"Left behind: {left}"
    assert "Resuming from" in finish(resume)
    assert json.loads((run / "summary.json").read_text())["status"] == "finished"


def compiled_substrate() -> None:
    """clean_up ends with the same weights after Ctrl-C and a resume as without them."""
    flags = "--exp", "clean_up", "--set", "stop.env_steps=60k"
    runs = Path("results/clean_up/whole"), Path("results/clean_up/resumed")
    finish(harness("train", *flags, "--run-id", "whole"))
    interrupt_and_resume(runs[1], *flags)
    whole, resumed = (next(run.glob("policies/shared/*.safetensors")).read_bytes() for run in runs)
    assert whole == resumed
    finish(harness("evaluate", str(runs[1]), "--episodes", "2", "--video"))
    finish(harness("report", *map(str, runs)))


def unity_build() -> None:
    """A stand-in build trains, survives Ctrl-C, and gives a model in Unity's format."""
    subprocess.check_call([sys.executable, ROOT / "tests/players/launchers.py"])
    run = Path("results/unity/run")
    flags = "--exp", "unity", "--env", str(ROOT / "tests/players/balance.exe")
    interrupt_and_resume(run, *flags, "--set", "stop.policy_agent_steps=60k")
    (model,) = run.glob("exports/*.onnx")
    written = model.read_bytes()
    model.unlink()
    finish(harness("export", str(run)))
    assert model.read_bytes() == written
    assert contract.breaches(onnx.load_from_string(written)) == []


def main() -> int:
    checks = {check.__name__: check for check in (compiled_substrate, unity_build)}
    passed = dict.fromkeys(sys.argv[1:] or checks, False)
    for name in passed:
        os.chdir(tempfile.mkdtemp(prefix="a folder "))
        try:
            checks[name]()
            passed[name] = True
        except (AssertionError, psutil.TimeoutExpired, subprocess.SubprocessError):
            traceback.print_exc()
        print(name, "passed" if passed[name] else f"failed in {Path.cwd()}", flush=True)
    return not all(passed.values())


if __name__ == "__main__":
    sys.exit(main())
