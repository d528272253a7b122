"""Construction of a user's environment from `module:function`."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.adapters import GymnasiumAdapter, PettingZooAdapter, TurnBasedAdapter
from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve

_CONFIG_PARAMETERS = ("config", "env_config", "cfg")


def make_env(
    factory: str,
    args: Mapping[str, Any] | None = None,
    worker_index: int = 0,
    env_index: int = 0,
    shown: object = None,
) -> MultiAgentEnv:
    """Call the factory, and return its environment as a `MultiAgentEnv`.

    `args` are passed as keywords, or as one mapping if the factory takes RLlib's `config`.
    An error quotes them, or `shown` in their place.
    """
    function = resolve(factory)
    if not callable(function):
        raise EnvSetupError(f"'{factory}' must be a function or class that makes an environment.")
    args = dict(args or {})
    try:
        if _takes_config(function, args):
            made = function(EnvContext(args, worker_index=worker_index, vector_index=env_index))
        else:
            made = function(**args)
        return as_multi_agent_env(made)
    except EnvSetupError as error:
        raise EnvSetupError(f"'{factory}': {error}") from None
    except Exception as error:
        raise EnvSetupError(
            f"'{factory}' failed with {describe_exception(error)}. "
            f"It was given env.args = {shown or args}."
        ) from error


def as_multi_agent_env(env: object) -> MultiAgentEnv:
    """Return an RLlib, Gymnasium or PettingZoo environment as a `MultiAgentEnv`."""
    if isinstance(env, MultiAgentEnv):
        return env
    if isinstance(env, gym.Env):
        return GymnasiumAdapter(env)
    # Whoever made one of PettingZoo's games has imported it.
    if pettingzoo := sys.modules.get("pettingzoo"):
        if isinstance(env, pettingzoo.ParallelEnv):
            return PettingZooAdapter(env)
        if isinstance(env, pettingzoo.AECEnv):
            return TurnBasedAdapter(env)
    raise EnvSetupError(
        f"it returned {type(env).__name__}, but must return an RLlib MultiAgentEnv, "
        "a PettingZoo environment or a Gymnasium environment."
    )


def _takes_config(function: Callable[..., Any], args: Mapping[str, Any]) -> bool:
    try:
        first = next(iter(inspect.signature(function).parameters), None)
    except (TypeError, ValueError):
        return False
    return first in _CONFIG_PARAMETERS and first not in args
