"""Checks all that a user's game returns, and copies what the game could change later."""

import copy
import math
import numbers
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from envs.description import ACTION_MASK, STEPS_OUT_OF_PLAY, AgentId
from envs.errors import suggest

AgentDict = Mapping[AgentId, Any]

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# The square of a larger reward is no float32.
LARGEST_REWARD = 1e18
STEP_PARTS = ("observations", "rewards", "terminateds", "truncateds", "infos")
# RLlib's keys for the whole game.
_ALL, _COMMON = "__all__", "__common__"


class BreachError(Exception):
    """A game has returned something that breaks its contract. The message ends a sentence."""

    @property
    def ending(self) -> str:
        """The message with its closing mark."""
        return str(self) if str(self).endswith((".", "?")) else f"{self}."


class StepChecks:
    """The checks on one instance of a game."""

    def __init__(self, env: Any, finds_masks: bool = True) -> None:
        self._env = env
        self._finds_masks = finds_masks
        self._declared = declared_agents(env)
        # Of the agents that are declared or have appeared in this episode.
        self._spaces: dict[AgentId, gym.Space] = {}
        self._by_name: dict[str, AgentId] = {}

    def forget_agents(self) -> None:
        """Begin with only the declared agents, as in a new episode."""
        self._spaces, self._by_name = {}, {}
        for agent in self._declared:
            self.admit(agent)

    def admit(self, agent: AgentId) -> gym.Space:
        """Note that an agent is in the episode, and return its observation space."""
        try:
            space = self._env.get_observation_space(agent)
        except LookupError:
            space = None
        if not isinstance(space, gym.Space):
            raise BreachError(f"it has an observation for {agent!r}, which has no space")
        if (other := self._by_name.setdefault(str(agent), agent)) != agent:
            raise BreachError(f"the agents {other!r} and {agent!r} have one name in logs")
        self._spaces[agent] = space
        return space

    def reset(self, result: Any) -> tuple[AgentDict, AgentDict]:
        """Return the checked result of a reset."""
        observations, infos = dicts_of(result, ("observations", "infos"))
        self.forget_agents()
        return self._observations(observations), self._infos(infos)

    def step(self, result: Any) -> tuple[AgentDict, ...]:
        """Return the checked result of a step, with Python's numbers as its rewards and counts."""
        observations, rewards, terminated, truncated, infos = dicts_of(result, STEP_PARTS)
        observations = self._observations(observations)
        if _ALL not in terminated:
            raise BreachError(f"it has no '{_ALL}' in terminateds, which says when it is over")
        for flags in (terminated, truncated):
            for agent, flag in flags.items():
                if not isinstance(flag, bool | int | np.bool_ | np.integer):
                    raise BreachError(f"it has {flag!r} as the ending of {agent!r}, not a bool")
                if flag and agent != _ALL:
                    self._check_known(agent, "an ending")
        return observations, self._rewards(rewards), terminated, truncated, self._infos(infos)

    def _observations(self, observations: AgentDict) -> AgentDict:
        copies = {}
        for agent, observation in observations.items():
            space = self._spaces[agent] if agent in self._spaces else self.admit(agent)
            try:
                copies[agent] = checked_copy(observation, space)
            except BreachError as error:
                raise BreachError(f"the observation of {agent!r}{error}") from None
        return copies

    def _rewards(self, rewards: AgentDict) -> AgentDict:
        """Return them as floats. `Episode` drops an episode whose reward is not finite."""
        floats = {}
        for agent, given in rewards.items():
            reward = _number(given)
            if reward is None or LARGEST_REWARD < abs(reward) < math.inf:
                raise BreachError(f"the reward of {agent!r} is {given!r}, not a number up to 1e18")
            if reward:
                self._check_known(agent, "a reward")
            floats[agent] = float(reward)
        return floats

    def _infos(self, infos: AgentDict) -> AgentDict:
        checked = dict(infos)
        for agent, info in infos.items():
            if not info or agent == _COMMON or not isinstance(info, Mapping):
                continue
            if ACTION_MASK in info and self._finds_masks and not self._may_have_mask(agent):
                raise BreachError(
                    f"the info of {agent!r} has an {ACTION_MASK}, but none had one at the reset"
                )
            if STEPS_OUT_OF_PLAY in info and not is_finite(info[STEPS_OUT_OF_PLAY]):
                value = info[STEPS_OUT_OF_PLAY]
                raise BreachError(f"{STEPS_OUT_OF_PLAY} of {agent!r} is {value!r}, not finite")
            if "events" in info:
                self._check_known(agent, "events")
                checked[agent] = {**info, "events": _counts(agent, info["events"])}
        return checked

    def _may_have_mask(self, agent: AgentId) -> bool:
        space = self._spaces.get(agent)
        if space is None or isinstance(self._env.get_action_space(agent), gym.spaces.Box):
            return True
        return isinstance(space, gym.spaces.Dict) and ACTION_MASK in space.spaces

    def _check_known(self, agent: AgentId, what: str) -> None:
        if agent not in self._spaces:
            hint = suggest(str(agent), self._by_name)
            raise BreachError(f"it has {what} under {agent!r}, which is no agent. {hint}")


