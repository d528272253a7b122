"""Judges targets and plateaus on recent episodes, and puts them into words."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from harness.metrics.episodes import EVERYONE, RecentEpisodes
from harness.metrics.records import PlateauData
from harness.spec.blocks.criteria import Plateau, Statistic, Target
from harness.spec.patterns import matching


def current_values(
    statistic: Statistic, recent: RecentEpisodes, policies: Iterable[str]
) -> dict[str, float] | None:
    """Return the statistic for each policy that it names, or else under the key `EVERYONE`.

    Return None until each of them has played enough episodes.
    """
    values = {}
    # A pattern is for the run's own policies. A guest is named in full.
    players = [EVERYONE] if statistic.policy is None else matching(statistic.policy, policies)
    for player in players or [str(statistic.policy)]:
        if (value := recent.mean(statistic.metric, statistic.over_episodes, player)) is None:
            return None
        values[player] = value
    return values


def is_met(target: Target, values: dict[str, float] | None) -> bool:
    """Return whether there are values, and all of them lie within the target's bounds."""
    return values is not None and all(
        (target.at_least is None or value >= target.at_least)
        and (target.at_most is None or value <= target.at_most)
        for value in values.values()
    )


def describe_if_met(target: Target, recent: RecentEpisodes, policies: Iterable[str]) -> str | None:
    """Return the target and its values in words if it is met, or else None."""
    values = current_values(target, recent, policies)
    if values is None or not is_met(target, values):
        return None
    return f"{describe_target(target)}, at {describe_values(values)}"


def describe_statistic(statistic: Statistic) -> str:
    """Return a phrase such as "length of policy red over 20 episodes"."""
    whose = "" if statistic.policy is None else f" of policy {statistic.policy}"
    return f"{statistic.metric}{whose} over {statistic.over_episodes:,} episodes"


def describe_target(target: Target) -> str:
    """Return a clause such as "length over 20 episodes is at least 5"."""
    bounds = [
        f"{words} {bound:g}"
        for words, bound in [("at least", target.at_least), ("at most", target.at_most)]
        if bound is not None
    ]
    return f"{describe_statistic(target)} is {' and '.join(bounds)}"


def describe_values(values: dict[str, float]) -> str:
    """Return the result of `current_values` in words."""
    return ", ".join(f"{player} {value:.6g}".strip() for player, value in values.items())


@dataclass
class PlateauWatch:
    """The best values so far, and the env step at which any of them last improved."""

    best: dict[str, float] = field(default_factory=dict)
    improved_at: int | None = None

    def observe(self, rule: Plateau, values: dict[str, float] | None, env_steps: int) -> None:
        """Record each value that beats its best by more than `rule.min_change`."""
        sign = 1 if rule.goal == "max" else -1
        for player, value in (values or {}).items():
            if player not in self.best or sign * (value - self.best[player]) > rule.min_change:
                self.best[player] = value
                self.improved_at = env_steps

    def is_flat(self, rule: Plateau, env_steps: int) -> bool:
        """Return whether nothing has improved for `rule.patience_env_steps`."""
        if self.improved_at is None:
            return False
        return env_steps - self.improved_at >= rule.patience_env_steps

    def to_data(self) -> PlateauData:
        """Return a copy of the fields, as a checkpoint stores them."""
        return {"best": dict(self.best), "improved_at": self.improved_at}
