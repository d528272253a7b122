"""Presents a batch of one game as a `MultiAgentEnv`, for all that needs each game by itself."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.adapters import AgentDict, Step
from envs.batches.arrays import Leaves, row_of, stacked
from envs.batches.batch import Batch
from envs.description import ACTION_MASK
from envs.games import event_infos


class SingleGame(MultiAgentEnv):
    """Each episode begins with a reset of the batch, and so has a seed of its own."""

    def __init__(self, batch: Batch) -> None:
        self.batch, described = batch, batch.description
        self.possible_agents, self.agents = described.agents, described.agents
        self.observation_spaces = dict(described.observation_spaces)
        self.action_spaces = dict(described.action_spaces)
        self.agent_roles, self.agent_teams = described.roles, described.teams
        self.event_names, self.episode_length = described.event_names, described.episode_length
        self.state_space = batch.state_space
        for name in ["set_parameters", *["save_game", "restore_game"] * batch.can_save]:
            if hasattr(batch.inner, name):
                setattr(self, name, getattr(batch.inner, name))
        self._is_over = False
        self._seeds = np.random.default_rng(secrets.randbits(63))
        super().__init__()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Begin an episode, and return the observations and infos by agent."""
        if seed is None:
            seed = int(self._seeds.integers(2**31))
        self._seeds, self._is_over = np.random.default_rng(seed), False
        return self._by_agent(self.batch.reset(seed)), self._infos(None)

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """Take a step. All agents end together."""
        spaces = self.action_spaces.items()
        step = self.batch.step([stacked(own, [action_dict[a]], "the action") for a, own in spaces])
        terminated = bool(step.terminated[0])
        truncated = bool(step.truncated[0]) and not terminated
        self._is_over = terminated or truncated
        return (
            self._by_agent(step.final_observations),
            dict(zip(self.agents, step.rewards[0].tolist(), strict=True)),
            dict.fromkeys([*self.agents, "__all__"], terminated),
            dict.fromkeys([*self.agents, "__all__"], truncated),
            self._infos(step.events),
        )

    def state(self) -> np.ndarray:
        """Return the global state."""
        state: np.ndarray = self.batch.states(self._is_over)[0]
        return state

    def render(self) -> Any:
        """Return the game's picture of itself."""
        return self.batch.render(0)

    def close(self) -> None:
        """Close the batch."""
        self.batch.close()

    def _by_agent(self, observations: list[Leaves]) -> AgentDict:
        pairs = zip(self.observation_spaces.items(), observations, strict=True)
        return {agent: row_of(space, leaves, 0) for (agent, space), leaves in pairs}

    def _infos(self, events: np.ndarray | None) -> AgentDict:
        if self.batch.masks is not None:
            return {agent: {ACTION_MASK: self.batch.masks[0]} for agent in self.agents}
        counts = np.zeros((0, 0)) if events is None else events[0]
        return event_infos(self.agents, self.event_names, counts)
