"""A run's state apart from its networks, and the stop criteria that are judged on that state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.metrics import targets, window
from harness.metrics.counters import Counters, policy_shares
from harness.metrics.episodes import RETURN, RecentEpisodes, measure_by_player
from harness.metrics.league import League
from harness.metrics.lessons import CurriculumState, by_curriculum
from harness.metrics.records import EpisodeRecord, RunStateData, RunStatistics
from harness.spec.blocks.criteria import ELO, POLICY_BUDGET, RECENT_EPISODES
from harness.spec.model import Spec
from harness.spec.patterns import matching
from harness.spec.quantities import format_duration


@dataclass(frozen=True)
class Stop:
    """A stop criterion that has been met, and a sentence that tells the user so."""

    # A budget's name, `target` or `plateau`.
    criterion: str
    reason: str


def describe_budget(name: str, amount: float) -> str:
    """Return an amount of a budget in words, as in "1,000 env steps"."""
    if name == "time":
        return f"{format_duration(amount)} of training"
    return f"{amount:,.0f} {name.replace('_', ' ')}".removesuffix("s" if amount == 1 else "")


def describe_criteria(spec: Spec) -> list[str]:
    """Return a phrase for each of the spec's stop criteria."""
    lines = [describe_budget(name, limit) for name, limit in spec.stop.budgets().items()]
    if budgets := spec.stop.policy_agent_steps:
        owners = {"*": "each policy" if len(budgets) == 1 else "any other policy"}
        each = [
            f"{count:,} agent steps of {owners.get(key, key)}" for key, count in budgets.items()
        ]
        lines.append(" and ".join(each))
    lines += [targets.describe_target(target) for target in spec.stop.target]
    if plateau := spec.stop.plateau:
        lines.append(
            f"{targets.describe_statistic(plateau)} improves by no more than "
            f"{plateau.min_change:g} in {plateau.patience_env_steps:,} env steps"
        )
    return lines


def score_metric(spec: Spec, policy: str) -> str:
    """Return the metric that decides which of a policy's weights are its best.

    Under self-play this is the rating: against opponents that improve, a return says little.
    """
    return ELO if spec.plays_itself(policy) else RETURN


