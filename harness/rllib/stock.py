"""A policy that a stock `Algorithm` trains: its config, its description, and how it is stored.

Its weights are its module's state, with those of any modules that are no policy's under `modules/`,
and with the connectors' state as text under `connectors`.
"""

import base64
import contextlib
import functools
import io
import logging
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES

from envs.description import AgentId
from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve
from harness.data.user_state import decode_state, encode_state
from harness.errors import InputError
from harness.policy.description import ModuleTraits, PolicyDescription, StockTraits
from harness.policy.rllib_forms import space_from_data, space_to_data
from harness.spec.blocks.network import NetworkSpec
from harness.spec.variables import with_values
from harness.store.checkpoints import with_prefix
from harness.store.formats import Arrays

CONNECTORS = "connectors"
CONNECTOR_COMPONENTS = COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR
_MODULES = "modules/"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep RLlib's remarks on its own API off the terminal. A run's log has them."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def users_config(network: NetworkSpec) -> AlgorithmConfig:
    """Return a copy of what the function in `module` gives, or raise `EnvSetupError`."""
    name, function = f"'{network.module}'", resolve(str(network.module))
    try:
        config = function(**with_values(network.module_args or {}))
    except Exception as error:
        raise EnvSetupError(f"{name} raised {describe_exception(error)}.") from error
    if not isinstance(config, AlgorithmConfig) or config.algo_class is None:
        raise EnvSetupError(f"{name} must return the config of an algorithm, such as PPOConfig().")
    if not (config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2):
        raise EnvSetupError(f"{name} is for RLlib's old API stack. Remove its api_stack(...).")
    return config.copy(copy_frozen=False)


def with_policies(config: AlgorithmConfig, policy_of: Mapping[AgentId, str]) -> AlgorithmConfig:
    """Give a config these agents' policies. Raise `EnvSetupError` if it names others."""
    names = list(dict.fromkeys(policy_of.values()))
    if not config.is_multi_agent:
        config.multi_agent(policies=names)
    elif set(config.policies) != set(names):
        raise EnvSetupError(
            f"it has the policies {', '.join(sorted(config.policies))}, and the spec has "
            f"{', '.join(names)}. Give them those names in policies.sharing, or leave them out."
        )
    return config.multi_agent(policy_mapping_fn=functools.partial(_policy_of, dict(policy_of)))


def described(
    policies: Mapping[str, PolicyDescription],
    network: NetworkSpec,
    policy_of: Mapping[AgentId, str],
    game: Any,
) -> dict[str, PolicyDescription]:
    """Return the descriptions with the config in `network`, and all that its connectors are given.

    `game` has the agents' `observation_spaces` and `action_spaces`.
    """
    groups = {}
    for name in policies:
        agents = [agent for agent, policy in policy_of.items() if policy == name]
        spaces = game.observation_spaces[agents[0]], game.action_spaces[agents[0]]
        groups[name] = agents, *map(space_to_data, spaces)
    cast = encode_state(groups, "the game's agents")
    return {
        name: each.model_copy(
            update={
                "network": network,
                "traits": ModuleTraits(stock=StockTraits(module_id=name, cast=cast)),
            }
        )
        for name, each in policies.items()
    }


def agents_of(description: PolicyDescription) -> dict[AgentId, str]:
    """Return the policy of each agent in the game that a policy was trained in."""
    return {a: name for name, (agents, *_) in _cast(description).items() for a in agents}


