"""The benchmark's peer: stock RLlib PPO over Melting Pot's official `substrate.build`.

Usage: stock_rllib.py ENVS_PER_RUNNER UPDATES LOG. Appends a line to LOG after each update.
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


class OfficialCleanUp(MultiAgentEnv):
    def __init__(self, config: Any = None) -> None:
        # The peer gets our guard for LuaJIT, without which it could be 20 times slower.
        from envs.meltingpot import imports, jit

        imports.import_dmlab2d()
        from meltingpot import substrate

        assert jit.has_room_for_compiled_code()
        roles = substrate.get_config("clean_up").default_player_roles
        self._game = substrate.build("clean_up", roles=roles)
        self.agents = self.possible_agents = [f"player_{index}" for index in range(len(roles))]
        actions: gym.Space = gym.spaces.Discrete(self._game.action_spec()[0].num_values)
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(0, 1, (11 * 11 * 3,)))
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

        views = [
            cv2.resize(seen["RGB"], (11, 11), interpolation=cv2.INTER_AREA)
            for seen in step.observation
        ]
        return {
            a: v.ravel().astype(np.float32) / 255 for a, v in zip(self.agents, views, strict=True)
        }


def main(envs_per_runner: int, updates: int, log: Path) -> None:
    ray.init(include_dashboard=False, num_cpus=3, log_to_driver=False)
    network = DefaultModelConfig(
        fcnet_hiddens=[128, 128], fcnet_activation="relu", vf_share_layers=True
    )
    algorithm = (
        PPOConfig()
        .environment(OfficialCleanUp, disable_env_checking=True)
        .env_runners(
            num_env_runners=2, num_envs_per_env_runner=envs_per_runner, sample_timeout_s=900
        )
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .rl_module(model_config=network)
        .training(
            train_batch_size_per_learner=4096,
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
        env_steps = algorithm.train()["num_env_steps_sampled_lifetime"]
        with log.open("a") as file:
            print(json.dumps({"env_steps": int(env_steps)}), file=file)
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
