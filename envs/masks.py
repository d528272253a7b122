"""Brings a game's action masks to the one place where policies look for them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.adapters import AgentDict, Step
from envs.description import ACTION_MASK
from envs.errors import EnvSetupError

_OBSERVATION = "observation"


def branch_sizes(space: gym.Space) -> list[int]:
    """Return the number of actions in each discrete branch of an action space."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space.spaces
        return [size for part in parts for size in branch_sizes(part)]
    if isinstance(space, gym.spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    if isinstance(space, gym.spaces.MultiDiscrete):
        return [int(size) for size in space.nvec.ravel()]
    return [int(space.n)] if isinstance(space, gym.spaces.Discrete) else []


def flat_mask(mask: Any) -> np.ndarray:
    """Return a mask as one array. Gymnasium's form has a tuple or a dict of the branches' masks."""
    if isinstance(mask, Mapping):
        mask = list(mask.values())
    if isinstance(mask, tuple | list):
        return np.concatenate([flat_mask(each) for each in mask if each is not None])
    return np.asarray(mask, np.float32).ravel()


def has_mask_space(space: gym.Space, size: int) -> bool:
    """Return whether an observation space has a mask of this size that policies can take."""
    part = space.spaces.get(ACTION_MASK) if isinstance(space, gym.spaces.Dict) else None
    return isinstance(part, gym.spaces.Box | gym.spaces.MultiBinary) and part.shape == (size,)


class MaskWrapper(MultiAgentEnv):
    """Gives each agent a flat `action_mask` in its observation, from its info or another form."""

    def __init__(self, inner: Any, agents: list[Any]) -> None:
        """`agents` are those whose masks have to be moved. The others stay as they are."""
        self._inner = inner
        self.possible_agents = list(inner.possible_agents or inner.agents)
        self.agents = list(inner.agents)
        self.action_spaces = {a: inner.get_action_space(a) for a in self.possible_agents}
        self.observation_spaces = {a: inner.get_observation_space(a) for a in self.possible_agents}
        self._sizes = {agent: sum(branch_sizes(self.action_spaces[agent])) for agent in agents}
        self._are_dicts = {}
        for agent, size in self._sizes.items():
            space = self.observation_spaces[agent]
            self._are_dicts[agent] = isinstance(space, gym.spaces.Dict)
            parts = space.spaces if isinstance(space, gym.spaces.Dict) else {_OBSERVATION: space}
            mask = gym.spaces.Box(0, 1, (size,), np.float32)
            self.observation_spaces[agent] = gym.spaces.Dict({**parts, ACTION_MASK: mask})
        super().__init__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Begin an episode."""
        observations, infos = self._inner.reset(seed=seed, options=options)
        return self._masked(observations, infos), infos

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """Take a step."""
        observations, rewards, terminated, truncated, infos = self._inner.step(action_dict)
        return self._masked(observations, infos), rewards, terminated, truncated, infos

    def render(self) -> Any:
        """Return the game's picture of itself."""
        return self._inner.render()

    def close(self) -> None:
        """Close the game."""
        self._inner.close()

    def _masked(self, observations: AgentDict, infos: AgentDict) -> AgentDict:
        self.agents = list(self._inner.agents)
        masked = dict(observations)
        for agent in observations.keys() & self._sizes.keys():
            seen = observations[agent]
            parts = dict(seen) if self._are_dicts[agent] else {_OBSERVATION: seen}
            given = parts.get(ACTION_MASK, (infos.get(agent) or {}).get(ACTION_MASK))
            size = self._sizes[agent]
            mask = np.ones(size, np.float32) if given is None else flat_mask(given)
            if mask.size != size:
                raise EnvSetupError(
                    f"the action_mask of {agent!r} has {mask.size} entries, but it must have one "
                    f"for each of its {size} discrete actions."
                )
            masked[agent] = {**parts, ACTION_MASK: mask}
        return masked


def with_flat_masks(env: Any, searches_infos: bool = True) -> Any:
    """Return a game as it is, or wrapped if any agent's mask is in its info or in another form.

    Searching its infos takes a reset.
    """
    moved, unmasked = [], []
    for agent in env.possible_agents or env.agents or ():
        try:
            space, actions = env.get_observation_space(agent), env.get_action_space(agent)
        except LookupError:
            continue  # The check of the game names it.
        size = sum(branch_sizes(actions))
        if not size or has_mask_space(space, size):
            continue
        if isinstance(space, gym.spaces.Dict) and ACTION_MASK in space.spaces:
            moved.append(agent)
        elif _holds_mask(space):
            raise EnvSetupError(
                f"the {ACTION_MASK} of {agent!r} is nested in its observation. Move it to the top "
                "level, or set env.find_masks: false to take it as an ordinary input."
            )
        else:
            unmasked.append(agent)
    if unmasked and searches_infos and _has_mask_in_infos(env):
        moved += unmasked
    return MaskWrapper(env, moved) if moved else env


def _holds_mask(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict):
        return ACTION_MASK in space.spaces or any(map(_holds_mask, space.values()))
    return isinstance(space, gym.spaces.Tuple) and any(map(_holds_mask, space.spaces))


def _has_mask_in_infos(env: Any) -> bool:
    try:
        _, infos = env.reset(seed=0)
        return any(isinstance(info, Mapping) and ACTION_MASK in info for info in infos.values())
    except Exception:  # The next reset raises the same, and is reported.
        return False


def allowed_sample(space: gym.Space, observation: Any) -> Any:
    """Return a random action that an observation's flat mask allows, if it has one."""
    sizes = branch_sizes(space)
    mask = observation.get(ACTION_MASK) if isinstance(observation, Mapping) else None
    if mask is None or not sizes or (flat := flat_mask(mask)).size != sum(sizes):
        return space.sample()
    return _sample(space, iter(np.split(flat != 0, np.cumsum(sizes)[:-1])))


def _sample(space: gym.Space, masks: Iterator[np.ndarray]) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _sample(part, masks) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_sample(part, masks) for part in space.spaces)
    if not (count := len(branch_sizes(space))):
        return space.sample()
    allowed = [np.flatnonzero(m if m.any() else ~m) for m in itertools.islice(masks, count)]
    chosen = np.array([space.np_random.choice(each) for each in allowed]).reshape(space.shape or ())
    return (chosen + getattr(space, "start", 0)).astype(space.dtype)[()]
