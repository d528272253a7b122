"""Trains BenchMARL's IPPO or MAPPO on a task of VMAS. It runs with that library's packages.

benchmarl_vmas_peer.py TASK ALGORITHM SEED ENV_STEPS EPISODES GAMES UPDATE MINIBATCH
prints the greedy return and the CPU time of training, as JSON.
"""

import json
import sys
import tempfile
import time

import torch
from benchmarl.algorithms import IppoConfig, MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from torchrl.envs.utils import ExplorationType, set_exploration_type


def main() -> None:
    seed, env_steps, episodes, games, update, minibatch = map(int, sys.argv[3:])
    config = ExperimentConfig.get_from_yaml()
    config.max_n_frames = env_steps
    config.on_policy_n_envs_per_worker = games
    config.on_policy_collected_frames_per_batch = update
    config.on_policy_minibatch_size = minibatch
    config.evaluation = config.render = config.create_json = False
    config.loggers = []
    task = VmasTask[sys.argv[1].upper()].get_from_yaml()
    algorithm = {"ippo": IppoConfig, "mappo": MappoConfig}[sys.argv[2]].get_from_yaml()
    began = time.process_time()
    with tempfile.TemporaryDirectory() as config.save_folder:
        experiment = Experiment(task, algorithm, MlpConfig.get_from_yaml(), seed, config)
        experiment.run()
    seconds = time.process_time() - began
    env = task.get_env_fun(episodes, True, seed, "cpu")()
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        played = env.rollout(task.max_steps(env), experiment.policy, break_when_any_done=False)
    # Only each game's first episode counts, as the first to end would be the shortest.
    ends = played["next", "done"][..., 0].float()
    (group,) = experiment.group_map
    rewards = played["next", group, "reward"].mean((2, 3)) * (ends.cumsum(1) == ends)
    print(json.dumps({"return": rewards.sum(1).mean().item(), "cpu_seconds": seconds}))


if __name__ == "__main__":
    main()
