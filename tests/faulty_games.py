"""Games with the small mistakes that users make. Each pays 1 a step, for ten steps."""

import time

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv
from ray.rllib.env.multi_agent_env import MultiAgentEnv

SHARED = np.zeros(1, np.float32)
MASK = np.int8([1, 1, 0])
BOX = gym.spaces.Box(0, 99, (1,))


class Slip(MultiAgentEnv):
    """At its step number `at`, it replaces one entry of its result: `part[key] = value`."""

    def __init__(self, part=None, key="a", value=None, at=50, discrete=False, agents=("a", "b")):
        self._slip, self._at, self._is_discrete, self._total = (part, key, value), at, discrete, 0
        self.agents = self.possible_agents = list(agents)
        self.observation_spaces = dict.fromkeys(
            agents, gym.spaces.Discrete(11) if discrete else BOX
        )
        self.action_spaces = dict.fromkeys(agents, gym.spaces.Discrete(3))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return self._observe(), {}

    def step(self, actions):
        self._steps += 1
        self._total += 1
        result = {
            "observations": self._observe(),
            "rewards": dict.fromkeys(actions, np.uint8(1)),
            "terminateds": {"__all__": self._steps == 10},
            "truncateds": {},
            "infos": {agent: {"events": {"hits": np.uint8(100)}} for agent in actions},
        }
        part, key, value = self._slip
        if self._total == self._at and part == "hang":
            for _ in range(6000):
                time.sleep(0.1)
        if self._total == self._at and part == "interrupt":
            raise KeyboardInterrupt
        if self._total == self._at and part:
            result[part][key] = value
        return tuple(result.values())

    def _observe(self):
        seen = self._steps if self._is_discrete else np.float32([self._steps])
        return dict.fromkeys(self.agents, seen)


class OneArray(Slip):
    """All instances show their seed in the same array."""

    def reset(self, *, seed=None, options=None):
        self._seed = seed % 2
        return super().reset()

    def _observe(self):
        SHARED[:] = self._seed
        return dict.fromkeys(self.agents, SHARED)


class Masked(ParallelEnv):
    """Raises at the forbidden action. Its mask is at `place`, and it never unlists its agents."""

    metadata = {}  # noqa: RUF012

    def __init__(self, place):
        self._place = place
        self.agents = self.possible_agents = ["a", "b"]

    def observation_space(self, agent):
        masks = {"choices": gym.spaces.MultiDiscrete([2] * 3), "row": gym.spaces.Box(0, 1, (1, 3))}
        inner = gym.spaces.Dict({"seen": BOX, "action_mask": masks.get(self._place, masks["row"])})
        return {"info": BOX, "nested": gym.spaces.Dict({"inner": inner})}.get(self._place, inner)

    def action_space(self, agent):
        return gym.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self._steps = 0
        return self._observe()

    def step(self, actions):
        assert 2 not in actions.values()
        self._steps += 1
        seen, infos = self._observe()
        flags = [dict.fromkeys(actions, flag) for flag in (self._steps == 10, False)]
        return seen, dict.fromkeys(actions, 1), *flags, infos

    def _observe(self):
        seen, info = np.zeros(1, np.float32), {"action_mask": MASK}
        if self._place != "info":
            mask = MASK[None] if self._place == "row" else MASK
            seen, info = {"seen": seen, "action_mask": mask}, {}
        return dict.fromkeys(self.agents, seen), dict.fromkeys(self.agents, info)
