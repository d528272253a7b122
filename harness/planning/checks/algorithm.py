"""Checks each algorithm's `Needs` against the networks and the environment."""

from collections.abc import Iterator

from harness.data import demonstrations
from harness.data.plan import Plan
from harness.errors import InputError
from harness.planning import effects
from harness.spec.blocks.algorithm import RUN_WIDE_KEYS, AlgorithmSpec
from harness.spec.blocks.algorithms import foreign_keys
from harness.spec.blocks.network import NetworkSpec
from harness.spec.patterns import first_match
from harness.spec.resolving import Phase
from harness.spec.yaml_text import dotted


def problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for each need that is not met, and each override that cannot hold."""
    yield from _run_wide_overrides(phase, plan)
    for policy in effects.policy_names(plan):
        yield from _unmet_needs(phase, plan, policy)
    yield from _joint_loss_conflicts(phase, plan)


def warnings_about(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a warning for each key of `algorithm` or `network` that is set, but has no effect."""
    spec = plan.spec
    for key, algorithm in spec.blocks("algorithm").items():
        block = phase.draft.get(*key.split("."))
        given = block if isinstance(block, dict) else {}
        unused = [name for name in foreign_keys(algorithm.name) if given.get(name) is not None]
        unused += [str(name) for *at, name in phase.draft.dropped_keys if dotted(tuple(at)) == key]
        if unused:
            names = ", ".join(sorted(unused))
            yield f"{key}: {algorithm.name} has no {names}, so that has no effect."
    if len(plan.policies) == 1 and (own := spec.algorithm_for(*plan.policies)).needs.sequential:
        yield (
            f"{own.name} lets policies learn one after another, which has no effect with only "
            "one. Set policies.sharing: independent."
        )
    yield from _idle_settings(phase, plan)
    patterns = {pattern: pattern for pattern in spec.policies.overrides}
    reached = {first_match(patterns, policy) for policy in plan.policies}
    for pattern in patterns if plan.policies else ():
        if pattern not in reached:
            yield f"policies.overrides.{pattern} has no effect, as it is no policy's first match."


