"""Trains BenchMARL's VDN or QMIX on MPE's simple_spread. It runs with that library's packages.

benchmarl_peer.py ALGORITHM SEED ENV_STEPS EPISODES   prints the greedy return
"""

import sys
import tempfile

import torch
from benchmarl.algorithms import QmixConfig, VdnConfig
from benchmarl.environments import PettingZooTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from torchrl.envs.utils import ExplorationType, set_exploration_type


def main() -> None:
    name, (seed, env_steps, episodes) = sys.argv[1], map(int, sys.argv[2:])
    config = ExperimentConfig.get_from_yaml()
    config.max_n_frames = env_steps
    config.evaluation = config.render = config.create_json = False
    config.loggers = []
    task = PettingZooTask.SIMPLE_SPREAD.get_from_yaml()
    algorithm = {"vdn": VdnConfig, "qmix": QmixConfig}[name].get_from_yaml()
    with tempfile.TemporaryDirectory() as config.save_folder:
        experiment = Experiment(task, algorithm, MlpConfig.get_from_yaml(), seed, config)
        experiment.run()
    env = task.get_env_fun(1, False, seed, "cpu")()
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        rollouts = [env.rollout(task.max_steps(env), experiment.policy) for _ in range(episodes)]
    returns = [each["next", "agent", "reward"].sum(0).mean().item() for each in rollouts]
    print(sum(returns) / episodes)


if __name__ == "__main__":
    main()
