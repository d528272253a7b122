"""A game that can be saved, and that reads a file beside it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

PAY = float((Path(__file__).parent / "levels/pay.txt").read_text())


class Counting(MultiAgentEnv):
    def __init__(self):
        self.agents = self.possible_agents = ["a", "b"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(-9, 9, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(3))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self.tick, self.count = 0, (seed or 0) % 3
        return self.observe(), {}

    def step(self, actions):
        rewards = {agent: PAY * float(action == self.count) for agent, action in actions.items()}
        self.tick, self.count = self.tick + 1, int(1 + sum(actions.values())) % 3
        return self.observe(), rewards, {"__all__": self.tick == 10}, {"__all__": False}, {}

    def observe(self):
        return dict.fromkeys(self.agents, np.float32([self.count, self.tick / 5]))

    def save_game(self):
        return [self.tick, self.count]

    def restore_game(self, saved):
        self.tick, self.count = saved
