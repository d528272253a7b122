"""Where a run stands in one curriculum."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from harness.metrics import targets
from harness.metrics.counters import Counters, budget_used, policy_shares
from harness.metrics.episodes import RecentEpisodes
from harness.metrics.records import CurriculumData, EpisodeRecord, Measures
from harness.spec.blocks.criteria import Lesson, LessonEnd, StopSpec
from harness.spec.patterns import matches

_Value = TypeVar("_Value")


def by_curriculum(values: Mapping[str, _Value]) -> _Value | dict[str, _Value] | None:
    """Return values by curriculum in the form that the logs have.

    That is the bare value for a single, unnamed curriculum, a mapping for named curricula, and None
    without any.
    """
    return values.get("", dict(values) or None)


class CurriculumState:
    """The current lesson of one curriculum, and the episodes that began in that lesson."""

    def __init__(
        self, name: str, lessons: Sequence[Lesson], window: int, saved: CurriculumData
    ) -> None:
        self._name = name
        self._lessons = lessons
        self._window = window
        names = [lesson.name for lesson in lessons]
        self.index = names.index(saved["lesson"]) if saved.get("lesson") in names else 0
        self.episodes: int = saved.get("lesson_episodes", 0)
        self.recent = RecentEpisodes(window, saved.get("lesson_recent"))

    @property
    def lesson(self) -> Lesson:
        """The current lesson."""
        return self._lessons[self.index]

    @property
    def lessons_left(self) -> int:
        """The number of lessons after the current one."""
        return len(self._lessons) - 1 - self.index

    def has_begun(self, record: EpisodeRecord) -> bool:
        """Return whether an episode began in the current lesson."""
        lessons = record.get("lesson")
        began_in = lessons.get(self._name) if isinstance(lessons, dict) else lessons
        return began_in == self.lesson.name

    def add(self, record: EpisodeRecord, measures: Mapping[str, Measures]) -> None:
        """Count an episode with its `measure_by_player`, unless it began in an earlier lesson."""
        if not self.has_begun(record):
            return
        self.recent.add(measures)
        pattern = (self.lesson.until and self.lesson.until.policy) or "*"
        if any(matches(pattern, agent["policy"]) for agent in record["agents"].values()):
            self.episodes += 1

    def advance(self, stop: StopSpec, counters: Counters, policies: Sequence[str]) -> str | None:
        """Move to the next lesson if this one is over, and return a line that says why."""
        until = self.lesson.until
        if until is None or self.episodes < until.min_episodes:
            return None
        if until.target and (met := targets.describe_if_met(until.target, self.recent, policies)):
            reason = met
        elif until.env_steps and counters.env_steps >= until.env_steps:
            reason = f"{until.env_steps:,} env steps have passed"
        elif until.progress is not None and _progress(until, stop, counters) >= until.progress:
            budget = f"{until.policy}'s budget" if until.policy else "the budget"
            reason = f"{until.progress:.0%} of {budget} is used"
        else:
            return None
        self.index += 1
        self.episodes = 0
        self.recent = RecentEpisodes(self._window)
        lesson = f"{self.lesson.name} of {self._name}" if self._name else self.lesson.name
        return f"Lesson {lesson} begins at {counters.env_steps:,} env steps, as {reason}."

    def to_data(self) -> CurriculumData:
        """Return the state as a checkpoint stores it."""
        return {
            "lesson": self.lesson.name,
            "lesson_episodes": self.episodes,
            "lesson_recent": self.recent.to_data(),
        }


def _progress(until: LessonEnd, stop: StopSpec, counters: Counters) -> float:
    """Return the share of the budget that `until.progress` is compared with."""
    if until.policy is None or stop.budget_of(until.policy) is None:
        return budget_used(stop, counters)
    return min(policy_shares(stop, counters, until.policy).values(), default=0.0)
