"""The shaping weights and environment parameters that hold at one point of a run."""

from dataclasses import dataclass, field

from harness.spec.environment import Parameter
from harness.spec.model import Spec


@dataclass(frozen=True)
class Conditions:
    sharing: float = 0.0
    bonuses: dict[str, float] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    lesson: str | None = None


def conditions_at(spec: Spec, lesson_index: int, env_steps: int) -> Conditions:
    lessons = spec.curriculum[: lesson_index + 1]
    sharing, bonuses, parameters = spec.shaping.sharing, spec.shaping.bonuses, spec.env.parameters
    for lesson in lessons:
        sharing = lesson.shaping.sharing or sharing
        bonuses = {**bonuses, **lesson.shaping.bonuses}
        parameters = {**parameters, **lesson.parameters}
    return Conditions(
        sharing=sharing.at(env_steps) if sharing else 0.0,
        bonuses={event: bonus.at(env_steps) for event, bonus in bonuses.items()},
        parameters=parameters,
        lesson=lessons[-1].name if lessons else None,
    )
