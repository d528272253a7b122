"""The shaping weights and environment parameters that hold at one point of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from harness.metrics.counters import Counters
from harness.metrics.lessons import by_curriculum
from harness.spec.environment import Parameter
from harness.spec.model import Spec


@dataclass(frozen=True)
class Conditions:
    sharing: float = 0.0
    bonuses: dict[str, float] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    # A name, or with several curricula, one for each.
    lesson: str | dict[str, str] | None = None
    # How many lessons so far have asked for a reset.
    resets: int = 0


def conditions_at(spec: Spec, lesson_indices: Mapping[str, int], counters: Counters) -> Conditions:
    begun = {
        name: lessons[: lesson_indices.get(name, 0) + 1]
        for name, lessons in spec.curricula().items()
    }
    sharing, bonuses, parameters = spec.shaping.sharing, spec.shaping.bonuses, spec.env.parameters
    resets, now = 0, (counters.env_steps, counters.agent_steps)
    for lesson in (lesson for lessons in begun.values() for lesson in lessons):
        sharing = lesson.shaping.sharing or sharing
        bonuses = {**bonuses, **lesson.shaping.bonuses}
        parameters = {**parameters, **lesson.parameters}
        resets += lesson.reset
    return Conditions(
        sharing=sharing.at(*now) if sharing else 0.0,
        bonuses={event: bonus.at(*now) for event, bonus in bonuses.items()},
        parameters=parameters,
        lesson=by_curriculum({name: lessons[-1].name for name, lessons in begun.items()}),
        resets=resets,
    )
