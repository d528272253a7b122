"""Everything about a run's course that a checkpoint must hold, apart from the networks."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.metrics import targets
from harness.metrics.episodes import EpisodeRecord, RecentEpisodes
from harness.spec.criteria import RECENT_EPISODES, Lesson, Target
from harness.spec.model import Spec
from harness.spec.quantities import format_duration


@dataclass
class Counters:
    env_steps: int = 0
    agent_steps: int = 0
    episodes: int = 0
    iterations: int = 0
    # Of training, summed over all attempts. Start-up does not count.
    seconds: float = 0.0
    restarts: int = 0
    dropped_episodes: int = 0

    def used(self, budget: str) -> float:
        return float(getattr(self, "seconds" if budget == "time" else budget))


@dataclass(frozen=True)
class Stop:
    # A budget's name, `target` or `plateau`.
    criterion: str
    reason: str


def describe_budget(name: str, amount: float) -> str:
    if name == "time":
        return f"{format_duration(amount)} of training"
    return f"{amount:,.0f} {name.replace('_', ' ')}".removesuffix("s" if amount == 1 else "")


def describe_criteria(spec: Spec) -> list[str]:
    lines = [describe_budget(name, limit) for name, limit in spec.stop.budgets().items()]
    lines += [targets.describe_target(target) for target in spec.stop.target]
    if plateau := spec.stop.plateau:
        lines.append(
            f"{targets.describe_statistic(plateau)} improves by no more than "
            f"{plateau.min_change:g} in {plateau.patience_env_steps:,} env steps"
        )
    return lines


def budget_used(spec: Spec, counters: Counters) -> float:
    """The share of the budget that is nearest to its end."""
    return min(1.0, max(counters.used(name) / limit for name, limit in spec.stop.budgets().items()))


class Progress:
    def __init__(
        self, spec: Spec, policies: Sequence[str], saved: Mapping[str, Any] | None = None
    ) -> None:
        saved = saved or {}
        self._spec = spec
        self._policies = list(policies)
        self._window = max(
            [RECENT_EPISODES, *(s.over_episodes for s in spec.statistics().values())]
        )
        self.counters = Counters(**saved.get("counters", {}))
        self.recent = RecentEpisodes(self._window, saved.get("recent"))
        self.timers: dict[str, float] = dict(saved.get("timers", {}))
        # What was best by another measure says nothing about this one.
        same_measure = saved.get("plateau_measure") == self._plateau_measure()
        self._plateau = targets.PlateauWatch(**(saved.get("plateau", {}) if same_measure else {}))
        names = [lesson.name for lesson in spec.curriculum]
        self.lesson_index = names.index(saved["lesson"]) if saved.get("lesson") in names else 0
        self._lesson_episodes: int = saved.get("lesson_episodes", 0)
        self._lesson_recent = RecentEpisodes(self._window, saved.get("lesson_recent"))

    @property
    def lesson(self) -> Lesson | None:
        return self._spec.curriculum[self.lesson_index] if self._spec.curriculum else None

    def add_episodes(self, records: Sequence[EpisodeRecord]) -> None:
        self.counters.episodes += len(records)
        for record in records:
            self.recent.add(record)
            if self.lesson and record["lesson"] == self.lesson.name:
                self._lesson_episodes += 1
                self._lesson_recent.add(record)
        if rule := self._spec.stop.plateau:
            values = targets.current_values(rule, self.recent, self._policies)
            self._plateau.observe(rule, values, self.counters.env_steps)

    def add_times(self, times: Mapping[str, float]) -> None:
        for name, seconds in times.items():
            self.timers[name] = self.timers.get(name, 0.0) + seconds

    def advance_lesson(self) -> str | None:
        """Moves on to the next lesson if this one is over, and then says why."""
        until = self.lesson.until if self.lesson else None
        if until is None or self._lesson_episodes < until.min_episodes:
            return None
        if until.target and (met := self._met(until.target, self._lesson_recent)):
            reason = met
        elif until.env_steps and self.counters.env_steps >= until.env_steps:
            reason = f"{until.env_steps:,} env steps have passed"
        elif until.progress and budget_used(self._spec, self.counters) >= until.progress:
            reason = f"{until.progress:.0%} of the budget is used"
        else:
            return None
        self.lesson_index += 1
        self._lesson_episodes, self._lesson_recent = 0, RecentEpisodes(self._window)
        return reason

    def stop(self) -> Stop | None:
        """The criterion that is met. A target goes before a budget that ends with it."""
        stop = self._spec.stop
        for target in stop.target:
            if met := self._met(target, self.recent):
                return Stop("target", f"stop.target was met: {met}")
        if stop.plateau and self._plateau.is_flat(stop.plateau, self.counters.env_steps):
            return Stop(
                "plateau",
                f"stop.plateau was met: {targets.describe_statistic(stop.plateau)} has not "
                f"improved on {targets.describe_values(self._plateau.best)} since "
                f"{self._plateau.improved_at:,} env steps",
            )
        for name, limit in stop.budgets().items():
            if (used := self.counters.used(name)) >= limit:
                budget = format_duration(limit) if name == "time" else f"{limit:,}"
                return Stop(name, f"stop.{name} was met: {describe_budget(name, used)} of {budget}")
        return None

    def statistics(self) -> dict[str, Any]:
        return {
            **dataclasses.asdict(self.counters),
            **self.recent.report(),
            "policies": {policy: self.recent.report(policy) for policy in self._policies},
            **(
                {"lesson": self.lesson.name, "lesson_index": self.lesson_index}
                if self.lesson
                else {}
            ),
        }

    def scores(self) -> dict[str, float | None]:
        """What makes a policy's weights its best. None until a mean of its returns is steady."""
        return {
            policy: self.recent.mean("return_per_capita", RECENT_EPISODES, policy)
            for policy in self._policies
        }

    def to_data(self) -> dict[str, Any]:
        return {
            "counters": dataclasses.asdict(self.counters),
            "recent": self.recent.to_data(),
            "timers": dict(self.timers),
            "plateau": dataclasses.asdict(self._plateau),
            "plateau_measure": self._plateau_measure(),
            "lesson": self.lesson.name if self.lesson else None,
            "lesson_episodes": self._lesson_episodes,
            "lesson_recent": self._lesson_recent.to_data(),
        }

    def _met(self, target: Target, recent: RecentEpisodes) -> str | None:
        values = targets.current_values(target, recent, self._policies)
        if values is None or not targets.is_met(target, values):
            return None
        return f"{targets.describe_target(target)}, at {targets.describe_values(values)}"

    def _plateau_measure(self) -> dict[str, Any] | None:
        rule = self._spec.stop.plateau
        return rule.model_dump(exclude={"patience_env_steps", "min_change"}) if rule else None
