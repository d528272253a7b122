"""Judges targets and plateaus on recent episodes, and puts them into words."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from harness.metrics.episodes import EVERYONE, RecentEpisodes
from harness.spec.criteria import Plateau, Statistic, Target
from harness.spec.patterns import matching


def current_values(
    statistic: Statistic, recent: RecentEpisodes, policies: Iterable[str]
) -> dict[str, float] | None:
    """By policy, or for everyone. None until each has played enough episodes."""
    values = {}
    # A pattern is for the run's own policies. A guest is named in full.
    groups = [EVERYONE] if statistic.policy is None else matching(statistic.policy, policies)
    for group in groups or [str(statistic.policy)]:
        if (value := recent.mean(statistic.metric, statistic.over_episodes, group)) is None:
            return None
        values[group] = value
    return values


def is_met(target: Target, values: dict[str, float] | None) -> bool:
    return values is not None and all(
        (target.at_least is None or value >= target.at_least)
        and (target.at_most is None or value <= target.at_most)
        for value in values.values()
    )


def met(target: Target, recent: RecentEpisodes, policies: Iterable[str]) -> str | None:
    """In words, if it is met."""
    values = current_values(target, recent, policies)
    if values is None or not is_met(target, values):
        return None
    return f"{describe_target(target)}, at {describe_values(values)}"


def describe_statistic(statistic: Statistic) -> str:
    whose = "" if statistic.policy is None else f" of policy {statistic.policy}"
    return f"{statistic.metric}{whose} over {statistic.over_episodes:,} episodes"


def describe_target(target: Target) -> str:
    bounds = [
        f"{words} {bound:g}"
        for words, bound in [("at least", target.at_least), ("at most", target.at_most)]
        if bound is not None
    ]
    return f"{describe_statistic(target)} is {' and '.join(bounds)}"


def describe_values(values: dict[str, float]) -> str:
    return ", ".join(f"{group} {value:.6g}".strip() for group, value in values.items())


@dataclass
class PlateauWatch:
    """The best values so far, and when any of them last improved."""

    best: dict[str, float] = field(default_factory=dict)
    improved_at: int | None = None

    def observe(self, rule: Plateau, values: dict[str, float] | None, env_steps: int) -> None:
        sign = 1 if rule.goal == "max" else -1
        for group, value in (values or {}).items():
            if group not in self.best or sign * (value - self.best[group]) > rule.min_change:
                self.best[group], self.improved_at = value, env_steps

    def is_flat(self, rule: Plateau, env_steps: int) -> bool:
        if self.improved_at is None:
            return False
        return env_steps - self.improved_at >= rule.patience_env_steps
