"""Measures the time that an env step costs, on each engine and with code of a user's.

It trains in one process, on one core. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from safetensors.numpy import load_file
from timing import REFERENCE, ROOT, record
from works import WORKS

# The number of updates of each work.
UPDATES = {
    **{"reference": 16, "lstm": 5, "pixels": 4, "lua": 4},
    **{"shaping": 16, "function": 16, "hook": 16, "end_hook": 16},
}


def measure(name: str) -> dict[str, float]:
    """Return the times of one env step after the first update, and the size of the weights."""
    games = 1 if name == "lua" else 16
    settings = {"resources": {"runners": 1, "envs_per_runner": games}}
    work = WORKS[name].changed({**settings, "stop.iterations": UPDATES[name]})
    with tempfile.TemporaryDirectory() as results:
        subprocess.run(
            [*work.command(results), "--local"], cwd=ROOT, check=True, capture_output=True
        )
        run = Path(results, "work/run")
        first, *lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        weights = load_file(run / "policies/shared/latest.safetensors")
    env_steps = lines[-1]["env_steps"] - first["env_steps"]
    whole, learning = (
        1000 * sum(line["update_seconds"][part] for line in lines) / env_steps
        for part in ("total", "learning")
    )
    return {
        "playing_ms_per_env_step": round(whole - learning, 3),
        "learning_ms_per_env_step": round(learning, 3),
        "gradient_bytes": sum(array.nbytes for array in weights.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=UPDATES, default=list(UPDATES))
    parser.add_argument("--out", type=Path, default=REFERENCE / "costs.json")
    flags = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    for name in flags.works:
        figures = measure(name)
        print(name, figures, flush=True)
        record(flags.out, name, figures)


if __name__ == "__main__":
    main()
