"""Trains each work of `unity_works.yaml` with `mlagents-learn` and with us, in turn.

Both exported models are then scored in the same way. It also times the bare protocol.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from unity_tools import PEER, PLAYERS, ROOT, command_line, free_port, run_peer

from envs.unity.scene import Scene
from envs.unity.settings import Settings
from harness.policy.onnx.runtime import import_onnxruntime
from tests.envs.unity.recordings import lock_expert, write_demo
from tests.players.script import announcement, report, write_messages

OUT = ROOT / "results/reference/unity_speed.json"
WORKS = yaml.safe_load(Path(__file__).with_name("unity_works.yaml").read_text())
SCORED_AREAS = 20
EXCHANGES = 2000


def timed(command: list[Any], folder: Path) -> tuple[str, float]:
    """Run a command in `folder`, and return its output and its seconds."""
    start = time.monotonic()
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout + done.stderr, time.monotonic() - start


def figures(points: list[tuple[float, float]], seconds: float, model: Path) -> dict[str, float]:
    """Return a run's figures. `points` are (agent steps, seconds), one for each update."""
    (first_steps, began), (last_steps, ended) = points[0], points[-1]
    rate = (last_steps - first_steps) / (ended - began)
    return {"agent_steps_per_second": round(rate), "seconds": round(seconds), "score": score(model)}


def train_ours(folder: Path, flags: list[Any]) -> dict[str, float]:
    """Train with marl-harness, and return the `figures`."""
    command = [sys.executable, "-m", "harness.train", "--exp", "config.yaml", *flags]
    _, seconds = timed(command, folder)
    run = folder / "results" / "config" / "run"
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    points = [(line["agent_steps"], line["seconds"]) for line in lines]
    return figures(points, seconds, next(run.glob("exports/*.onnx")))


def train_peer(python: str, folder: Path, flags: list[Any]) -> dict[str, float]:
    """Train with `mlagents-learn`, and return the `figures`."""
    command = [python, PEER, "learn", "config.yaml", *flags, "--base-port", free_port()]
    output, seconds = timed(command, folder)
    found = re.findall(r"Step: (\d+)\. Time Elapsed: ([\d.]+) s", output)
    points = [(float(steps), float(elapsed)) for steps, elapsed in found]
    return figures(points, seconds, next(folder.glob("results/run/*.onnx")))


def score(model: Path) -> float:
    """Return the mean return of each agent's first episode, with sampled actions as in Unity.

    The model has its behaviour's name, and so that of its player.
    """
    onnxruntime = import_onnxruntime()
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(model)
    scene = Scene(Settings(str(PLAYERS / model.stem.lower()), seed=12345, num_areas=SCORED_AREAS))
    entries = scene.reset()
    returns = {entry.agent: 0.0 for entry in entries}
    playing = set(returns)
    while playing:
        asking = [entry for entry in entries if not entry.done]
        seen = {"obs_0": np.array([sensed(entry.observation) for entry in asking])}
        if branches := asking[0].behaviour.branches:
            seen["action_masks"] = np.ones((len(asking), sum(branches)), np.float32)
        (actions,) = session.run(["discrete_actions" if branches else "continuous_actions"], seen)
        entries = scene.step({entry.agent: row for entry, row in zip(asking, actions, strict=True)})
        for entry in (entry for entry in entries if entry.agent in playing):
            returns[entry.agent] += entry.reward + entry.group_reward
            playing -= {entry.agent} if entry.done else set()
    scene.close()
    return round(statistics.fmean(returns.values()), 3)


def sensed(observation: Any) -> Any:
    """Return the only sensor's values, without the mask that discrete actions come with."""
    return observation["obs_0"] if isinstance(observation, dict) else observation


def train_pair(python: str, work: str, seed: int) -> dict[str, Any]:
    """Return both trainers' `figures` for one seed of a work, and the ratio of their speeds."""
    block = WORKS[work] | {"summary_freq": WORKS[work]["max_steps"] // 12}
    player = block.pop("player")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_demo(folder / "expert.demo", expert := lock_expert(episodes=20))
        (folder / "config.yaml").write_text(yaml.safe_dump({"behaviors": {player.title(): block}}))
        flags = ["--env", PLAYERS / player, "--run-id", "run", "--seed", seed, "--no-graphics"]
        ours = train_ours(folder, flags)
        # Unity records each action one step late, and its trainer does not allow for that.
        expert.actions.append(expert.actions.pop(0))
        write_demo(folder / "expert.demo", expert)
        peer = train_peer(python, folder, flags)
    ratio = ours["agent_steps_per_second"] / peer["agent_steps_per_second"]
    return {"seed": seed, "ours": ours, "mlagents_learn": peer, "ratio": round(ratio, 2)}


def protocol_cost(python: str, agents: int, folder: Path) -> dict[str, float]:
    """Return each side's milliseconds for an exchange with a player that repeats one message."""
    reports = {"Still?team=0": [report(number, [0.5] * 8) for number in range(agents)]}
    first = {"reports": reports, "announce": [announcement("Still?team=0", continuous=2)]}
    messages = write_messages(folder, [first, {"reports": reports}])
    settings = Settings(str(PLAYERS / "replay"), [str(messages), "--loop-from", "1", "--quiet"])
    scene = Scene(settings)
    entries, action = scene.reset(), np.array([0.1, -0.1], np.float32)
    start = time.perf_counter()
    for _ in range(EXCHANGES):
        entries = scene.step({entry.agent: action for entry in entries})
    ours = (time.perf_counter() - start) / EXCHANGES
    scene.close()
    theirs = run_peer(python, "time", settings, folder, steps=EXCHANGES)
    return {"ours": round(1000 * ours, 3), "mlagents_envs": round(1000 * theirs, 3)}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--seeds", type=int, default=3, help="pairs of runs")
    options = parser.parse_args()
    record = json.loads(OUT.read_text())
    with tempfile.TemporaryDirectory() as name:
        costs = {agents: protocol_cost(options.python, agents, Path(name)) for agents in (12, 120)}
    record["milliseconds_per_exchange"] = costs
    for work in options.works:
        record[work] = []
        for seed in range(options.seeds):
            record[work].append(train_pair(options.python, work, seed))
            print(work, record[work][-1], flush=True)
            OUT.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
