"""Times three things that must grow no faster than their work. Run nothing else meanwhile.

They are MAPPO's update in a large team, resuming a large sweep, and saving a full replay buffer.
"""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from long_logs import seconds

OUT = Path(__file__).resolve().parents[2] / "results/reference/growth.json"
PROBE = {"factory": "envs.probes:Identity"}


def train(folder: Path, name: str, spec: dict[str, Any]) -> Path:
    """Train a spec in one process, and return the run's folder."""
    file = folder / f"{name}.yaml"
    file.write_text(json.dumps(spec | {"report": False, "resources": {"runners": 1}}))
    seconds("train", "--exp", file, "--results-dir", folder, "--run-id", "a", "--local")
    return folder / name / "a"


def updates(run: Path) -> list[dict[str, Any]]:
    """Return a run's lines of metrics."""
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def mappo_update_seconds(folder: Path, agents: int) -> float:
    """Return the median time of an update of 256 env steps."""
    spec = {
        "env": PROBE | {"args": {"players": agents}},
        "algorithm": {"name": "mappo", "env_steps_per_update": 256},
        "stop": {"iterations": 5},
    }
    lines = updates(train(folder, f"team_{agents}", spec))
    return round(statistics.median(line["update_seconds"]["total"] for line in lines), 2)


def sweep_resume_seconds(folder: Path, trials: int) -> float:
    """Return the time of the whole command that resumes a finished sweep."""
    spec = {
        "env": PROBE,
        "network": {"hidden": [4]},
        "algorithm": {"env_steps_per_update": 20},
        "sweep": {"trials": trials, "parameters": {"algorithm.gamma": {"uniform": [0.5, 0.9]}}},
        "stop": {"iterations": 1},
    }
    return seconds("train", "--resume", train(folder, f"sweep_{trials}", spec), "--local")


def saving(folder: Path) -> dict[str, float]:
    """Return what checkpoints cost a run that fills its replay buffer many times over."""
    spec = {
        "env": "clean_up",
        # So few gradients that the whole buffer is new at each checkpoint, which is the worst case.
        "algorithm": {"name": "dqn", "agent_steps_per_gradient": 1024},
        "stop": {"time": "200s"},
    }
    run = train(folder, "saving", spec)
    timers = json.loads((run / "timers.json").read_text())
    newest = max((run / "checkpoints").glob("*[0-9]"))
    return {
        "agent_steps": updates(run)[-1]["agent_steps"],
        "checkpoint_megabytes": round(sum(f.stat().st_size for f in newest.rglob("*")) / 1e6),
        "share": round(timers["children"]["checkpoints"]["seconds"] / timers["seconds"], 4),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        record = {
            "mappo_update_seconds": {n: mappo_update_seconds(folder, n) for n in (20, 50, 100)},
            "sweep_resume_seconds": {n: sweep_resume_seconds(folder, n) for n in (100, 400)},
            "saving": saving(folder),
        }
    OUT.write_text(json.dumps(record, indent=1) + "\n")
    print(OUT.read_text())


if __name__ == "__main__":
    main()
