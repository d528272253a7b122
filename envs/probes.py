"""Tiny games with a known best score. Each fails under one kind of bug in a trainer."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.adapters import AgentDict, Step


class _Probe(MultiAgentEnv):
    """Base class of the probes. All agents act on every step, and each sees a one-hot vector."""

    def __init__(self, players: int, symbols: int, actions: int) -> None:
        self.possible_agents = [f"agent_{index}" for index in range(players)]
        self.agents = list(self.possible_agents)
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(0, 1, (symbols,)))
        self.action_spaces: AgentDict = dict.fromkeys(self.agents, gym.spaces.Discrete(actions))
        self._one_hot = np.eye(symbols, dtype=np.float32)
        self._steps = 0
        super().__init__()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Start an episode."""
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(self._begin()), {}

    def _begin(self) -> list[int]:
        """Draw a new episode's state, and return the symbol that each agent sees first."""
        raise NotImplementedError

    def _draw(self, symbols: int) -> list[int]:
        """Return a random symbol below `symbols` for each agent."""
        return self.np_random.integers(symbols, size=len(self.agents)).tolist()

    def _observe(self, symbols: list[int]) -> AgentDict:
        return dict(zip(self.agents, self._one_hot[symbols], strict=True))

    def _matches(self, actions: Mapping[Any, Any], symbols: list[int]) -> list[float]:
        """Return 1 for each agent whose action is its symbol, and 0 for the others."""
        return [float(actions[a] == symbol) for a, symbol in zip(self.agents, symbols, strict=True)]

    def _result(
        self, symbols: list[int], rewards: list[float], terminated: bool, truncated: bool = False
    ) -> Step:
        """Return what `step` does, from each agent's next symbol and its reward."""
        everyone = [*self.agents, "__all__"]
        by_agent = dict(zip(self.agents, rewards, strict=True))
        return (
            self._observe(symbols),
            by_agent,
            dict.fromkeys(everyone, terminated),
            dict.fromkeys(everyone, truncated),
            {agent: {"events": {"scored": 1}} for agent, reward in by_agent.items() if reward > 0},
        )


class Identity(_Probe):
    """Name the symbol that you see. Best: 10 an episode; random: 2.5.

    It cannot be learned if an observation, action or reward reaches the wrong agent or step.
    """

    episode_length = 10

    def __init__(self, players: int = 2) -> None:
        super().__init__(players, symbols=4, actions=4)

    def _begin(self) -> list[int]:
        self._symbols = self._draw(4)
        return self._symbols

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """Reward each agent that named its symbol, and show new symbols."""
        self._steps += 1
        rewards = self._matches(action_dict, self._symbols)
        return self._result(self._begin(), rewards, self._steps == self.episode_length)


class Memory(_Probe):
    """On the last step, name the first step's symbol. Best: 1; without memory: 0.5."""

    _BLANK, _ANSWER_NOW = 2, 3

    def __init__(self, players: int = 2, length: int = 4) -> None:
        super().__init__(players, symbols=4, actions=2)
        self.episode_length = length

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Set the episodes' `length`, so that a curriculum can make the wait longer."""
        if unknown := parameters.keys() - {"length"}:
            raise ValueError(f"the only parameter is length, not {', '.join(unknown)}")
        self.episode_length = max(2, round(parameters["length"]))

    def _begin(self) -> list[int]:
        self._symbols = self._draw(2)
        return self._symbols

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """Show a blank, or the cue to answer. Only the last step is rewarded."""
        self._steps += 1
        over = self._steps == self.episode_length
        rewards = self._matches(action_dict, self._symbols) if over else [0.0] * len(self.agents)
        shown = self._ANSWER_NOW if self._steps == self.episode_length - 1 else self._BLANK
        return self._result([shown] * len(self.agents), rewards, over)


class Truncation(_Probe):
    """Action 0 earns 1 and could go on for ever, but is truncated. Action 1 earns 2 and terminates.

    With γ = 0.9, action 0 is worth 10. A trainer that treats the two endings alike prefers 1.
    """

    def __init__(self) -> None:
        super().__init__(players=1, symbols=1, actions=2)

    def _begin(self) -> list[int]:
        return [0]

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """End the episode: by truncation after action 0, and by termination after action 1."""
        quits = bool(action_dict["agent_0"] == 1)
        return self._result([0], [2.0 if quits else 1.0], terminated=quits, truncated=not quits)
