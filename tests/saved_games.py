"""A game, a shaping class and a scripted player that all have memories and draw at random."""

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv


class Walk(MultiAgentEnv):
    """Two agents take turns to push a noisy walker, and both earn its position."""

    def __init__(self):
        self.agents = self.possible_agents = ["a", "b"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(-99, 99, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self._rng, self._place, self._steps = np.random.default_rng(seed), 0.0, 0
        return self._observe(), {}

    def step(self, actions):
        self._place += sum(actions.values()) - self._rng.random()
        self._steps += 1
        rewards = dict.fromkeys(self.agents, self._place)
        return self._observe(), rewards, {"__all__": self._steps == 23}, {}, {}

    def save_game(self):
        return self._rng.bit_generator.state, self._place, self._steps

    def restore_game(self, saved):
        self._rng.bit_generator.state, self._place, self._steps = saved

    def _observe(self):
        return {self.agents[self._steps % 2]: np.float32([self._place, self._steps / 23])}


class Streaks:
    """Pays more the longer its episode and the run have lasted, with some noise."""

    def __init__(self, context):
        self._context, self._steps = context, 0

    def __call__(self, rewards, observations, infos):
        self._steps += 1
        calls = self._context.state["calls"] = self._context.state.get("calls", 0) + 1
        bonus = self._steps / 50 + calls / 1000 + self._context.rng.random() + np.random.random()
        return {agent: reward + bonus for agent, reward in rewards.items()}


class Moody:
    """Draws a favourite action, and takes it at every third step."""

    def __init__(self, rng):
        self._rng, self._favourite, self._steps = rng, int(rng.integers(8)), 0

    def act(self, observation):
        self._steps += 1
        return int(self._rng.integers(8)) if self._steps % 3 else self._favourite
