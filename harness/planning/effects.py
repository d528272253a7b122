"""Tells the settings that reach training from those that are overridden, or that nothing reads."""

from typing import Any

from harness.data.plan import Plan
from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.spec.blocks.algorithm import RUN_WIDE_KEYS
from harness.spec.blocks.learning import SHAPING_TABLES, ShapingSpec
from harness.spec.model import Spec
from harness.spec.patterns import first_match

# What only watches, saves or labels a run.
BYSTANDERS = ["description", "checkpoints", "evaluation", "faults", "report"]
BYSTANDERS += ["resources.concurrent_runs", "resources.wait"]
# What even a frozen policy takes from its `algorithm`: how it acts, and the size of a round.
_OF_FROZEN = {"name", "agent_steps_per_update", *RUN_WIDE_KEYS}


def policy_names(plan: Plan) -> list[str]:
    """Return the policies. Until a game names them, each override stands for one, and "" too."""
    return list(plan.policies) or [*plan.spec.policies.overrides, ""]


def idle_keys(spec: Spec, plan: Plan, policy: str) -> dict[str, str]:
    """Return why each of a policy's `network` and `algorithm` keys is idle, by its dotted name.

    `plan` gives the spaces. It may be that of another spec for the same game and policies.
    """
    network, algorithm = spec.network_for(policy), spec.algorithm_for(policy)
    idle = {}
    if not (network.has_memory or network.module):
        idle["network.sequence_length"] = "without network.lstm or network.min_gru"
    if not algorithm.is_users:
        if algorithm.needs.policy_style == "greedy":
            idle["network.shared_trunk"] = f"with {algorithm.name}, which has no critic"
        if algorithm.gamma == 0 and not algorithm.signals:
            keys = {"gae_lambda", "horizon", "n_step", "tau"} & type(algorithm).model_fields.keys()
            idle |= {f"algorithm.{key}": "with algorithm.gamma: 0" for key in sorted(keys)}
    if known := plan.policies.get(policy):
        description = known.model_copy(update={"network": network})
        if not description.codec().continuous:
            idle["network.action_scale"] = "without continuous actions"
        if all(part.kind != "mask" for part in description.observations):
            idle["network.action_masks"] = "in a game without action masks"
        if not (description.flat or network.users_class):
            idle["network.normalize"] = "without observations that are flattened"
    fixed = algorithm.needs.fixed_network
    return idle | {f"network.{key}": f"with {algorithm.name}" for key in fixed}


def of_run(spec: Spec) -> dict[str, Any]:
    """Return the settings in force that are the same for all policies."""
    data = spec.model_dump(exclude={"network", "algorithm", "shaping", "env", "curriculum"})
    for key in [*BYSTANDERS, "policies.overrides", "policies.sharing"]:
        block, _, inner = key.partition(".")
        (data[block] if inner else data).pop(inner or block)
    games = [env_settings_at(spec, indices, Counters()) for indices in _stages(spec)]
    return {
        **data,
        "sampling": [getattr(spec.algorithm, key) for key in RUN_WIDE_KEYS],
        "games": [
            ((each.env or spec.env).model_dump(exclude={"parameters"}), each.parameters)
            for each in games
        ],
        "lessons": [(each.until, each.reset, each.population) for each in spec.lessons().values()],
    }


def of_policy(spec: Spec, plan: Plan, policy: str, is_frozen: bool) -> dict[str, Any]:
    """Return the settings in force for one policy, by dotted name."""
    network, algorithm = spec.network_for(policy), spec.algorithm_for(policy)
    # A kind is only a set of defaults for the other keys.
    settings = {f"network.{key}": value for key, value in network if key != "kind"}
    for key, value in algorithm:
        if not is_frozen or key in _OF_FROZEN:
            settings[f"algorithm.{key}"] = value
    if not is_frozen or spec.shares_rows(policy):
        settings["shaping"] = [_shaping(spec, indices, policy) for indices in _stages(spec)]
    idle = idle_keys(spec, plan, policy)
    return {key: value for key, value in settings.items() if key not in idle}


def _stages(spec: Spec) -> list[dict[str, int]]:
    """Return the lessons' indices at the start, and as each later lesson begins."""
    curricula = spec.curricula().items()
    return [{}, *({name: i} for name, lessons in curricula for i in range(1, len(lessons)))]


def _shaping(spec: Spec, indices: dict[str, int], policy: str) -> dict[str, Any]:
    """Return the schedules that shape a policy's rewards in these lessons."""
    layers: list[ShapingSpec | None] = [spec.shaping]
    for name, lessons in spec.curricula().items():
        layers += [lesson.shaping for lesson in lessons[: indices.get(name, 0) + 1]]
    override = first_match(spec.policies.overrides, policy)
    merged: dict[str, Any] = {}
    for layer in filter(None, [*layers, override and override.shaping]):
        for key, value in layer.model_dump(exclude_none=True).items():
            is_table = key in SHAPING_TABLES
            merged[key] = merged.get(key, {}) | value if is_table else value
    if (inequity := merged.get("inequity")) and inequity["envy"] == inequity["guilt"] == 0:
        del merged["inequity"]
    return merged
