"""Where a run stands in one curriculum."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.metrics import targets
from harness.metrics.counters import Counters, budget_used, policy_shares
from harness.metrics.episodes import RecentEpisodes
from harness.metrics.records import CurriculumData, EpisodeRecord, RunStateData
from harness.spec.criteria import Lesson, LessonEnd, StopSpec
from harness.spec.patterns import matches


def by_curriculum(values: Mapping[str, Any]) -> Any:
    """As the logs have it: a bare value for a single curriculum, and a mapping for named ones."""
    return values.get("", dict(values) or None)


def stored_curricula(progress: RunStateData) -> Mapping[str, CurriculumData]:
    """A single curriculum's state lies at the top of a checkpoint's progress."""
    return {"": progress} if progress.get("lesson") is not None else progress.get("curricula", {})


class CurriculumState:
    def __init__(
        self, name: str, lessons: Sequence[Lesson], window: int, saved: CurriculumData
    ) -> None:
        self._name = name
        self._lessons = lessons
        self._window = window
        names = [lesson.name for lesson in lessons]
        self.index = names.index(saved["lesson"]) if saved.get("lesson") in names else 0
        self._episodes: int = saved.get("lesson_episodes", 0)
        self._recent = RecentEpisodes(window, saved.get("lesson_recent"))

    @property
    def lesson(self) -> Lesson:
        return self._lessons[self.index]

    def add(self, record: EpisodeRecord) -> None:
        lessons = record["lesson"]
        began_in = lessons[self._name] if isinstance(lessons, dict) else lessons
        if began_in != self.lesson.name:
            return
        self._recent.add(record)
        pattern = (self.lesson.until and self.lesson.until.policy) or "*"
        self._episodes += any(matches(pattern, a["policy"]) for a in record["agents"].values())

    def advance(self, stop: StopSpec, counters: Counters, policies: Sequence[str]) -> str | None:
        """Moves on to the next lesson if this one is over, and then says so."""
        until = self.lesson.until
        if until is None or self._episodes < until.min_episodes:
            return None
        if until.target and (met := targets.met(until.target, self._recent, policies)):
            reason = met
        elif until.env_steps and counters.env_steps >= until.env_steps:
            reason = f"{until.env_steps:,} env steps have passed"
        elif until.progress is not None and _progress(until, stop, counters) >= until.progress:
            budget = f"{until.policy}'s budget" if until.policy else "the budget"
            reason = f"{until.progress:.0%} of {budget} is used"
        else:
            return None
        self.index += 1
        self._episodes, self._recent = 0, RecentEpisodes(self._window)
        lesson = f"{self.lesson.name} of {self._name}" if self._name else self.lesson.name
        return f"Lesson {lesson} begins at {counters.env_steps:,} env steps, as {reason}."

    def to_data(self) -> CurriculumData:
        return {
            "lesson": self.lesson.name,
            "lesson_episodes": self._episodes,
            "lesson_recent": self._recent.to_data(),
        }


def _progress(until: LessonEnd, stop: StopSpec, counters: Counters) -> float:
    if until.policy is None or stop.budget_of(until.policy) is None:
        return budget_used(stop, counters)
    return min(policy_shares(stop, counters, until.policy).values(), default=0.0)
