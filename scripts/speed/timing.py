"""Times commands from outside, in alternating rounds, and records the figures."""

import contextlib
import functools
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from harness.spec.machine import available_cores

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "results/reference"
Figures = dict[str, float]
# Loopback addresses and no usage report for stock Ray either.
_QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
}


def variables_for(checkout: Path) -> dict[str, str]:
    """Return a timed command's environment, in which Ray's workers too import that checkout."""
    return os.environ | _QUIET | {"PYTHONPATH": str(checkout)}


def time_updates(
    command: list[str],
    log: Path,
    seconds: float,
    folder: Path = ROOT,
    cores: int | None = None,
    busy_programs: int = 0,
) -> Figures:
    """Time a command that adds a line with `env_steps` to `log` at each update.

    The rate runs from the first update to the first one that is `seconds` later, or to the last.
    The command runs in `folder` on so many cores, beside programs that start with the rate.
    """
    with tempfile.TemporaryFile("w+") as output, contextlib.ExitStack() as running:
        start = time.monotonic()
        process = running.enter_context(_started(command, cores, cwd=folder, stdout=output))
        # The time, the env steps and the CPU time, at each update that was seen.
        seen: list[tuple[float, int, tuple[float, float]]] = []
        for env_steps in _updates(process, log):
            now = time.monotonic()
            is_last = bool(seen) and now - seen[0][0] >= seconds
            cpu = _cpu_seconds(process) if is_last or not seen else seen[0][2]
            seen.append((now, env_steps, cpu))
            if is_last:
                break
            for _ in range(busy_programs if len(seen) == 1 else 0):
                running.enter_context(_started([sys.executable, "-c", "while True: pass"], cores))
        if process.returncode or len(seen) < 2:
            output.seek(0)
            sys.exit(f"{command} failed, or made fewer than two updates:\n{output.read()[-3000:]}")
    (began, first, cpu_before), (ended, last, cpu_after) = seen[0], seen[-1]
    figures = {
        "first_update_seconds": round(began - start, 1),
        "env_steps_per_second": round((last - first) / (ended - began), 1),
    }
    if (total := cpu_after[1] - cpu_before[1]) > 0:  # A command that has ended has no times.
        figures["busy_cores"] = round(total / (ended - began), 2)
        figures["drivers_share"] = round((cpu_after[0] - cpu_before[0]) / total, 4)
    return figures


@contextlib.contextmanager
def _started(command: list[str], cores: int | None, **options: Any) -> Iterator[psutil.Popen]:
    """Run a command on the first so many of this process's cores, until the block ends."""
    if cores:
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        options["preexec_fn"] = functools.partial(os.sched_setaffinity, 0, allowed)
    variables = variables_for(options.get("cwd", ROOT))
    process = psutil.Popen(command, env=variables, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait()


def _updates(process: psutil.Popen, log: Path) -> Iterator[int]:
    """Yield the newest `env_steps` whenever the log has grown, until the process ends."""
    position, is_running = 0, True
    while is_running:
        time.sleep(0.02)
        is_running = process.poll() is None
        if log.exists() and log.stat().st_size > position:
            with log.open("rb") as file:
                file.seek(position)
                *lines, _ = file.read().split(b"\n")
            position += sum(len(line) + 1 for line in lines)
            if lines:
                yield json.loads(lines[-1])["env_steps"]


def _cpu_seconds(process: psutil.Process) -> tuple[float, float]:
    """Return the CPU time of a process, and that of it and all its descendants."""
    seconds = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                seconds.append(sum(each.cpu_times()[:2]))
    return sum(seconds[:1]), sum(seconds)


def alternate(sides: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, list[Figures]]:
    """Measure the sides in turn, so many times, and return each one's figures."""
    runs: dict[str, list[Figures]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, measure in sides.items():
            runs[side].append(measure())
            print(" ", side, runs[side][-1], flush=True)
    return runs


def ratios(runs: list[Figures], others: list[Figures]) -> Figures:
    """Return the median ratio over the pairs, of the rate and the start-up that both have."""
    names = [name for name in others[0] if name.endswith(("_per_second", "_seconds"))]
    pairs = list(zip(runs, others, strict=True))
    return {
        name: round(statistics.median(a[name] / b[name] for a, b in pairs), 2) for name in names
    }


def record(file: Path, name: str, figures: Mapping[str, Any]) -> None:
    """Put one row into a JSON file, with the machine that it was measured on."""
    about = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", about.read_text()) if about.exists() else None
    machine = {"cpu": model[1] if model else platform.processor(), "cores": available_cores()}
    rows = json.loads(file.read_text()) if file.exists() else {}
    rows[name] = {**machine, **figures}
    file.write_text(json.dumps(rows, indent=1, ensure_ascii=False) + "\n")