def _idle_settings(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a warning for each value, other than a default, that no policy ends up using."""
    spec = plan.spec
    # By key and value: why it is idle for each policy that has it, or None where it is in force.
    reasons: dict[tuple[str, str], list[str | None]] = {}
    for policy in effects.policy_names(plan):
        idle = effects.idle_keys(spec, plan, policy)
        override = first_match(spec.policies.overrides, policy)
        for name in ("network", "algorithm"):
            top_level = getattr(spec, name)
            own = getattr(override, name, None) or top_level
            for key, value in _changed_keys(own):
                reasons.setdefault((f"{name}.{key}", repr(value)), []).append(
                    idle.get(f"{name}.{key}")
                )
            for key, value in _changed_keys(top_level):
                # `names.shadowed_flags` speaks for a flag.
                is_from_flag = phase.draft.origin((name, key)).startswith("--")
                is_given = phase.draft.get(name, key) is not None and not is_from_flag
                if is_given and value != getattr(own, key, None):
                    reason = "here, as policies.overrides replaces it for every policy"
                    reasons.setdefault((f"{name}.{key}", repr(value)), []).append(reason)
    for (key, _), found in reasons.items():
        if all(found):
            yield f"{key} has no effect {found[0]}."


def _changed_keys(block: NetworkSpec | AlgorithmSpec) -> list[tuple[str, object]]:
    """Return the keys and values in which a block differs from the defaults of its kind."""
    if isinstance(block, NetworkSpec):
        usual = dict(NetworkSpec(kind=block.kind))
    else:
        usual = {
            key: field.get_default(call_default_factory=True)
            for key, field in type(block).model_fields.items()
        }
        usual["name"] = block.name
    return [(key, value) for key, value in block if value != usual[key]]


def _run_wide_overrides(phase: Phase, plan: Plan) -> Iterator[str]:
    spec = plan.spec
    for pattern, override in spec.policies.overrides.items():
        if override.algorithm is None:
            continue
        for key in RUN_WIDE_KEYS:
            if getattr(override.algorithm, key) != getattr(spec.algorithm, key):
                text = f"is the same for every policy. Set algorithm.{key} instead."
                yield phase.problem(f"policies.overrides.{pattern}.algorithm.{key}", text)


def _unmet_needs(phase: Phase, plan: Plan, policy: str) -> Iterator[str]:
    algorithm = plan.spec.algorithm_for(policy)
    name, needs = algorithm.name, algorithm.needs
    network = plan.spec.network_for(policy)
    if not needs.supports_memory and network.has_memory:
        text = f"{name} learns from single steps, so it cannot train an LSTM or a minGRU."
        yield phase.problem("network", f"{text} Leave it out, or use ppo.")
    if not needs.supports_own_network and network.module:
        text = f"{name} builds its critics from the built-in layers. Use network.encoder, or ppo"
        yield phase.problem("network.module", f"{text} with a `critic` method in your network.")
    elif policy in plan.policies and (problem := plan.policies[policy].mismatch(algorithm)):
        yield phase.problem("algorithm", f"policy {policy}: {problem}")
    if policy in plan.policies and plan.policies[policy].traits.has_messages:
        yield from _parted_teams(phase, plan, policy)
    for label in algorithm.signals:
        has_heads = needs.supports_signals and not needs.joint_loss
        if not has_heads or network.module:
            who = "a whole network of your own" if has_heads else name
            text = f"{who} has one value, so {label} cannot have its own gamma. Leave that out."
            yield phase.problem("algorithm.intrinsic_rewards", text)
    if algorithm.cloning and needs.policy_style == "greedy":
        yield phase.problem("algorithm.cloning", f"{name} has no actor to clone into. Use sac.")
    yield from _unusable_demonstrations(phase, plan, policy)
    if needs.joint_loss and plan.has_late_spaces:
        text = f"{name} must know all its policies before training, but this game"
        yield phase.problem("algorithm", f"{text} shows them only as it runs. Choose another.")
    if algorithm.requires_global_state and plan.global_state_shape is None:
        yield phase.problem(
            "algorithm",
            f"{name} needs a global state here, but this environment has none. A custom one gives "
            "it with `state()` and `state_space`, as in PettingZoo.",
        )


def _unusable_demonstrations(phase: Phase, plan: Plan, policy: str) -> Iterator[str]:
    """Yield a problem for any that cannot be read, or that do not fit the policy if it is known."""
    algorithm = plan.spec.algorithm_for(policy)
    block = next(key for key, each in plan.spec.blocks("algorithm").items() if each is algorithm)
    for key, path in algorithm.demonstrations.items():
        try:
            if policy in plan.policies:
                demonstrations.load(path, plan.policies[policy])
            else:
                demonstrations.check(path)
        except InputError as error:
            yield phase.problem(f"{block}.{key}", str(error))


def _parted_teams(phase: Phase, plan: Plan, policy: str) -> Iterator[str]:
    """Yield a problem if the agents of a policy that has messages have teammates with another."""
    agents = plan.trained_agents
    teams = {plan.teams.get(each.agent) for each in agents if each.policy == policy}
    if any(each.policy != policy and plan.teams.get(each.agent) in teams for each in agents):
        text = "messages pass only between teammates who share a policy. Use shared or by_team."
        yield phase.problem("policies.sharing", text)


def _joint_loss_conflicts(phase: Phase, plan: Plan) -> Iterator[str]:
    first_policies: dict[str, str] = {}
    for policy in plan.policies:
        algorithm = plan.spec.algorithm_for(policy)
        first = first_policies.setdefault(algorithm.name, policy)
        if algorithm.needs.joint_loss and algorithm != plan.spec.algorithm_for(first):
            text = f"{algorithm.name} trains {first} and {policy} with one loss, so they need"
            yield phase.problem("policies.overrides", f"{text} the same algorithm settings.")