class RunState:
    """A run's counters, recent episodes, lessons and ratings. Checkpoints store all of them."""

    def __init__(
        self, spec: Spec, policies: Sequence[str], saved: RunStateData | None = None
    ) -> None:
        saved = saved or {}
        self._spec = spec
        # A Unity game adds a policy whenever it shows a new behaviour.
        self.policies = list(policies)
        self._kept = max([RECENT_EPISODES, *(s.over_episodes for s in spec.statistics().values())])
        self.counters = Counters.from_progress(saved)
        self.recent = RecentEpisodes(self._kept, saved.get("recent"))
        self.window = saved.get("window") or window.empty_window(self.counters.env_steps)
        # The first episodes to end are the short ones, so every game must have had its turn.
        self._least_episodes = max(RECENT_EPISODES, spec.resources.env_count)
        self.timers: dict[str, float] = dict(saved.get("timers", {}))
        self.user_state = dict(saved.get("user_state", {}))
        # If `stop.plateau` now measures something else, its best values no longer apply.
        same_measure = saved.get("plateau_measure") == self._plateau_measure()
        self._plateau = targets.PlateauWatch()
        if same_measure and "plateau" in saved:
            self._plateau = targets.PlateauWatch(**saved["plateau"])
        self.league = League(spec.league, saved.get("league", {})) if spec.league else None
        stored = saved.get("curricula", {})
        self._curricula = {
            name: CurriculumState(name, lessons, self._kept, stored.get(name, {}))
            for name, lessons in spec.curricula().items()
        }

    @property
    def lesson_indices(self) -> dict[str, int]:
        """The index of the current lesson, by curriculum."""
        return {name: curriculum.index for name, curriculum in self._curricula.items()}

    @property
    def lessons_left(self) -> int:
        """The number of lessons that have yet to begin, in all curricula together."""
        return sum(curriculum.lessons_left for curriculum in self._curricula.values())

    @property
    def players(self) -> list[str]:
        """The names of all who have statistics: the policies, then the guests."""
        return [*self.policies, *self._spec.guest_names(self.policies)]

    def budget_exhausted(self, policy: str) -> bool:
        """Return whether the policy has used up its `stop.policy_agent_steps`."""
        return policy_shares(self._spec.stop, self.counters).get(policy, 0) >= 1

    def add_episodes(self, records: Sequence[EpisodeRecord]) -> None:
        """Add one update's episodes to the statistics, the ratings, the lessons and the plateau."""
        self.counters.episodes += len(records)
        curricula = self._curricula.values()
        of_this_lesson = []
        for record in records:
            if self.league and self._spec.self_play:
                self.league.rate(record)
            measures = measure_by_player(record)
            self.recent.add(measures)
            for curriculum in curricula:
                curriculum.add(record, measures)
            if all(curriculum.has_begun(record) for curriculum in curricula):
                of_this_lesson.append(measures)
        env_steps = self.counters.env_steps
        self.window = window.extended(self.window, of_this_lesson, env_steps, self._least_episodes)
        if rule := self._spec.stop.plateau:
            values = targets.current_values(rule, self._of_last_lesson(), self.policies)
            self._plateau.observe(rule, values, env_steps)

    def add_times(self, times: Mapping[str, float]) -> None:
        """Add an update's seconds to the run's timers."""
        for name, seconds in times.items():
            self.timers[name] = self.timers.get(name, 0.0) + seconds

    def advance_lessons(self) -> list[str]:
        """Move each curriculum on if its lesson is over, and return a line for each new lesson."""
        notes = [
            curriculum.advance(self._spec.stop, self.counters, self.policies)
            for curriculum in self._curricula.values()
        ]
        if any(notes):
            self._start_judging_anew()
        return [note for note in notes if note]

    def forget_results(self) -> None:
        """Forget all that the episodes so far have shown, since the game is no longer the same."""
        self._start_judging_anew()
        self.recent = RecentEpisodes(self._kept)
        for curriculum in self._curricula.values():
            curriculum.recent = RecentEpisodes(self._kept)

    def stop(self) -> Stop | None:
        """Return the stop criterion that is met, if any.

        A target is named before a budget that ends in the same update.
        """
        stop = self._spec.stop
        for target in stop.target:
            if met := targets.describe_if_met(target, self._of_last_lesson(), self.policies):
                return Stop("target", f"stop.target was met: {met}")
        is_flat = stop.plateau and self._plateau.is_flat(stop.plateau, self.counters.env_steps)
        if stop.plateau and is_flat and not self.lessons_left:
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
        shares = policy_shares(stop, self.counters)
        steps = self.counters.policy_agent_steps
        if shares and min(shares.values()) >= 1:
            each = [
                f"{name} has had {steps[name]:,} of {stop.budget_of(name):,}" for name in shares
            ]
            absent = [key for key in stop.policy_agent_steps if not matching(key, steps)]
            each += [f"{key} never played" for key in absent if key != "*"]
            return Stop(POLICY_BUDGET, f"stop.{POLICY_BUDGET} was met: {', '.join(each)}")
        return None

    def statistics(self) -> RunStatistics:
        """Return the counters and the recent results, for a line of metrics."""
        statistics: RunStatistics = {
            **self.counters.to_data(),
            **self.recent.statistics(),
            "policies": {policy: self.recent.statistics(policy) for policy in self.players},
        }
        if self.league and self._spec.self_play:
            statistics["self_play"] = self.league.statistics()
        lesson = by_curriculum({name: state.lesson.name for name, state in self._curricula.items()})
        index = by_curriculum(self.lesson_indices)
        if lesson is not None and index is not None:
            statistics["lesson"] = lesson
            statistics["lesson_index"] = index
        return statistics

    def final_statistics(self) -> dict[str, Any]:
        """Return what a summary has in place of the recent results: the final window's means."""
        statistics: dict[str, Any] = {
            **window.final_means(self.window),
            "policies": {name: window.final_means(self.window, name) for name in self.players},
        }
        if self._curricula:
            statistics["lessons_left"] = self.lessons_left
        return statistics

    def scores(self) -> dict[str, float | None]:
        """Return each policy's assured `score_metric`, or None until it has enough episodes."""
        scores = {}
        for name in self.policies:
            mean, error, episodes = window.score(self.window, score_metric(self._spec, name), name)
            scores[name] = window.assured(mean, error) if episodes >= self._least_episodes else None
        return scores

    def to_data(self) -> RunStateData:
        """Return the state as a checkpoint stores it, and as the constructor takes it back."""
        curricula = {name: curriculum.to_data() for name, curriculum in self._curricula.items()}
        data: RunStateData = {
            "counters": self.counters.to_data(),
            "recent": self.recent.to_data(),
            "window": self.window,
            "timers": dict(self.timers),
            "plateau": self._plateau.to_data(),
            "plateau_measure": self._plateau_measure(),
            "curricula": curricula,
        }
        if self.league:
            data["league"] = self.league.to_data()
        if self.user_state:
            data["user_state"] = dict(self.user_state)
        return data

    def _of_last_lesson(self) -> RecentEpisodes:
        """Return the recent episodes that began after every curriculum's last lesson had."""
        if self.lessons_left:
            return RecentEpisodes(self._kept)
        # The lesson that began last has had the fewest episodes.
        latest = min(self._curricula.values(), key=lambda each: each.episodes, default=None)
        return latest.recent if latest else self.recent

    def _start_judging_anew(self) -> None:
        self.window = window.empty_window(self.counters.env_steps)
        self._plateau = targets.PlateauWatch()

    def _plateau_measure(self) -> dict[str, object] | None:
        rule = self._spec.stop.plateau
        return rule.model_dump(exclude={"patience_env_steps", "min_change"}) if rule else None
