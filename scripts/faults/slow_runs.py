"""What `outages.py` and `schedulers.py` share: a run that mostly sleeps, and a record of checks."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from tests.support import QUICK, lines, summary  # noqa: E402

UPDATE = 40
Record = dict[str, Any]
_GAME = """
import os, socket, time
from envs.probes import Identity

HOARD = []

class Slow(Identity):
    def step(self, actions):
        time.sleep(0.1)
        if os.path.exists(f"leak-on-{socket.gethostname()}") and len(HOARD) < 16:
            HOARD.append(b"x" * 2**28)
        return super().step(actions)
"""


def write_project(folder: Path) -> Path:
    """Write a game and the spec `slow.yaml`, which trains until it is stopped. Return that."""
    (folder / "slow.py").write_text(_GAME.replace('f"leak', f'f"{folder}/leak'))
    spec = {key: value for key, value in QUICK.items() if key != "python_path"}
    spec |= {"name": "slow", "env": "slow:Slow", "stop": {"env_steps": 10**9}}
    spec |= {"algorithm": {"env_steps_per_update": UPDATE, "minibatch_size": UPDATE, "epochs": 1}}
    spec |= {"checkpoints": {"every": "20s"}, "resources": {"envs_per_runner": 1}}
    (folder / "slow.yaml").write_text(yaml.safe_dump(spec))
    return folder / "slow.yaml"


def whole(run: Path) -> Record:
    """Return a run's totals. Exit unless it has logged each update and each episode once."""
    totals, logged = summary(run), [line["env_steps"] for line in lines(run)]
    expected = list(range(UPDATE, totals["env_steps"] + 1, UPDATE))
    require(logged == expected, f"{run.name} has the updates {logged}")
    episodes = len(lines(run, "episodes.jsonl"))
    require(episodes == totals["episodes"], f"{run.name} has logged {episodes} episodes")
    facts = {key: totals[key] for key in ("status", "env_steps", "restarts")}
    return facts | {"attempts": len(totals["attempts"])}


def require(holds: object, problem: str) -> None:
    """Exit with the problem unless something holds."""
    if not holds:
        sys.exit(f"Failed: {problem}")


def seconds_until(what: str, condition: Callable[[], object], limit: float = 900) -> int:
    """Wait for a condition, say so, and return the seconds that it took."""
    start = time.monotonic()
    while not condition():
        require(time.monotonic() - start < limit, f"this has not come true: {what}")
        time.sleep(1)
    print(f"{what}: after {(seconds := round(time.monotonic() - start))} s", flush=True)
    return seconds


def save(file: Path, part: str, figures: Record) -> None:
    """Put one part's figures into the record."""
    record = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(record | {part: figures}, indent=1) + "\n")
    print(part, json.dumps(figures))
