"""Presents PettingZoo and Gymnasium environments as RLlib `MultiAgentEnv`s."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from ray.rllib.env.multi_agent_env import MultiAgentEnv

AgentDict = dict[Any, Any]
Step = tuple[AgentDict, AgentDict, AgentDict, AgentDict, AgentDict]

# Optional attributes by which any environment says more about itself.
_DESCRIPTIVE: tuple[str, ...] = (
    "agent_roles",
    "agent_teams",
    "event_names",
    "episode_length",
    "set_parameters",
)
_DESCRIPTIVE += ("save_game", "restore_game")


class Adapter(MultiAgentEnv):
    """Passes on an environment's optional attributes, its global state, `render` and `close`."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        for name in _DESCRIPTIVE:
            if hasattr(inner.unwrapped, name):
                setattr(self, name, getattr(inner.unwrapped, name))
        super().__init__()

    @property
    def state_space(self) -> gym.Space:
        """The space of the global state. Raises `AttributeError` if the environment has none."""
        space: gym.Space = self._state_source().state_space
        return space

    def state(self) -> Any:
        """Return the environment's global state."""
        return self._state_source().state()

    def render(self) -> Any:
        """Return the environment's picture of itself."""
        return self.inner.render()

    def close(self) -> None:
        """Close the environment."""
        self.inner.close()

    def _state_source(self) -> Any:
        # A PettingZoo wrapper may change the state, and a Gymnasium wrapper hides it.
        return self.inner if hasattr(self.inner, "state_space") else self.inner.unwrapped


class PettingZooAdapter(Adapter):
    """A PettingZoo parallel environment as a `MultiAgentEnv`.

    RLlib's wrapper knows only the first agents, and misses an end that is partly a truncation.
    """

    def __init__(self, inner: Any) -> None:
        self.possible_agents = list(inner.possible_agents)
        self.agents = list(self.possible_agents)
        self.observation_spaces = {agent: inner.observation_space(agent) for agent in self.agents}
        self.action_spaces = {agent: inner.action_space(agent) for agent in self.agents}
        self._ended: set[Any] = set()
        super().__init__(inner)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Begin an episode, and return the observations and infos by agent."""
        observations, infos = self.inner.reset(seed=seed, options=options)
        self.agents = list(observations)
        self._ended = set()
        return observations, infos

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """Take a step. The episode ends with its last agent, and is truncated if any agent is."""
        observations, rewards, terminated, truncated, infos = self.inner.step(action_dict)
        self.agents = list(observations)
        # A game may leave its agents listed after their end.
        self._ended -= observations.keys()
        self._ended |= {a for flags in (terminated, truncated) for a, flag in flags.items() if flag}
        over = self._ended.issuperset(self.inner.agents) or "__all__" in self._ended
        cut_short = over and any(truncated.values())
        terminated = {**terminated, "__all__": over and not cut_short}
        return observations, rewards, terminated, {**truncated, "__all__": cut_short}, infos


class TurnBasedAdapter(Adapter):
    """A PettingZoo AEC environment as a `MultiAgentEnv`, in which an env step is one turn."""

    def __init__(self, inner: Any) -> None:
        self.possible_agents = list(inner.possible_agents)
        self.agents = list(self.possible_agents)
        self.action_spaces = {agent: inner.action_space(agent) for agent in self.agents}
        self.observation_spaces = {agent: inner.observation_space(agent) for agent in self.agents}
        super().__init__(inner)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Begin an episode, and return the first mover's observation and info."""
        inner = self.inner
        inner.reset(seed=seed, options=options)
        self.agents = list(inner.agents)
        mover = inner.agent_selection
        return {mover: inner.observe(mover)}, {mover: inner.infos[mover]}

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """Play one turn. Return the next mover's observation, and the last of any who are done."""
        inner = self.inner
        inner.step(action_dict[inner.agent_selection])
        rewards, infos = dict(inner.rewards), {}
        observations, terminated, truncated = {}, {}, {}
        while inner.agents:
            agent = inner.agent_selection
            observations[agent], infos[agent] = inner.observe(agent), inner.infos[agent]
            terminated[agent], truncated[agent] = (
                inner.terminations[agent],
                inner.truncations[agent],
            )
            if not (terminated[agent] or truncated[agent]):
                break
            inner.step(None)  # This is how an agent that is done leaves the game.
        self.agents = list(inner.agents)
        cut_short = not self.agents and any(truncated.values())
        terminated["__all__"] = not self.agents and not cut_short
        return observations, rewards, terminated, {**truncated, "__all__": cut_short}, infos


class GymnasiumAdapter(Adapter):
    """A Gymnasium environment as a `MultiAgentEnv` with one agent, named `agent`."""

    def __init__(self, inner: gym.Env) -> None:
        self.possible_agents = ["agent"]
        self.agents = ["agent"]
        self.observation_spaces = {"agent": inner.observation_space}
        self.action_spaces = {"agent": inner.action_space}
        super().__init__(inner)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Begin an episode, and return the agent's observation and info."""
        observation, info = self.inner.reset(seed=seed, options=options)
        return {"agent": observation}, {"agent": info}

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """Take a step. The episode ends when the agent does."""
        observation, reward, terminated, truncated, info = self.inner.step(action_dict["agent"])
        return (
            {"agent": observation},
            {"agent": reward},
            {"agent": terminated, "__all__": terminated},
            {"agent": truncated, "__all__": truncated},
            {"agent": info},
        )
