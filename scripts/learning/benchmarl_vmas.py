"""Trains IPPO and MAPPO on two tasks of VMAS, here and in BenchMARL, and compares them.

The side `ours` has our default network, and `ours_alike` has BenchMARL's network and settings.
Each run is stored when it ends, and the same command goes on with those that are left. BenchMARL
and VMAS must be on PYTHONPATH.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmarl.algorithms import IppoConfig, MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from torchrl.envs.utils import ExplorationType, set_exploration_type

import harness

ROOT = Path(__file__).resolve().parents[2]
SIDES = ("benchmarl", "ours", "ours_alike")
ALGORITHMS = {"ippo": ("ppo", IppoConfig), "mappo": ("mappo", MappoConfig)}
# The agents that BenchMARL gives each task. Its other arguments are VMAS's defaults.
TASKS = {"navigation": 3, "balance": 4}
EPISODES = 200
# BenchMARL's defaults, in env steps
UPDATE, MINIBATCH = 6000, 400
# In place of its 10 games, 45 epochs and rate of 5e-5, with which it takes four times as long.
GAMES, EPOCHS, LEARNING_RATE = 60, 10, 3e-4
# What the side `ours` has in their place. Our MAPPO's critic is dear, so that takes fewer epochs.
OWN = {"learning_rate": {"start": 4e-3, "end": 2e-4}, "normalize_rewards": True}
OWN_STEPS = {"ippo": {"epochs": 4}, "mappo": {"epochs": 2, "minibatch_size": 512}}

# The CPU time at the end of each update of this process's run.
update_ends: list[float] = []


class Clock(RLlibCallback):
    def on_train_result(self, **kwargs: Any) -> None:
        update_ends.append(time.process_time())


class PeersClock(Callback):
    def on_train_end(self, *_: Any) -> None:
        update_ends.append(time.process_time())


def our_spec(task: str, algorithm: str, is_alike: bool) -> dict[str, Any]:
    """Return a spec with the same games, updates and discounts as BenchMARL's."""
    network = {"hidden": [256, 256], "activation": "tanh", "shared_trunk": False}
    alike = {
        "learning_rate": LEARNING_RATE,
        "max_gradient_norm": 5,
        "value_weight": 1,
        "epochs": EPOCHS,
    }
    args = {"scenario": task, "max_steps": 100, "n_agents": TASKS[task]}
    return {
        "env": {"factory": "vmas:make_env", "args": args},
        "network": network if is_alike else {},
        "algorithm": {
            "name": ALGORITHMS[algorithm][0],
            "gae_lambda": 0.9,
            "entropy": 0,
            "env_steps_per_update": UPDATE,
            "minibatch_size": MINIBATCH * TASKS[task],
            **(alike if is_alike else OWN | OWN_STEPS[algorithm]),
        },
        "resources": {"envs_per_runner": GAMES, "learners": 1, "threads": 1},
        "callbacks": "__main__:Clock",
        "report": False,
    }


def our_policy(spec: dict[str, Any], folder: str) -> Any:
    """Train here, and return the greedy policy in the form that TorchRL plays."""
    run = harness.run(spec, results_dir=folder, local=True, quiet=True).folder
    policy = harness.load_policy(run / "policies/shared")

    def act(step: Any) -> Any:
        seen = step["agents", "observation"]
        actions = policy.act(dict(enumerate(seen.flatten(0, 1).numpy())), greedy=True)
        rows = torch.from_numpy(np.stack(list(actions.values())))
        return step.set(("agents", "action"), rows.unflatten(0, seen.shape[:2]))

    return act


def peers_policy(task: Any, algorithm: str, seed: int, env_steps: int, folder: str) -> Any:
    """Train in BenchMARL, and return its policy."""
    config = ExperimentConfig.get_from_yaml()
    config.max_n_frames, config.save_folder = env_steps, folder
    config.on_policy_n_envs_per_worker = GAMES
    config.on_policy_n_minibatch_iters, config.lr = EPOCHS, LEARNING_RATE
    config.evaluation = config.render = config.create_json = False
    config.loggers = []
    method, model = ALGORITHMS[algorithm][1].get_from_yaml(), MlpConfig.get_from_yaml()
    experiment = Experiment(task, method, model, seed, config, callbacks=[PeersClock()])
    experiment.run()
    return experiment.policy


def greedy_return(task: Any, policy: Any) -> float:
    """Return the mean return per capita. Every policy is given the same starts."""
    env = task.get_env_fun(EPISODES, True, 12345, "cpu")()
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        played = env.rollout(
            task.max_steps(env), policy, break_when_any_done=False, trust_policy=True
        )
    # Only each game's first episode counts, as the first to end would be the shortest.
    ends = played["next", "done"][..., 0].float()
    (group,) = env.group_map
    rewards = played["next", group, "reward"].mean((2, 3)) * (ends.cumsum(1) == ends)
    return float(rewards.sum(1).mean())


def measure(side: str, task: str, algorithm: str, seed: int, env_steps: int) -> dict[str, float]:
    """Make one run, and return its score and its rate after the first update."""
    torch.set_num_threads(1)
    game = VmasTask[task.upper()].get_from_yaml()
    with tempfile.TemporaryDirectory() as folder:
        if side == "benchmarl":
            policy = peers_policy(game, algorithm, seed, env_steps, folder)
        else:
            spec = our_spec(task, algorithm, side == "ours_alike")
            policy = our_policy(spec | {"seed": seed, "stop": {"env_steps": env_steps}}, folder)
    rate = UPDATE * (len(update_ends) - 1) / (update_ends[-1] - update_ends[0])
    return {"return": greedy_return(game, policy), "env_steps_per_cpu_second": rate}


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print each setting's returns by seed, and its mean return and rate."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        key = row["task"], row["algorithm"], row["env_steps"], row["side"]
        groups.setdefault(key, []).append(row)
    for key, own in sorted(groups.items()):
        scores = [round(row["return"], 2) for row in own]
        rate = statistics.fmean(row["env_steps_per_cpu_second"] for row in own)
        print(*key, f"{statistics.fmean(scores):.2f} {scores}, {rate:,.0f} env steps a CPU second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=10, help=f"each of {UPDATE} env steps")
    parser.add_argument("--out", type=Path, default=ROOT / "results/reference/vmas.json")
    flags = parser.parse_args()
    rows = json.loads(flags.out.read_text()) if flags.out.exists() else []
    for seed, task, algorithm, side in itertools.product(
        flags.seeds, flags.tasks, flags.algorithms, flags.sides
    ):
        run = {"side": side, "task": task, "algorithm": algorithm, "seed": seed}
        run["env_steps"] = flags.updates * UPDATE
        if not any(run.items() <= row.items() for row in rows):
            # A fork has the imports already, and no run changes torch's settings for the next.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                rows.append(run | pool.apply(measure, kwds=run))
            flags.out.write_text(json.dumps(rows, indent=1) + "\n")
    print_table(rows)


if __name__ == "__main__":
    main()
