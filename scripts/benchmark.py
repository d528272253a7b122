"""Speed on the reference work, as a ratio to stock RLlib. Run it with nothing else running.

Both sides are timed from outside, by when a line for each update appears in their log.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent


def measure(command: list[str], log: Path) -> dict[str, float]:
    # Loopback addresses and no usage report for the peer either.
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    quiet["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
    times: list[float] = []
    with tempfile.TemporaryFile("w+") as output:
        start = time.monotonic()
        process = subprocess.Popen(command, env=os.environ | quiet, stdout=output, stderr=output)
        running = True
        while running:
            time.sleep(0.05)
            running = process.poll() is None
            lines = log.read_bytes().count(b"\n") if log.exists() else 0
            times += [time.monotonic() - start] * (lines - len(times))
        if process.returncode != 0:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read()[-3000:]}")
    env_steps = [json.loads(line)["env_steps"] for line in log.read_text().splitlines()]
    return {
        "first_update_seconds": round(times[0], 1),
        "env_steps_per_second": round((env_steps[-1] - env_steps[0]) / (times[-1] - times[0]), 1),
    }


def ours(updates: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--results-dir", folder, "--run-id", "run", "--set", f"stop.iterations={updates}"]
        command = [sys.executable, "-m", "harness.train", "--exp", "benchmark", *flags]
        return measure(command, Path(folder, "benchmark", "run", "metrics.jsonl"))


def stock(updates: int, envs: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "updates.jsonl")
        arguments = [SCRIPTS / "stock_rllib.py", envs, updates, log]
        return {"envs_per_runner": envs, **measure([sys.executable, *map(str, arguments)], log)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=7)
    parser.add_argument("--envs", type=int, nargs="+", default=[1, 2, 4, 8], help="the peer's")
    parser.add_argument("--out", type=Path, default=SCRIPTS.parent / "results/reference/speed.json")
    flags = parser.parse_args()
    runs: dict[str, list[dict[str, float]]] = {"ours": [], "stock": []}
    for envs in flags.envs:
        runs["stock"].append(stock(flags.updates, envs))
        runs["ours"].append(ours(flags.updates))
        print({side: measured[-1] for side, measured in runs.items()}, flush=True)

    # Our median against the peer's best, separately for each figure.
    def ratio(figure: str, best: Callable[[Iterable[float]], float]) -> float:
        median = statistics.median(run[figure] for run in runs["ours"])
        return round(float(median / best(run[figure] for run in runs["stock"])), 2)

    ratios = {
        "throughput_ratio": ratio("env_steps_per_second", max),
        "first_update_ratio": ratio("first_update_seconds", min),
    }
    print(ratios)
    record = {**ratios, "cores": os.cpu_count(), "updates": flags.updates, **runs}
    flags.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
