"""Construction of a user's environment from `module:function`."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.adapters import GymnasiumAdapter, PettingZooAdapter, TurnBasedAdapter
from envs.batches.batch import Batch
from envs.batches.own import OwnBatch
from envs.batches.single import SingleGame
from envs.batches.vector import VectorBatch
from envs.batches.vmas import VmasBatch, simulator_in
from envs.description import BATCH_SIZES
from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve
from envs.step_checks import declared_agents
from envs.tuple_games import TupleAdapter, rewards_each_agent

_CONFIG_PARAMETERS = ("config", "env_config", "cfg")


def make_env(
    factory: str,
    args: Mapping[str, Any] | None = None,
    worker_index: int = 0,
    env_index: int = 0,
    shown: object = None,
) -> MultiAgentEnv:
    """Call the factory, and return its environment as a `MultiAgentEnv`. A batch has one game.

    `args` are passed as keywords, or as one mapping if the factory takes RLlib's `config`.
    An error quotes them, or `shown` in their place.
    """
    function, args = _function_of(factory), dict(args or {})
    with _explaining(factory, shown or args):
        # A game that is no batch may mean something else by `games`, so only the result tells.
        required = [n for n, p in _parameters(function).items() if p.default is p.empty]
        one = {name: 1 for name in BATCH_SIZES if name in required}
        made = _call(function, one | args, worker_index, env_index)
        if (batch := _as_batch(made)) is None:
            if "games" in one.keys() - args.keys():
                raise EnvSetupError(f"it takes `games`, but its {type(made).__name__} is no batch.")
            return as_multi_agent_env(made)
    if batch.games > 1:
        batch.close()
        batch = make_batch(factory, args, 1, worker_index, shown)
    return SingleGame(batch)


def make_batch(
    factory: str, args: Mapping[str, Any], games: int, worker_index: int = 0, shown: object = None
) -> Batch:
    """Return so many games from a factory of batches. The other arguments are `make_env`'s."""
    function = _function_of(factory)
    with _explaining(factory, shown or args):
        name = next((n for n in BATCH_SIZES if n in _parameters(function) or n in args), None)
        if name is None:
            raise EnvSetupError(
                "it returns a batch, so it needs a parameter `games` or `num_envs`."
            )
        batch = _as_batch(_call(function, {**args, name: games}, worker_index, 0))
        if batch is None or batch.games != games:
            got = "no batch" if batch is None else f"a batch of {batch.games}"
            raise EnvSetupError(f"it was given {name}={games}, but returned {got}.")
        return batch


def as_multi_agent_env(env: object) -> MultiAgentEnv:
    """Return an RLlib, Gymnasium or PettingZoo environment as a `MultiAgentEnv`."""
    if isinstance(env, MultiAgentEnv):
        if not declared_agents(env):
            # Games for RLlib's older API stack name them in `_agent_ids`, or not at all.
            agents = sorted(getattr(env, "_agent_ids", ()), key=str) or env.reset(seed=0)[0]
            env.possible_agents, env.agents = list(agents), list(agents)
        return env
    if isinstance(env, gym.Env):
        return TupleAdapter(env) if rewards_each_agent(env) else GymnasiumAdapter(env)
    # Whoever made one of PettingZoo's games has imported it.
    if pettingzoo := sys.modules.get("pettingzoo"):
        if isinstance(env, pettingzoo.ParallelEnv):
            return PettingZooAdapter(env)
        if isinstance(env, pettingzoo.AECEnv):
            return TurnBasedAdapter(env)
    raise EnvSetupError(
        f"it returned {type(env).__name__}, but must return an RLlib MultiAgentEnv, "
        "a PettingZoo environment, a Gymnasium environment, or a batch with `games` and `players`."
    )


def _as_batch(made: Any) -> Batch | None:
    if (simulator := simulator_in(made)) is not None:
        return VmasBatch(simulator)
    if isinstance(made, gym.vector.VectorEnv):
        return VectorBatch(made)
    # RLlib's games are Gymnasium's too, and PettingZoo's have `possible_agents`.
    is_single = isinstance(made, gym.Env) or hasattr(made, "possible_agents")
    return OwnBatch(made) if not is_single and hasattr(made, "games") else None


def _function_of(factory: str) -> Callable[..., Any]:
    function: Callable[..., Any] = resolve(factory)
    if not callable(function):
        raise EnvSetupError(f"'{factory}' must be a function or class that makes an environment.")
    return function


def _call(function: Callable[..., Any], args: dict[str, Any], worker: int, index: int) -> Any:
    first = next(iter(parameters := _parameters(function)), None)
    if first in _CONFIG_PARAMETERS and first not in args:
        sizes = {n: args.pop(n) for n in BATCH_SIZES if n in parameters and n in args}
        return function(EnvContext(args, worker_index=worker, vector_index=index), **sizes)
    return function(**args)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


@contextlib.contextmanager
def _explaining(factory: str, args: object) -> Iterator[None]:
    try:
        yield
    except EnvSetupError as error:
        raise EnvSetupError(f"'{factory}': {error}") from None
    except Exception as error:
        raise EnvSetupError(
            f"'{factory}' failed with {describe_exception(error)}. It was given env.args = {args}."
        ) from error
