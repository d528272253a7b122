"""The blocks that say when a run or a lesson ends."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from envs.errors import suggest
from harness.spec.environment import Parameter
from harness.spec.learning import ShapingSpec
from harness.spec.quantities import Count, Number, OneOrMany, Text, show
from harness.spec.section import PositiveCount, PositiveDuration, Section, one_of

METRICS = ("return_per_capita", "total_return", "shaped_return_per_capita", "length")
BEHAVIOUR = "behaviour/"
BUDGETS = ("env_steps", "agent_steps", "episodes", "iterations", "time")
# Reported statistics are means over this many episodes.
RECENT_EPISODES = 20


def _check_metric(name: str) -> str:
    if name in METRICS or name.startswith(BEHAVIOUR):
        return name
    if name.startswith("behavior/"):
        raise ValueError(f"{show(name)} is not a metric. Spell it with '{BEHAVIOUR}'.")
    raise ValueError(
        f"{show(name)} is not a metric. {suggest(name, [*METRICS, BEHAVIOUR + 'EVENT'])}"
    )


class Statistic(Section):
    """The mean of a metric over the latest episodes. It has no value until that many have ended."""

    metric: Annotated[Text, AfterValidator(_check_metric)] = "return_per_capita"
    over_episodes: Annotated[Count, Field(gt=0, le=10_000)] = RECENT_EPISODES
    # Only this policy's agents count. With a pattern, each policy that matches must pass.
    policy: Text | None = None


class Target(Statistic):
    at_least: Number | None = None
    at_most: Number | None = None

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError("needs at_least or at_most.")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError("can never be met, as at_least is above at_most.")
        return self


class Plateau(Statistic):
    patience_env_steps: PositiveCount
    # A smaller gain over the best value so far does not count.
    min_change: Annotated[Number, Field(ge=0)] = 0.0
    goal: Annotated[Text, one_of("max", "min")] = "max"


class StopSpec(Section):
    env_steps: PositiveCount | None = None
    agent_steps: PositiveCount | None = None
    episodes: PositiveCount | None = None
    iterations: PositiveCount | None = None
    time: PositiveDuration | None = None
    target: Annotated[list[Target], OneOrMany] = Field(default_factory=list)
    plateau: Plateau | None = None

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if not self.budgets():
            raise ValueError(
                "a run needs a budget, such as `stop: {env_steps: 500k}`. "
                f"Give at least one of {', '.join(BUDGETS)}."
            )
        return self

    def budgets(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in BUDGETS if getattr(self, name) is not None}


class LessonEnd(Section):
    """The first of these to be met ends the lesson, once `min_episodes` of it have been played."""

    # The share of the run's budget that has been used.
    progress: Annotated[Number, Field(gt=0, lt=1)] | None = None
    # Counted from the start of the run.
    env_steps: PositiveCount | None = None
    # Only episodes that began in this lesson count.
    target: Target | None = None
    min_episodes: Annotated[Count, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _can_end(self) -> Self:
        if not (self.progress or self.env_steps or self.target):
            raise ValueError("needs progress, env_steps or target.")
        return self


class Lesson(Section):
    """What a lesson does not set stays as it was in the one before."""

    name: Text
    parameters: dict[Text, Parameter] = Field(default_factory=dict)
    shaping: ShapingSpec = Field(default_factory=ShapingSpec)
    until: LessonEnd | None = None


def _check_lessons(lessons: list[Lesson]) -> list[Lesson]:
    names = [lesson.name for lesson in lessons]
    for lesson in lessons:
        if names.count(lesson.name) > 1:
            raise ValueError(f"two lessons are named {show(lesson.name)}. Rename one.")
        if lesson is not lessons[-1] and lesson.until is None:
            raise ValueError(f"the lesson {show(lesson.name)} needs `until`, or it never ends.")
    if lessons and lessons[-1].until is not None:
        raise ValueError("the last lesson lasts until the run stops. Move its `until` to `stop`.")
    return lessons


Curriculum = Annotated[list[Lesson], AfterValidator(_check_lessons)]
