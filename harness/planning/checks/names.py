"""Checks that the events, policies, flags and values that a spec names each reach something."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from envs.errors import suggest
from harness.data.plan import Plan
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.criteria import BEHAVIOUR
from harness.spec.blocks.learning import SHAPING_TABLES, ShapingSpec
from harness.spec.model import Spec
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


def shadowed_by_lessons(spec: Spec) -> Iterator[str]:
    """Yield a warning for each value that a first lesson replaces before it has ever held."""
    own = _lesson_keys(spec.shaping, spec.population, spec.env.game_parameters())
    for place, lesson in spec.lessons().items():
        if place.endswith(".0"):
            replaced = _lesson_keys(lesson.shaping, lesson.population, lesson.parameters)
            for key, value in replaced.items():
                if own.get(key, value) != value:
                    name = f"env.{key}" if key.startswith("parameters.") else key
                    yield f"{name} has no effect, as {place}.{key} replaces it from the start."


def _lesson_keys(
    shaping: ShapingSpec, population: BaseModel | None, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the values that these blocks give, of the keys that a lesson can have too."""
    given = shaping.model_dump(exclude_defaults=True)
    for table in SHAPING_TABLES:
        given |= {f"{table}.{key}": value for key, value in given.pop(table, {}).items()}
    share = population.model_dump(include={"share"}, exclude_defaults=True) if population else {}
    blocks = {"shaping": given, "population": share, "parameters": parameters}
    return {f"{name}.{key}": value for name, own in blocks.items() for key, value in own.items()}