class StockPolicy:
    """One policy's module between its connectors, built as an env runner builds them."""

    @quietly()
    def __init__(self, description: PolicyDescription) -> None:
        """Raise `InputError` if the user's code fails."""
        assert description.traits.stock is not None
        self.name, cast = description.traits.stock.module_id, _cast(description)
        observations: dict[Any, gym.Space] = {}
        actions: dict[Any, gym.Space] = {}
        for agents, observed, acted in cast.values():
            observations |= dict.fromkeys(agents, space_from_data(observed))
            actions |= dict.fromkeys(agents, space_from_data(acted))
        self.observation_spaces, self.action_spaces = observations, actions
        spaces = {
            INPUT_ENV_SINGLE_SPACES: (gym.spaces.Dict(observations), gym.spaces.Dict(actions))
        }
        try:
            config = with_policies(users_config(description.network), agents_of(description))
            self.to_module = config.build_env_to_module_connector(spaces=spaces)
            self.to_env = config.build_module_to_env_connector(spaces=spaces)
            for name, space in self.to_module.observation_space.items():
                spaces[name] = space, self.to_module.action_space[name]
            spec = config.get_multi_rl_module_spec(spaces=spaces)
            spec.remove_modules([name for name in cast if name != self.name])
            self.modules = spec.build()
        except EnvSetupError as error:
            raise InputError(str(error)) from None
        except Exception as error:
            raise InputError(
                f"RLlib cannot build the policy {self.name} of '{description.network.module}': "
                f"{describe_exception(error)}. Its default modules need flat observations or "
                "images, as from the connector FlattenObservations(multi_agent=True)."
            ) from error

    def layers(self) -> Arrays:
        """Return the arrays that it acts with. A learner's weights may have more."""
        return weights_of(self.name, [self.name], self.modules.get_state())

    def load(self, weights: Arrays) -> None:
        """Load its modules. RLlib would pass over a layer that is missing."""
        if missing := self.layers().keys() - weights.keys():
            raise InputError(f"The saved weights of {self.name} lack the layer {min(missing)}.")
        self.modules.set_state(module_states(self.name, weights))


def weights_of(policy: str, policies: Collection[str], modules: Mapping[str, Arrays]) -> Arrays:
    """Return a copy of a policy's layers, from the states of all modules."""
    weights = {key: np.array(each) for key, each in modules[policy].items()}
    for name in sorted(modules.keys() - set(policies)):
        weights |= {f"{_MODULES}{name}/{key}": np.array(e) for key, e in modules[name].items()}
    return weights


def module_states(policy: str, weights: Arrays) -> dict[str, Arrays]:
    """Undo `weights_of`."""
    own = {k: v for k, v in weights.items() if k != CONNECTORS and not k.startswith(_MODULES)}
    shared = with_prefix(_MODULES, weights)
    names = {key.partition("/")[0] for key in shared}
    return {policy: own, **{name: with_prefix(f"{name}/", shared) for name in names}}


def to_array(state: dict[str, Any], owner: str) -> np.ndarray:
    """Return a state of RLlib's as uint8, without pickle."""
    return np.frombuffer(encode_state(state, owner).encode(), np.uint8).copy()


def from_array(array: np.ndarray) -> dict[str, Any]:
    """Undo `to_array`. Raise `InputError` for anything that RLlib would go on to unpickle."""
    state = decode_state(array.tobytes().decode())
    if _holds_pickle(state):
        raise InputError(
            "This policy's saved state holds a pickle, which could run any code. marl-harness "
            "writes none, so the file has been changed. Copy it again from its source."
        )
    return state


def _holds_pickle(value: Any) -> bool:
    """Look where `MeanStdFilter` keeps its arrays: in text, which it loads with pickle allowed."""
    if isinstance(value, torch.Tensor):
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biuf":
            return True
    elif isinstance(value, Mapping):
        return any(map(_holds_pickle, value.items()))
    elif isinstance(value, Collection) and not isinstance(value, str | bytes):
        return any(map(_holds_pickle, value))
    try:
        content = zlib.decompress(base64.b64decode(value))
    except (TypeError, ValueError, zlib.error):
        return False
    try:
        return not isinstance(np.load(io.BytesIO(content), allow_pickle=False), np.ndarray)
    except Exception:
        return True


def _cast(description: PolicyDescription) -> dict[str, Sequence[Any]]:
    assert description.traits.stock is not None
    return decode_state(description.traits.stock.cast)


def _policy_of(policies: Mapping[AgentId, str], agent: AgentId, *_: Any, **__: Any) -> str:
    return policies[agent]
