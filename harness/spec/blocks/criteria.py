"""The blocks that say when a run or a lesson ends."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from envs.errors import suggest
from harness.spec.blocks.learning import ShapingSpec
from harness.spec.blocks.parameter import Parameter
from harness.spec.blocks.partners import PopulationChange
from harness.spec.blocks.variant import VariantSpec
from harness.spec.patterns import first_match
from harness.spec.quantities import Count, Flag, Number, OneOrMany, Text, show
from harness.spec.section import (
    PositiveCount,
    PositiveDuration,
    Section,
    Share,
    one_of,
    without_nulls,
)

METRICS = ("return_per_capita", "total_return", "shaped_return_per_capita", "length")
BEHAVIOUR = "behaviour/"
SOCIAL_MEASURES = ("efficiency", "equality", "sustainability", "peace")
SOCIAL = "social/"
# Under self-play: the rating of the learners after the episode.
ELO = "elo"
# The share of the learners' decisions that the game paid for. It is measured if a rule asks.
REWARD_DENSITY = "reward_density"
BUDGETS = ("env_steps", "agent_steps", "episodes", "iterations", "time")
POLICY_BUDGET = "policy_agent_steps"
# The curves are means over this many episodes, and the final window has at least as many.
RECENT_EPISODES = 20


def _check_metric(name: str) -> str:
    known = [*METRICS, ELO, REWARD_DENSITY, *(SOCIAL + measure for measure in SOCIAL_MEASURES)]
    if name in known or name.startswith(BEHAVIOUR):
        return name
    if name.startswith("behavior/"):
        raise ValueError(f"{show(name)} is not a metric. Spell it with '{BEHAVIOUR}'.")
    raise ValueError(
        f"{show(name)} is not a metric. {suggest(name, [*known, BEHAVIOUR + 'EVENT'])}"
    )


Metric = Annotated[Text, AfterValidator(_check_metric)]


class Statistic(Section):
    """The mean of a metric over the latest episodes. It has no value until that many have ended."""

    metric: Metric = "return_per_capita"
    over_episodes: Annotated[Count, Field(gt=0, le=10_000)] = RECENT_EPISODES
    # Only this policy's agents count. With a pattern, each policy that matches must pass.
    policy: Text | None = None


class Target(Statistic):
    """A criterion that is met when a statistic lies within the given bounds."""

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
    """A criterion that is met when a statistic has not improved for `patience_env_steps`."""

    patience_env_steps: PositiveCount
    # A smaller gain over the best value so far does not count.
    min_change: Annotated[Number, Field(ge=0)] = 0.0
    goal: Annotated[Text, one_of("max", "min")] = "max"


def _by_policy(value: Any) -> Any:
    return without_nulls(value) if isinstance(value, dict) else {"*": value}


class StopSpec(Section):
    """The `stop` block. The first criterion that is met ends the run."""

    env_steps: PositiveCount | None = None
    agent_steps: PositiveCount | None = None
    episodes: PositiveCount | None = None
    iterations: PositiveCount | None = None
    time: PositiveDuration | None = None
    # One budget for all policies, or one for each name or pattern. A policy stops learning when its
    # budget is used up. The run ends when that holds for all policies with a budget that played.
    policy_agent_steps: Annotated[dict[Text, PositiveCount], BeforeValidator(_by_policy)] = Field(
        default_factory=dict
    )
    target: Annotated[list[Target], OneOrMany] = Field(default_factory=list)
    plateau: Plateau | None = None

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if not self.budgets() and not self.policy_agent_steps:
            raise ValueError(
                "a run needs a budget, such as `stop: {env_steps: 500k}`. "
                f"Give at least one of {', '.join(BUDGETS)}, {POLICY_BUDGET}."
            )
        return self

    def budget_of(self, policy: str) -> int | None:
        """Return a policy's budget in agent steps, if it has one."""
        return first_match(self.policy_agent_steps, policy)

    def budgets(self) -> dict[str, float]:
        """Return the budgets of the whole run that are set, by key."""
        return {name: getattr(self, name) for name in BUDGETS if getattr(self, name) is not None}


class LessonEnd(Section):
    """A lesson's `until` block. The first criterion that is met ends it, after `min_episodes`."""

    # The share of the run's budget that has been used.
    progress: Share | None = None
    # Counted from the start of the run.
    env_steps: PositiveCount | None = None
    # Only episodes that began in this lesson count.
    target: Target | None = None
    min_episodes: Annotated[Count, Field(ge=0)] = 0
    # If given, `progress` refers to this policy's budget, and `min_episodes` to its episodes.
    policy: Text | None = None

    @model_validator(mode="after")
    def _can_end(self) -> Self:
        if self.progress is None and not (self.env_steps or self.target):
            raise ValueError("needs progress, env_steps or target.")
        return self


class Lesson(Section):
    """One lesson of a curriculum. What it does not set stays as it was in the lesson before."""

    name: Text
    parameters: dict[Text, Parameter] = Field(default_factory=dict)
    # Changes to a Melting Pot substrate. The episodes in progress are then abandoned.
    env: VariantSpec | None = None
    shaping: ShapingSpec = Field(default_factory=ShapingSpec)
    population: PopulationChange | None = None
    # Abandon the episodes that are in progress when the lesson begins.
    reset: Flag = False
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


def _curriculum_form(curriculum: Any) -> str:
    return SEVERAL if isinstance(curriculum, dict) else SINGLE


# The ways to write `curriculum`: a list of lessons, or named lists that each go at their own pace.
SINGLE, SEVERAL = "single curriculum", "several curricula"
_Lessons = Annotated[list[Lesson], AfterValidator(_check_lessons)]
_Named = dict[Annotated[Text, Field(min_length=1)], Annotated[_Lessons, Field(min_length=1)]]
Curriculum = Annotated[
    Annotated[_Lessons, Tag(SINGLE)]
    | Annotated[_Named, BeforeValidator(without_nulls), Tag(SEVERAL)],
    Discriminator(_curriculum_form),
]
