"""Trains, and records the return, the memory of all processes and the time per update.

Usage: measure_run.py OUT.json TRAIN_FLAGS...

RSS is summed over processes, so it counts shared libraries once for each. PSS counts them once.
Growth compares the run's last fifth with its second, as the first is warm-up. A fixed calculation
is timed beside the run, to show how the machine's own speed changed.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

CURVE_POINTS = 25


def memory_of(root: psutil.Process) -> dict[str, float]:
    """Return the summed RSS and PSS of a process and its descendants, in GB."""
    total = {"rss": 0.0, "pss": 0.0}
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            used = process.memory_full_info()
            for kind in total:
                total[kind] += getattr(used, kind, 0) / 1e9
    return total


def control_seconds() -> float:
    """Return the CPU time of a fixed calculation."""
    start = time.thread_time()
    sorted(str(number) for number in range(50_000))
    return time.thread_time() - start


def growth(values: list[float]) -> float:
    """Return how much the median of the last fifth exceeds that of the second, as a share."""
    fifth = len(values) // 5
    return round(
        statistics.median(values[-fifth:]) / statistics.median(values[fifth : 2 * fifth]) - 1, 3
    )


def measure(flags: list[str], results: Path) -> dict[str, Any]:
    """Train with these flags, and return the run's figures."""
    command = [sys.executable, "-m", "harness.train", "--results-dir", str(results), *flags]
    process = psutil.Popen(command)
    samples = []
    while process.poll() is None:
        samples.append(memory_of(process) | {"control": control_seconds()})
        time.sleep(3)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    [run] = [path.parent for path in results.glob("*/*/summary.json")]
    summary = json.loads((run / "summary.json").read_text())
    updates = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    curve = updates[:: -max(1, len(updates) // CURVE_POINTS)][::-1]
    return {
        "flags": " ".join(flags),
        **{key: summary[key] for key in ("env_steps", "iterations", "return_per_capita")},
        "seconds": round(summary["seconds"]),
        "peak_rss_gb": round(max(sample["rss"] for sample in samples), 2),
        "peak_pss_gb": round(max(sample["pss"] for sample in samples), 2),
        "rss_growth": growth([sample["rss"] for sample in samples]),
        "update_time_growth": growth([update["update_seconds"]["total"] for update in updates]),
        "control_time_growth": growth([sample["control"] for sample in samples]),
        "curve": {u["env_steps"]: round(u["return_per_capita"] or 0, 1) for u in curve},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record = measure(sys.argv[2:], Path(folder))
    print(record)
    Path(sys.argv[1]).write_text(json.dumps(record, indent=1) + "\n")
