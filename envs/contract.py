"""Plays an environment at random for a moment, and explains how it breaks RLlib's contract."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import gymnasium as gym

from envs.description import AgentId, EnvDescription
from envs.errors import EnvSetupError, describe_exception
from envs.masks import allowed_sample
from envs.step_checks import (
    STEP_PARTS,
    BreachError,
    StepChecks,
    checked_copy,
    declared_agents,
    dicts_of,
    is_finite,
)
from envs.watchdog import HangError, watching


def describe(env: Any) -> EnvDescription:
    """Return what a `MultiAgentEnv` declares about itself, without playing it."""
    agents = declared_agents(env)
    if not agents:
        _broken("it names no agents. Set `possible_agents` in its constructor.")
    return EnvDescription(
        observation_spaces={agent: _space(env, "observation", agent) for agent in agents},
        action_spaces={agent: _space(env, "action", agent) for agent in agents},
        roles=dict(getattr(env, "agent_roles", {})),
        teams=dict(getattr(env, "agent_teams", {})),
        event_names=tuple(getattr(env, "event_names", ())),
        episode_length=getattr(env, "episode_length", 1),
    )


def check_env(
    env: Any,
    max_steps: int = 200,
    max_seconds: float = 2.0,
    with_global_state: bool = False,
    hang_timeout: float | None = None,
    finds_masks: bool = True,
) -> EnvDescription:
    """Play `env` at random, and return its description with the events and lengths that occurred.

    Raise `EnvSetupError` at the first breach of the contract. `state()` and `state_space` are
    touched only if `with_global_state` is set, since a game may use these names for other things.
    """
    declared = describe(env)
    state_space = checked_state_space(env) if with_global_state else None
    play = _CheckedPlay(env, state_space, StepChecks(env, finds_masks), hang_timeout)
    lengths = [0]
    deadline = time.monotonic() + max_seconds
    play.reset()
    while sum(lengths) < max_steps and len(lengths) <= 2 and time.monotonic() < deadline:
        lengths[-1] += 1
        if play.step(lengths[-1]):
            lengths.append(0)
            play.reset()
    return dataclasses.replace(
        declared,
        event_names=tuple(sorted({*declared.event_names, *play.event_names})),
        episode_length=max(declared.episode_length, min(lengths[:-1] or lengths)),
        global_state_shape=None if state_space is None else state_space.shape,
    )


def _broken(problem: str) -> NoReturn:
    raise EnvSetupError(f"The environment is broken: {problem}")


def _space(env: Any, kind: str, agent: AgentId) -> gym.Space:
    """Return an agent's space. `kind` is "observation" or "action"."""
    try:
        space = getattr(env, f"get_{kind}_space")(agent)
    except LookupError:
        space = None
    if not isinstance(space, gym.Space):
        _broken(f"agent {agent!r} has no Gymnasium {kind} space. Give it one in `{kind}_spaces`.")
    return space


def checked_state_space(env: Any) -> gym.Space | None:
    """Return the space of the environment's global state, or None if it declares none."""
    space = getattr(env, "state_space", None)
    if space is not None and not (isinstance(space, gym.Space) and space.shape is not None):
        _broken(f"its `state_space` is {space}. It must be the space of one array, such as a Box.")
    return space


class _CheckedPlay:
    """Plays an environment at random, and checks all that it returns."""

    def __init__(
        self, env: Any, state_space: gym.Space | None, checks: StepChecks, timeout: float | None
    ) -> None:
        self._env = env
        self._checks = checks
        self._timeout = timeout
        self._state_space = state_space
        # The observation of each agent that acts next.
        self._deciding: dict[AgentId, Any] = {}
        self._seeded_spaces: set[int] = set()
        self.event_names: set[str] = set()

    def reset(self) -> None:
        """Begin an episode."""
        call = "reset(seed=0)"
        observations, infos = self._call(
            call, lambda: self._env.reset(seed=0), ("observations", "infos")
        )
        self._check_global_state(call)
        self._check_rest(call, self._checks.reset, observations, infos)
        self._deciding = dict(observations)

    def step(self, number: int) -> bool:
        """Take a random step, and return whether the episode is over."""
        call = f"step {number}"
        actions = {agent: self._random_action(agent) for agent in self._deciding}
        observations, rewards, terminated, truncated, infos = self._call(
            call, lambda: self._env.step(actions), STEP_PARTS
        )
        self._check_global_state(call)
        for agent, reward in rewards.items():
            if not is_finite(reward):
                _broken(f"{call} rewards {agent!r} with {reward!r}. It must be one finite number.")
        step = observations, rewards, terminated, truncated, infos
        self._check_rest(call, self._checks.step, *step)
        playing = [a for a in observations if not (terminated.get(a) or truncated.get(a))]
        self._deciding = {agent: observations[agent] for agent in playing}
        return bool(terminated["__all__"] or truncated.get("__all__"))

    def _random_action(self, agent: AgentId) -> Any:
        space = _space(self._env, "action", agent)
        if id(space) not in self._seeded_spaces:
            space.seed(len(self._seeded_spaces))
            self._seeded_spaces.add(id(space))
        return allowed_sample(space, self._deciding[agent])

    def _call(self, call: str, function: Callable[[], Any], names: tuple[str, ...]) -> Any:
        """Return the result of `function`, which must hold one dict for each of `names`."""
        try:
            with watching(self._timeout):
                result = function()
        except HangError as error:
            _broken(f"{call} {error}. If it is only slow, raise that.")
        except BreachError as error:  # From an adapter around the game.
            _broken(f"in {call}, {error.ending}")
        except Exception as error:
            raise EnvSetupError(
                f"The environment is broken: {call} raised {describe_exception(error)}. "
                f"It must return ({', '.join(names)}) for any action in its spaces."
            ) from error
        try:
            return dicts_of(result, names)
        except BreachError as error:
            _broken(f"in {call}, {error.ending}")

    def _check_global_state(self, call: str) -> None:
        if self._state_space is None:
            return
        try:
            state = self._env.state()
        except Exception as error:
            raise EnvSetupError(
                f"The environment is broken: after {call}, state() raised "
                f"{describe_exception(error)}. It must return an array in `state_space`."
            ) from error
        try:
            checked_copy(state, self._state_space)
        except BreachError as error:
            _broken(f"after {call}, the global state{error.ending}")

    def _check_rest(self, call: str, check: Callable[[Any], Any], *result: Any) -> None:
        """Run the checks that also run during training, and note the events."""
        try:
            infos = check(result)[-1]
        except BreachError as error:
            _broken(f"in {call}, {error.ending}")
        for agent, info in infos.items():
            if isinstance(info, Mapping) and agent != "__common__":
                self.event_names.update(info.get("events", ()))
