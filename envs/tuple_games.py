"""Presents a Gymnasium game with a `Tuple` of spaces, one for each agent, as a `MultiAgentEnv`."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from envs.adapters import Adapter, AgentDict, Step
from envs.description import ACTION_MASK
from envs.masks import allowed_sample
from envs.step_checks import BreachError


def rewards_each_agent(env: gym.Env) -> bool:
    """Return whether a game has several agents' spaces and rewards. This may take a step of it.

    One agent can have a `Tuple` of observations and of actions too, so only the reward tells.
    """
    seen, actions = env.observation_space, copy.deepcopy(env.action_space)
    if not (isinstance(seen, gym.spaces.Tuple) and isinstance(actions, gym.spaces.Tuple)):
        return False
    if len(seen) != len(actions):
        return False
    actions.seed(0)
    try:
        reward = _first_reward(env, actions)
    except Exception:  # It may need its parameters first. If it is broken, its check says how.
        return False
    return isinstance(reward, list | tuple) or math.prod(np.shape(reward)) > 1


def _first_reward(env: gym.Env, actions: gym.spaces.Tuple) -> Any:
    observations, info = env.reset(seed=0)
    if isinstance(info, Mapping) and ACTION_MASK in info:
        action = allowed_sample(actions, info)
    else:
        has_masks = [isinstance(each, Mapping) and ACTION_MASK in each for each in observations]
        sources = info if isinstance(info, list | tuple) and not any(has_masks) else observations
        action = tuple(map(allowed_sample, actions, sources))
    return env.step(action)[1]


class TupleAdapter(Adapter):
    """Its agents are `agent_0`, `agent_1` and so on. An ending or an info may be one for all.

    An agent that ends before the others leaves, and its last action is repeated in its place.
    """

    def __init__(self, inner: Any) -> None:
        self.possible_agents = [f"agent_{index}" for index in range(len(inner.action_space))]
        self.agents = list(self.possible_agents)
        self.observation_spaces = dict(zip(self.agents, inner.observation_space, strict=True))
        self.action_spaces = dict(zip(self.agents, inner.action_space, strict=True))
        self._actions: AgentDict = {}
        super().__init__(inner)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Begin an episode, and return the observations and infos by agent."""
        observations, info = self.inner.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._by_agent(observations, "observations"), self._infos(info)

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """Take a step. The episode ends with its last agent."""
        self._actions |= action_dict
        actions = tuple(self._actions[agent] for agent in self.possible_agents)
        observations, rewards, terminated, truncated, info = self.inner.step(actions)
        observations = self._by_agent(observations, "observations")
        rewards, infos = self._by_agent(rewards, "rewards"), self._infos(info)
        ended, cut = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        self.agents = [agent for agent in self.agents if not (ended[agent] or cut[agent])]
        is_over = all(ended.values())
        cut["__all__"], ended["__all__"] = not (is_over or self.agents), is_over
        return observations, rewards, ended, cut, infos

    def _by_agent(self, values: Any, name: str) -> AgentDict:
        """Return the values of the agents that are in play."""
        if not self._is_for_each(values):
            count = len(self.possible_agents)
            raise BreachError(
                f"it has {values!r:.60} as {name}, not one for each of {count} agents"
            )
        pairs = zip(self.possible_agents, values, strict=True)
        return {agent: value for agent, value in pairs if agent in self.agents}

    def _flags(self, flags: Any, name: str) -> AgentDict:
        return self._by_agent(flags, name) if np.ndim(flags) else dict.fromkeys(self.agents, flags)

    def _infos(self, info: Any) -> AgentDict:
        if not isinstance(info, Mapping):
            return self._by_agent(info, "infos")
        if all(agent in info for agent in self.agents):
            return {agent: info[agent] for agent in self.agents}
        own = {
            key: self._by_agent(info[key], key) for key in (ACTION_MASK, "events") if key in info
        }
        return {a: {**info, **{key: each[a] for key, each in own.items()}} for a in self.agents}

    def _is_for_each(self, values: Any) -> bool:
        is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        return is_sequence and len(values) == len(self.possible_agents)
