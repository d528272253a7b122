"""What an RLlib user would bring: configs, modules, a connector and callbacks."""

import os
from pathlib import Path

import numpy as np
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import (
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.examples.algorithms.classes.vpg import VPGConfig
from ray.rllib.examples.learners.classes.custom_ppo_loss_fn_learner import (
    PPOTorchLearnerWithWeightRegularizerLoss,
)
from ray.rllib.examples.rl_modules.classes.lstm_containing_rlm import LSTMContainingRLModule
from torch import nn

SMALL = {"fcnet_hiddens": [16]}
CONNECTORS = {
    "flatten": lambda: FlattenObservations(multi_agent=True),
    "filter": lambda: MeanStdFilter(multi_agent=True),
    "rewards": lambda: [
        PrevActionsPrevRewards(multi_agent=True, n_prev_rewards=1),
        FlattenObservations(multi_agent=True),
    ],
}


def ppo(lr=0.02, batch=100, connector=None, width=16):
    config = PPOConfig().env_runners(num_env_runners=0)
    config.training(lr=lr, train_batch_size_per_learner=batch, minibatch_size=batch, num_epochs=4)
    config.training(gamma=0.0 if connector != "flatten" else 0.9, kl_coeff=0.0)
    if connector:
        config.env_runners(env_to_module_connector=lambda *_: CONNECTORS[connector]())
    return config.rl_module(model_config={"fcnet_hiddens": [width]})


def appo():
    config = APPOConfig().env_runners(num_env_runners=0, rollout_fragment_length=10)
    config.training(lr=0.01, gamma=0.0, train_batch_size_per_learner=50, use_circular_buffer=False)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=200)
    return config.rl_module(model_config=SMALL)


def dqn():
    config = DQNConfig().env_runners(num_env_runners=0, rollout_fragment_length=10)
    config.training(
        lr=0.02,
        gamma=0.0,
        epsilon=[[0, 1.0], [1000, 0.0]],
        num_steps_sampled_before_learning_starts=50,
        replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer", "capacity": 1000},
    )
    return config.reporting(min_sample_timesteps_per_iteration=100).rl_module(model_config=SMALL)


def example_algorithm():
    config = VPGConfig().env_runners(num_env_runners=0)
    return config.training(lr=0.03, gamma=0.0, num_episodes_per_train_batch=10)


def example_module_and_learner():
    sizes = {"lstm_cell_size": 16, "dense_layers": [], "max_seq_len": 2}
    config = ppo(lr=0.03).training(gamma=0.9)
    config.learners(
        learner_class=PPOTorchLearnerWithWeightRegularizerLoss,
        learner_config_dict={"regularizer_coeff": 0.001},
    )
    return config.rl_module(rl_module_spec=RLModuleSpec(LSTMContainingRLModule, model_config=sizes))


def with_its_own_game():
    config = ppo().environment("CartPole-v1").debugging(seed=3)
    return config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_: "shared")


def too_large_a_minibatch():
    return ppo().training(minibatch_size=10**6)


def not_a_config():
    return {"lr": 0.1}


class Hooks(RLlibCallback):
    """Logs how often it has been called, and writes down the hooks that have no logger."""

    def __init__(self, file=None):
        self._file = file

    def on_episode_end(self, *, metrics_logger, **kwargs):
        metrics_logger.log_value("ends", 1, reduce="sum")

    def on_checkpoint_loaded(self, *, algorithm, **kwargs):
        self._note("loaded", len(algorithm.get_weights()))

    def on_env_runners_recreated(self, *, env_runner_group, env_runner_indices, **kwargs):
        answering = env_runner_group.foreach_env_runner(lambda runner: runner.worker_index)
        self._note("recreated", env_runner_indices, answering)

    def on_evaluate_start(self, **kwargs):
        self._note("start")

    def on_evaluate_end(self, *, evaluation_metrics, metrics_logger, **kwargs):
        (entry,) = evaluation_metrics.values()
        metrics_logger.log_value("seen", entry["focal_per_capita_return"], reduce="item")
        self._note("end")

    def _note(self, *words):
        if self._file:
            with Path(self._file).open("a") as file:
                print(*words, file=file)


class DiesOnce(RLlibCallback):
    """Ends its runner's process at the second rollout, unless the file exists."""

    def __init__(self, file):
        self._file, self._rollouts = Path(file), 0

    def on_sample_end(self, **kwargs):
        self._rollouts += 1
        if self._rollouts == 2 and not self._file.exists():
            self._file.touch()
            os._exit(1)


class Recording(TorchRLModule, ValueFunctionAPI):
    """Gives its parameters as logits, whatever it sees, and counts its steps from 5."""

    seen = None

    def setup(self):
        self.logits = nn.Parameter(torch.arange(self.model_config["logits"]) / 10)

    def get_initial_state(self):
        return {"steps": {"count": np.full((1, 1), 5.0, np.float32)}}

    def _forward(self, batch, **kwargs):
        Recording.seen = self.observation_space, batch
        count = batch["state_in"]["steps"]["count"]
        steps = self.compute_values(batch).shape
        return {
            "action_dist_inputs": self.logits.expand(*steps, -1),
            "state_out": {"steps": {"count": count + steps[1]}},
        }

    def compute_values(self, batch, embeddings=None):
        return batch["obs"]["choice"] * self.logits[1]
