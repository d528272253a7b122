"""Checks that the events, policies and flags that a spec names each reach something."""

from collections.abc import Iterator

from envs.errors import suggest
from harness.data.plan import Plan
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.criteria import BEHAVIOUR
from harness.spec.patterns import matching
from harness.spec.resolving import Phase
from harness.spec.yaml_text import dotted


def unknown_events(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for each bonus or statistic whose event the game does not have."""
    spec = plan.spec
    events = [
        (f"{key}.bonuses.{name}", name)
        for key, shaping in spec.blocks("shaping").items()
        for name in shaping.bonuses
    ]
    for key, statistic in spec.statistics().items():
        if statistic.metric.startswith(BEHAVIOUR):
            events.append((f"{key}.metric", statistic.metric.removeprefix(BEHAVIOUR)))
    remedy = kind_of(spec.env).unknown_event_remedy
    for key, name in events:
        if name not in plan.event_names:
            nearest = suggest(name, plan.event_names)
            yield phase.problem(key, f"the game has no event '{name}'. {nearest}{remedy}")


def unknown_policies(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for each pattern that matches no policy, and if every policy is frozen."""
    names = kind_of(plan.spec.env).possible_policies(plan)
    if names is None:
        return  # The trainer says which patterns match nothing, once the game has connected.
    for key, pattern in plan.spec.policy_patterns():
        if not matching(pattern, names) and pattern not in plan.spec.guest_names(names):
            yield phase.problem(key, f"there is no policy '{pattern}'. {suggest(pattern, names)}")
    if all(map(plan.is_frozen, names)) and not plan.spec.inference:
        text = "freezes every policy. Leave one to learn, or use --inference."
        yield phase.problem("policies.frozen", text)


def shadowed_flags(phase: Phase) -> Iterator[str]:
    """Yield a warning for each key that a flag sets, but that the spec overrides for a policy."""

    def is_from_flag(*path: str) -> bool:
        return phase.draft.origin(path).startswith("--")

    for pattern, blocks in phase.spec.to_data()["policies"]["overrides"].items():
        for block, key in [(name, key) for name, keys in blocks.items() for key in keys]:
            override = ("policies", "overrides", pattern, block, key)
            is_shadowed = is_from_flag(block, key) and not is_from_flag(*override)
            if is_shadowed and phase.draft.get(block, key) is not None:
                yield f"{block}.{key} does not reach {pattern}, which has {dotted(override)}."
