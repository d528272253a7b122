"""The benchmark's peer: stock RLlib PPO over Melting Pot's official `substrate.build`.

Usage: stock_rllib.py WORK ENVS_PER_RUNNER UPDATES ENV_STEPS_PER_UPDATE LOG

It appends a line to LOG after each update.
Stock Ray asks cloud metadata addresses who hosts it when it starts.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv

LSTM = {"use_lstm": True, "lstm_cell_size": 128, "max_seq_len": 32}
NETWORKS: dict[str, dict[str, Any]] = {
    "lstm": LSTM,
    # RLlib has no hidden layers between convolutions and an LSTM, so the last two stand for them.
    # It is spared the previous action.
    "pixels": {
        "conv_filters": [
            *([16, 8, 8, "valid"], [32, 4, 1, "valid"]),
            *([64, 8, 1, "valid"], [64, 1, 1, "valid"]),
        ],
        **LSTM,
    },
}


class OfficialSubstrate(MultiAgentEnv):
    """Melting Pot's own wrapper as a `MultiAgentEnv`, with only the RGB observation."""

    def __init__(self, config: Any) -> None:
        # The peer gets our guard for LuaJIT, without which it could be 20 times slower.
        from envs.meltingpot import imports, jit

        imports.import_dmlab2d()
        from meltingpot import substrate

        assert jit.has_room_for_compiled_code()
        roles = substrate.get_config(config["substrate"]).default_player_roles
        self._game = substrate.build(config["substrate"], roles=roles)
        self._downsample = config["downsample"]
        self.agents = self.possible_agents = [f"player_{index}" for index in range(len(roles))]
        actions: gym.Space = gym.spaces.Discrete(self._game.action_spec()[0].num_values)
        shape = (11 * 11 * 3,) if self._downsample else (88, 88, 3)
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(0, 1, shape))
        self.action_spaces = dict.fromkeys(self.agents, actions)
        super().__init__()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._observe(self._game.reset()), {}

    def step(self, action_dict: dict[str, int]) -> Any:
        step = self._game.step([action_dict[agent] for agent in self.agents])
        rewards = dict(zip(self.agents, map(float, step.reward), strict=True))
        return self._observe(step), rewards, {"__all__": step.last()}, {"__all__": False}, {}

    def _observe(self, step: Any) -> dict[str, np.ndarray]:
        import cv2

        views = [seen["RGB"] for seen in step.observation]
        if self._downsample:
            views = [cv2.resize(v, (11, 11), interpolation=cv2.INTER_AREA).ravel() for v in views]
        return {a: v.astype(np.float32) / 255 for a, v in zip(self.agents, views, strict=True)}


def main(
    work: str, envs_per_runner: int, updates: int, env_steps_per_update: int, log: Path
) -> None:
    ray.init(include_dashboard=False, num_cpus=3, log_to_driver=False)
    network = DefaultModelConfig(
        fcnet_hiddens=[128, 128],
        fcnet_activation="relu",
        vf_share_layers=True,
        **NETWORKS.get(work, {}),
    )
    game = {
        "substrate": "territory__rooms" if work == "territory" else "clean_up",
        "downsample": work != "pixels",
    }
    is_shared = work != "independent"
    algorithm = (
        PPOConfig()
        .environment(OfficialSubstrate, env_config=game, disable_env_checking=True)
        .env_runners(
            num_env_runners=2, num_envs_per_env_runner=envs_per_runner, sample_timeout_s=900
        )
        .multi_agent(
            policies={"shared"} if is_shared else {f"player_{index}" for index in range(7)},
            policy_mapping_fn=lambda agent, *_, **__: "shared" if is_shared else agent,
        )
        .rl_module(model_config=network)
        .training(
            train_batch_size_per_learner=env_steps_per_update,
            num_epochs=2,
            minibatch_size=1024,
            lr=5e-4,
            lambda_=0.95,
            entropy_coeff=0.01,
            use_kl_loss=False,
            grad_clip=0.5,
        )
        .build_algo()
    )
    for _ in range(updates):
        result = algorithm.train()
        line = {
            "env_steps": int(result["num_env_steps_sampled_lifetime"]),
            "rows_trained": int(result["learners"]["__all_modules__"]["num_module_steps_trained"]),
        }
        with log.open("a") as file:
            print(json.dumps(line), file=file)
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    work, envs, updates, size, log = sys.argv[1:]
    main(work, int(envs), int(updates), int(size), Path(log))