def declared_agents(env: Any) -> list[AgentId]:
    """Return the agents that a `MultiAgentEnv` names before it is played."""
    return list(env.possible_agents or env.agents or env.observation_spaces or ())


def dicts_of(result: Any, names: tuple[str, ...]) -> Any:
    """Return a game's result, which must hold one dict for each of `names`."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise BreachError(f"it returned {got}. It must return ({', '.join(names)})")
    for name, part in zip(names, result, strict=True):
        if not isinstance(part, Mapping):
            raise BreachError(f"it returned {name} as {type(part).__name__}. Use a dict by agent")
    return result


def _number(value: Any) -> float | None:
    """Return a number as one of Python's, which cannot overflow, or None if it is no number."""
    if type(value) in (float, int):
        return value
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None


def is_finite(value: Any) -> bool:
    """Return whether a value is one finite number."""
    return (number := _number(value)) is not None and math.isfinite(number)


def _counts(agent: AgentId, events: Any) -> dict[str, float | None]:
    if not isinstance(events, Mapping) or not all(
        isinstance(name, str) and is_finite(count) for name, count in events.items()
    ):
        raise BreachError(
            f"it has {events!r:.200} as infos[{agent!r}]['events']. That key is for finite "
            "behaviour counts, such as {'scored': 1}; rename it if it holds anything else"
        )
    return {name: _number(count) for name, count in events.items()}


def checked_copy(value: Any, space: gym.Space) -> Any:
    """Return a copy of an observation. An error's message is the end of a sentence about it.

    A `Box` outside its bounds trains well, so it passes, unless it holds pixels.
    """
    if type(space) is gym.spaces.Box and type(value) is np.ndarray and value.shape == space.shape:
        # The usual cases, which need less than half the time of the checks below.
        is_whole = value.dtype.kind in "iu"
        is_float32 = value.dtype == np.float32
        if value.dtype == space.dtype and (is_whole or (is_float32 and np.isfinite(value).all())):
            return value.copy()
    if isinstance(space, gym.spaces.Dict):
        parts = {key: _checked_part(value, key, part) for key, part in space.items()}
        return {**value, **parts} if isinstance(value, Mapping) else parts
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_checked_part(value, key, part) for key, part in enumerate(space.spaces))
    if space.shape is None:
        return value
    try:
        array = np.array(value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise BreachError(f" is {value!r:.60}, but its space is {space}")
    if array.shape != space.shape:
        raise BreachError(f" has shape {array.shape}, but its space has shape {space.shape}")
    if array.dtype.kind == "f" and not float(abs(array).max(initial=0)) <= LARGEST_FLOAT32:
        raise BreachError(" holds NaN or infinity, or a number that float32 cannot hold")
    if not isinstance(space, gym.spaces.Box) or space.dtype == np.uint8 != array.dtype:
        whole = array.astype(space.dtype)
        is_box = isinstance(space, gym.spaces.Box)
        if (whole != array).any() or not (is_box or space.contains(whole)):
            raise BreachError(f" is {value!r:.60}, which its space {space} cannot hold")
    return array if isinstance(value, np.ndarray) else copy.deepcopy(value)


def _checked_part(value: Any, key: Any, space: gym.Space) -> Any:
    try:
        part = value[key]
    except (LookupError, TypeError):
        raise BreachError(f" has no part {key!r}, but its space has") from None
    try:
        return checked_copy(part, space)
    except BreachError as error:
        raise BreachError(f" at {key!r}{error}") from None
