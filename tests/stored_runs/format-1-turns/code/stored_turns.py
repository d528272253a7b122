"""A game that can be saved, whose agents take turns or leave."""

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv


class Turns(MultiAgentEnv):
    state_space = gym.spaces.Box(0, 99, (2,))

    def __init__(self):
        self.agents = self.possible_agents = ["a", "b", "c", "d"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(-9, 9, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(3))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self.tick, self.count = 0, (seed or 0) % 3
        return dict.fromkeys("da", self.state() / 5), {}

    def step(self, actions):
        self.tick, self.count = self.tick + 1, int(1 + sum(actions.values())) % 3
        rewards = {agent: float(self.count == index) for index, agent in enumerate("abc")}
        infos = {agent: {"events": {"moved": int(action)}} for agent, action in actions.items()}
        if self.tick == 1:
            infos["d"]["steps_out_of_play"] = 3
        ended = {"__all__": False, "d": self.tick == 1}
        seen = dict.fromkeys("abc" if self.tick == 13 else "abc"[self.tick % 3], self.state() / 5)
        return seen, rewards, ended, {"__all__": self.tick == 13}, infos

    def state(self):
        return np.float32([self.count, self.tick])

    def save_game(self):
        return [self.tick, self.count]

    def restore_game(self, saved):
        self.tick, self.count = saved
