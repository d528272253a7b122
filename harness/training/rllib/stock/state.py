"""Takes a stock `Algorithm`'s state for our checkpoints, without pickle, and puts it back."""

from collections.abc import Collection, Mapping
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import (
    COMPONENT_ENV_RUNNER,
    COMPONENT_LEARNER,
    COMPONENT_LEARNER_GROUP,
    COMPONENT_METRICS_LOGGER,
    COMPONENT_OPTIMIZER,
    COMPONENT_RL_MODULE,
)

from harness.errors import RunError
from harness.rllib import stock
from harness.store import soundness
from harness.store.checkpoints import PolicyState
from harness.store.formats import Arrays

# In the first policy's `user_state`: all of the algorithm's state that is in no policy's weights.
_REST = "rllib"
# Which modules learn follows from the spec.
_TRAINED = "should_module_be_updated"


def weights(algorithm: Algorithm, policies: Collection[str]) -> dict[str, Arrays]:
    """Return a copy of each policy's weights. Raise `RunError` if any are not finite."""
    learner = algorithm.learner_group.get_state(f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}")
    modules = learner[COMPONENT_LEARNER][COMPONENT_RL_MODULE]
    runner = algorithm.env_runner.get_state(list(stock.CONNECTOR_COMPONENTS))
    states = {name: runner[name] for name in stock.CONNECTOR_COMPONENTS}
    connectors = {stock.CONNECTORS: stock.to_array(states, "a connector")}
    found = {name: stock.weights_of(name, policies, modules) | connectors for name in policies}
    for name, arrays in found.items():
        if problem := soundness.non_finite(arrays):
            raise RunError(f"In the policy {name}, {problem}. Lower the config's lr.")
    return found


def save(algorithm: Algorithm, policies: Mapping[str, Arrays]) -> dict[str, PolicyState]:
    """Return the policies' states, given their `weights`."""
    state = algorithm.get_state()
    learner = state[COMPONENT_LEARNER_GROUP][COMPONENT_LEARNER]
    for name in (COMPONENT_RL_MODULE, COMPONENT_METRICS_LOGGER, _TRAINED):
        learner.pop(name, None)
    # Schedules and exploration follow these counts. Other metrics may hold any object.
    logged = state[COMPONENT_METRICS_LOGGER]
    logged["stats"] = {key: each for key, each in logged["stats"].items() if "_lifetime" in key}
    rest = {_REST: stock.to_array(state, "RLlib's algorithm")}
    first = next(iter(policies))
    return {n: PolicyState(w, user_state=rest if n == first else {}) for n, w in policies.items()}


def restore(algorithm: Algorithm, policies: Mapping[str, PolicyState]) -> bool:
    """Load a result of `save`, or the weights of a warm start. Return whether it was the former."""
    rest = next((each.user_state[_REST] for each in policies.values() if each.user_state), None)
    state: dict[str, Any] = {} if rest is None else stock.from_array(rest)
    learner = state.setdefault(COMPONENT_LEARNER_GROUP, {}).setdefault(COMPONENT_LEARNER, {})
    modules: dict[str, Arrays] = {}
    learner[COMPONENT_RL_MODULE] = modules
    for name, each in policies.items():
        modules |= stock.module_states(name, each.weights)
        if rest is None and stock.CONNECTORS in each.weights:
            state[COMPONENT_ENV_RUNNER] = stock.from_array(each.weights[stock.CONNECTORS])
    if rest is not None:
        # The runners are told the env steps from these, before `set_state` would load them.
        algorithm.metrics.set_state(state[COMPONENT_METRICS_LOGGER])
        if not isinstance(algorithm.config.lr, list):
            _keep_settings(algorithm, learner[COMPONENT_OPTIMIZER])
    algorithm.set_state(state)
    # RLlib does not wait for its own broadcast, and drops it if another is under way.
    loaded = algorithm.env_runner.get_state()
    algorithm.env_runner_group.foreach_env_runner(
        lambda runner: runner.set_state(loaded), local_env_runner=False
    )
    return rest is not None


def train_only(algorithm: Algorithm, modules: Collection[str]) -> None:
    """Have only these modules learn from now on."""
    algorithm.learner_group.set_state({COMPONENT_LEARNER: {_TRAINED: list(modules)}})


def _keep_settings(algorithm: Algorithm, optimizers: Mapping[str, Any]) -> None:
    """Give saved optimisers the config's settings, as a resume or a sweep may have changed them."""
    built = algorithm.learner_group.get_state(f"{COMPONENT_LEARNER}/{COMPONENT_OPTIMIZER}")
    for name, each in built[COMPONENT_LEARNER][COMPONENT_OPTIMIZER].items():
        if name in optimizers:
            optimizers[name]["state"]["param_groups"] = each["state"]["param_groups"]
