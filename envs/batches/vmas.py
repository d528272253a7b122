"""The Vectorized Multi-Agent Simulator (Bettini et al., 2022), as `vmas.make_env` returns it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from envs.batches.arrays import Leaves, checked_array, checked_leaves, merged
from envs.batches.batch import Batch, BatchStep
from envs.description import EnvDescription

# Its wrappers that hold many games. They only change the form of what the simulator returns.
_WRAPPERS = ("GymnasiumVectorizedWrapper", "VectorEnvWrapper")


def simulator_in(made: Any) -> Any:
    """Return VMAS's `Environment` if that is what was made, bare or wrapped, and otherwise None."""
    if (module := sys.modules.get("vmas.simulator.environment")) is None:
        return None
    if type(made).__module__.startswith("vmas.") and type(made).__name__ in _WRAPPERS:
        made = made.env
    return made if isinstance(made, module.Environment) else None


class VmasBatch(Batch):
    """Its agents have VMAS's names. An episode is truncated at `max_steps`."""

    def __init__(self, inner: Any) -> None:
        inner.terminated_truncated, inner.dict_spaces = True, False
        agents = [agent.name for agent in inner.agents]
        seen, actions = inner.observation_space, inner.action_space
        keys = agents if hasattr(seen, "keys") else range(len(agents))
        description = EnvDescription(
            {agent: _converted(seen[key]) for agent, key in zip(agents, keys, strict=True)},
            {agent: _converted(actions[key]) for agent, key in zip(agents, keys, strict=True)},
            episode_length=inner.max_steps or 1,
        )
        super().__init__(inner, inner.num_envs, description)
        self.device = inner.device
        self._generators = list(inner.vmas_random_state)

    def reset(self, seed: int) -> list[Leaves]:
        with self._own_generators():
            return self._observations(self.inner.reset(seed=seed))

    def step(self, actions: list[Leaves]) -> BatchStep:
        inner = self.inner
        tensors = [self._given(own[()]) for own in actions]
        with self._own_generators():
            seen, rewards, terminated, truncated, _ = inner.step(tensors)
            final = observations = self._observations(seen)
            # Some scenarios give a column.
            rewards = [
                checked_array(each.reshape(-1), (self.games,), "rewards") for each in rewards
            ]
            terminated = self._flags(terminated.reshape(-1), "terminated")
            truncated = self._flags(truncated, "truncated")
            if (ended := terminated | truncated).all():
                observations = self._observations(inner.reset())
            elif ended.any():
                for game in np.flatnonzero(ended).tolist():
                    inner.reset_at(game, return_observations=False)
                (first,) = inner.get_from_scenario(True, False, False, False)
                observations = merged(ended, self._observations(first), final)
        by_player = self._rewards(np.stack(rewards, 1))
        return BatchStep(final, by_player, terminated, truncated, ended, observations)

    def render(self, game: int) -> Any:
        return self.inner.render(mode="rgb_array", env_index=game)

    def _observations(self, given: Any) -> list[Leaves]:
        spaces = self.description.observation_spaces.items()
        return [
            checked_leaves(own, space, (self.games,), f"the observations of {agent!r}")
            for own, (agent, space) in zip(given, spaces, strict=True)
        ]

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """All of VMAS's batches in a process share their generators, which would mix seeds."""
        self.inner.vmas_random_state[:] = self._generators
        yield
        self._generators = list(self.inner.vmas_random_state)


def _converted(space: Any) -> gym.Space:
    """Return Gymnasium's form of one of the spaces of the older library Gym that VMAS uses."""
    if hasattr(space, "spaces"):
        return gym.spaces.Dict({key: _converted(part) for key, part in space.spaces.items()})
    if hasattr(space, "nvec"):
        return gym.spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    return gym.spaces.Box(space.low, space.high, dtype=space.dtype)
