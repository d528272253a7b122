"""Plans a run of a stock RLlib `Algorithm`: what cannot apply to it, and what it reserves."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from envs.description import AgentId, EnvDescription
from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve
from harness.data.context import takes_context
from harness.data.plan import Plan
from harness.errors import InputError
from harness.planning.mlagents_start import is_mlagents_start
from harness.policy.description import PolicyDescription
from harness.spec.blocks.learning import ShapingSpec
from harness.spec.blocks.resources import ResourcesSpec
from harness.spec.blocks.stock import OWN_KEYS, StockSpec
from harness.spec.model import Spec
from harness.spec.resolving import Phase

_IN_CONFIG = "Set it in the config."
_OURS = "Remove it, or use one of our algorithms."
# The keys that only our own loop carries out, each with its remedy.
_REFUSED = {
    "network": "Give the config an rl_module(...).",
    "policies.overrides": "Give the config algorithm_config_overrides_per_module.",
    "resources.threads": "Give the config num_cpus_per_learner.",
    **dict.fromkeys(["population", "curriculum", "policies.pool"], _OURS),
    **dict.fromkeys(["inference", "env.scenario", "resources.runner_threads"], _OURS),
}


def settings_of(spec: Spec) -> StockSpec:
    """Return the `algorithm` block of a spec whose algorithm `is_stock`."""
    assert isinstance(spec.algorithm, StockSpec)
    return spec.algorithm


def problems(phase: Phase) -> Iterator[str]:
    """Yield a problem for each key that a stock algorithm would ignore."""
    spec, draft = phase.spec, phase.draft
    if not spec.algorithm.is_stock:
        for key, block in spec.blocks("algorithm").items():
            if block.is_stock:
                yield phase.problem(key, "RLlib trains all policies or none. Name it at the top.")
        return
    refused = {key: remedy for key, remedy in _REFUSED.items() if draft.get(*key.split("."))}
    for key, value in draft.get("algorithm").items():
        if key not in OWN_KEYS and value is not None:
            refused[f"algorithm.{key}"] = _IN_CONFIG
    if draft.get("env", "device") == "cuda":
        refused["env.device"] = _OURS
    if spec.self_play:  # Its block may be empty.
        refused["self_play"] = _OURS
    if is_mlagents_start(spec.init_from):
        refused["init_from"] = f"ML-Agents' networks are not RLlib's. {_OURS}"
    if spec.init_from and spec.init_from.partial:
        refused["init_from.partial"] = _OURS
    if spec.shaping != ShapingSpec():
        refused["shaping"] = "Change the rewards in a learner's connector."
    for key, remedy in refused.items():
        yield phase.problem(key, f"has no effect on RLlib's own algorithms. {remedy}")
    for callback in spec.callbacks:
        with contextlib.suppress(EnvSetupError):  # The check of callbacks reports it.
            if takes_context(resolve(callback.name)):
                text = f"RLlib's own algorithms give {callback.name} no `context`. Remove that."
                yield phase.problem("callbacks", text)


def described(
    phase: Phase,
    policies: dict[str, PolicyDescription],
    assignment: Mapping[AgentId, str],
    env: EnvDescription,
) -> dict[str, PolicyDescription]:
    """Return the policies' descriptions as RLlib's. Each is built once, to find mistakes."""
    import torch

    from harness.rllib import stock

    policies = stock.described(policies, settings_of(phase.spec).network, assignment, env)
    try:
        with torch.random.fork_rng([]):
            for description in policies.values():
                stock.StockPolicy(description)
    except InputError as error:
        raise InputError(phase.problem("algorithm.config", str(error))) from None
    return policies


def with_resources(phase: Phase, plan: Plan) -> Plan:
    """Return the plan with the config's sizes where the spec has none, and with RLlib's bundles."""
    from harness.rllib import stock

    spec = plan.spec
    try:
        config = stock.users_config(settings_of(spec).network)
        if callable(config.policies_to_train):
            raise EnvSetupError("policies_to_train is a function. Use policies.frozen.")
        sizes = {
            "runners": config.num_env_runners,
            "envs_per_runner": config.num_envs_per_env_runner,
            "learners": config.num_learners,
            "gpus": config.num_gpus_per_learner * max(1, config.num_learners),
        }
        left_out = {k: v for k, v in sizes.items() if phase.draft.get("resources", k) is None}
        resources = ResourcesSpec.model_validate(spec.resources.model_dump() | left_out)
        sized(config, resources, local=False)
        if not config.is_multi_agent:
            config.multi_agent(policies=list(plan.policies) or ["any"], policy_mapping_fn=str)
        with stock.quietly():
            bundles = config.algo_class.default_resource_request(config).bundles
    except EnvSetupError as error:
        raise InputError(phase.problem("algorithm.config", str(error))) from None
    except Exception as error:
        text = f"RLlib refuses it: {describe_exception(error)}."
        raise InputError(phase.problem("algorithm.config", text)) from error
    spec = spec.model_copy(update={"resources": resources})
    return dataclasses.replace(plan, spec=spec, stock_bundles=tuple(bundles))


def sized(config: Any, resources: ResourcesSpec, local: bool) -> None:
    """Give an `AlgorithmConfig` the spec's sizes. With `local`, it starts no actor."""
    learners = resources.learner_count if resources.learners or resources.gpus > 1 else 0
    config.env_runners(
        num_env_runners=0 if local else resources.runners,
        num_envs_per_env_runner=resources.envs_per_runner,
        create_local_env_runner=True,
    )
    config.learners(
        num_learners=0 if local else learners,
        num_gpus_per_learner=resources.gpus / resources.learner_count,
    )
    if local:
        config.learners(num_aggregator_actors_per_learner=0)
        config.evaluation(evaluation_num_env_runners=0)


def warnings_about(plan: Plan) -> Iterator[str]:
    """Yield a sentence for each part of the user's config that the spec replaces."""
    if not plan.spec.algorithm.is_stock:
        return
    from harness.rllib import stock

    settings = settings_of(plan.spec)
    config = stock.users_config(settings.network)
    replaced = {
        "environment(...)": ("env", config.env or config.env_config),
        "policy_mapping_fn": ("policies.sharing", config.is_multi_agent),
        "seed": ("seed", config.seed is not None),
    }
    for name, (key, is_set) in replaced.items():
        if is_set:
            yield f"The {name} of {settings.config} has no effect. The spec's {key} replaces it."
