"""The game that the golden runs and the stored runs play. It must never change.

Stored runs name this module in their specs, and golden runs depend on every number that it draws.
If a new test needs another rule, add another class.
"""

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

_ACTIONS = {
    "discrete": gym.spaces.Discrete(3),
    "branches": gym.spaces.MultiDiscrete([3, 2]),
    "continuous": gym.spaces.Box(-2, 4, (2,)),
    "hybrid": gym.spaces.Dict(choice=gym.spaces.Discrete(3), level=gym.spaces.Box(-2, 4, (1,))),
}
_SENSES = {
    "signal": gym.spaces.Box(-9, 9, (4,)),
    "picture": gym.spaces.Box(0, 255, (6, 6, 2), np.uint8),
    "entities": gym.spaces.Box(-1, 1, (3, 2)),
    "action_mask": gym.spaces.MultiBinary(3),
}


class Signals(MultiAgentEnv):
    """Each agent sees a symbol from 0 to 2, and is paid for an action that is near it.

    `actions` names the action space, and `senses` the observations besides the signal. Agents are
    dealt in turn into `teams`. With `uneven`, agent 0 terminates half-way and agent 1 decides on
    every other step. Half of the episodes terminate, and the others are truncated.
    """

    event_names = ("scored",)

    def __init__(self, players=2, actions="discrete", senses=(), teams=0, uneven=False):
        self.possible_agents = [f"agent_{index}" for index in range(players)]
        self.agents = list(self.possible_agents)
        self._senses = {name: _SENSES[name] for name in ["signal", *senses]}
        seen = gym.spaces.Dict(self._senses) if senses else _SENSES["signal"]
        self.observation_spaces = dict.fromkeys(self.agents, seen)
        self.action_spaces = dict.fromkeys(self.agents, _ACTIONS[actions])
        if teams:
            self.agent_teams = {a: f"team_{i % teams}" for i, a in enumerate(self.agents)}
        self._uneven, self._length = uneven, 7
        super().__init__()

    def set_parameters(self, parameters):
        self._length = round(parameters.get("length", self._length))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.agents = list(self.possible_agents)
        self._tick, self._symbols = 0, {}
        return {agent: self._observe(agent) for agent in self.agents}, {}

    def step(self, action_dict):
        self._tick += 1
        rewards = {a: self._pay(a, action_dict[a]) for a in self.agents if a in action_dict}
        infos = {agent: {"events": {"scored": 1}} for agent in rewards if rewards[agent] > 0.5}
        over = self._tick >= self._length
        cut = over and bool(self.np_random.integers(2))
        leaving = self.agents if over else []
        if self._uneven and self._tick == self._length // 2:
            leaving = ["agent_0"]
        resting = ["agent_1"] if self._uneven and self._tick % 2 and not over else []
        observations = {a: self._observe(a) for a in self.agents if a not in resting}
        terminated = dict.fromkeys(leaving, not cut) | {"__all__": over and not cut}
        truncated = dict.fromkeys(leaving, cut) | {"__all__": cut}
        self.agents = [agent for agent in self.agents if agent not in leaving]
        return observations, rewards, terminated, truncated, infos

    def _observe(self, agent):
        random = self.np_random
        symbol = self._symbols[agent] = int(random.integers(3))
        seen = {"signal": np.float32([symbol, self._tick / 4, *random.uniform(-1, 3, 2)])}
        if "picture" in self._senses:
            seen["picture"] = random.integers(256, size=(6, 6, 2), dtype=np.uint8)
        if "entities" in self._senses:
            seen["entities"] = random.uniform(-1, 1, (3, 2)).astype(np.float32)
            seen["entities"][:symbol] = 0
        if "action_mask" in self._senses:
            seen["action_mask"] = np.int8(np.arange(3) != random.integers(4))
        return seen if len(seen) > 1 else seen["signal"]

    def _pay(self, agent, action):
        parts = action.values() if isinstance(action, dict) else [action]
        numbers = np.concatenate([np.ravel(part) for part in parts]).astype(float)
        return 1 - float(np.abs(numbers - self._symbols[agent]).mean())


def tax(rewards, observations, infos):
    """A shaping function that takes a tenth of the highest reward from every agent."""
    return {agent: reward - max(rewards.values()) / 10 for agent, reward in rewards.items()}
