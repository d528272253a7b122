"""Statistics of episodes, for everyone together and for each policy."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from harness.metrics.records import AgentRecord, EpisodeRecord, Measures, RecentStatistics
from harness.spec.blocks.criteria import (
    BEHAVIOUR,
    ELO,
    RECENT_EPISODES,
    REWARD_DENSITY,
    SOCIAL,
    SOCIAL_MEASURES,
)

# The run's own policies together, without guests. No policy can have this name.
EVERYONE = ""
RETURN = "return_per_capita"


def measure(agents: Iterable[AgentRecord], length: int) -> Measures:
    """Return every metric of one episode for some of its agents. Events are counted per capita."""
    agents = list(agents)
    total = math.fsum(agent["return"] for agent in agents)
    shaped = math.fsum(agent["shaped_return"] for agent in agents)
    measures = {
        "return_per_capita": total / len(agents),
        "total_return": total,
        "shaped_return_per_capita": shaped / len(agents),
        "length": float(length),
    }
    if ratings := [agent["elo"] for agent in agents if "elo" in agent]:
        measures[ELO] = math.fsum(ratings) / len(ratings)
    if all("rewarded_steps" in agent for agent in agents):
        rewarded = sum(agent["rewarded_steps"] for agent in agents)
        measures[REWARD_DENSITY] = rewarded / max(1, sum(agent["agent_steps"] for agent in agents))
    counts: Measures = {}
    for agent in agents:
        for event, count in agent["behaviour"].items():
            counts[event] = counts.get(event, 0) + count
    for event, count in counts.items():
        measures[BEHAVIOUR + event] = count / len(agents)
    return measures


def measure_by_player(record: EpisodeRecord) -> dict[str, Measures]:
    """Return an episode's metrics for `EVERYONE`, and for each policy or guest that played."""
    by_player: dict[str, list[AgentRecord]] = {}
    for agent in record["agents"].values():
        if not agent.get("guest"):
            by_player.setdefault(EVERYONE, []).append(agent)
        by_player.setdefault(agent["policy"], []).append(agent)
    social = {SOCIAL + name: value for name, value in record.get("social", {}).items()}
    found: dict[str, Measures] = {}
    for player, agents in by_player.items():
        is_everyone = EVERYONE in found and agents == by_player[EVERYONE]
        found[player] = (
            found[EVERYONE] if is_everyone else measure(agents, record["length"]) | social
        )
    return found


class RecentEpisodes:
    """The metrics of the latest `size` episodes, for `EVERYONE` and for each policy or guest.

    A policy's episodes are those in which it played.
    """

    def __init__(self, size: int, saved: Mapping[str, Iterable[Measures]] | None = None) -> None:
        self._size = size
        self._measures = {player: deque(rows, size) for player, rows in (saved or {}).items()}

    def add(self, episode: Mapping[str, Measures]) -> None:
        """Add an episode's `measure_by_player`."""
        for player, row in episode.items():
            self._measures.setdefault(player, deque(maxlen=self._size)).append(row)

    def mean(self, metric: str, episodes: int, player: str = EVERYONE) -> float | None:
        """Return a metric's mean over the latest episodes, or None until so many have ended."""
        rows = self._latest(episodes, player)
        return _mean(rows, metric) if len(rows) >= episodes else None

    def statistics(self, player: str = EVERYONE) -> RecentStatistics:
        """Return the means over the latest `RECENT_EPISODES`, or over as many as there are."""
        rows = self._latest(RECENT_EPISODES, player)
        return as_statistics(lambda metric: _mean(rows, metric), set().union(*rows), player)

    def to_data(self) -> dict[str, list[Measures]]:
        """Return the metrics as a checkpoint stores them, and as the constructor takes them."""
        return {player: list(rows) for player, rows in self._measures.items()}

    def _latest(self, count: int, player: str) -> list[Measures]:
        return list(itertools.islice(reversed(self._measures.get(player, deque())), count))


def as_statistics(
    mean: Callable[[str], float | None], metrics: Collection[str], player: str
) -> RecentStatistics:
    """Return a player's means as the logs have them. `metrics` has the events that occurred."""
    events = sorted(name for name in metrics if name.startswith(BEHAVIOUR))
    means: RecentStatistics = {
        "return_per_capita": mean(RETURN),
        "total_return": mean("total_return"),
        "shaped_return_per_capita": mean("shaped_return_per_capita"),
        "length": mean("length"),
        "behaviour": {name.removeprefix(BEHAVIOUR): mean(name) for name in events},
    }
    if REWARD_DENSITY in metrics:
        means["reward_density"] = mean(REWARD_DENSITY)
    if player == EVERYONE:
        means["social"] = {name: mean(SOCIAL + name) for name in SOCIAL_MEASURES}
    return means


def value_of(statistics: Mapping[str, Any], metric: str, policy: str | None = None) -> float | None:
    """Return a metric from a summary or a line of metrics.jsonl, or None if it has no value."""
    if metric == ELO:
        # A summary has each rating's mean over the final window, and a line has its present value.
        present = statistics.get("self_play", {}).get("elo", {})
        policies = statistics.get("policies", {})
        ratings = {name: policies.get(name, {}).get(ELO, now) for name, now in present.items()}
        return ratings.get(policy) if policy else max(ratings.values(), default=None)
    if metric.startswith(SOCIAL):
        return statistics.get("social", {}).get(metric.removeprefix(SOCIAL))
    means = statistics.get("policies", {}).get(policy, {}) if policy else statistics
    if metric.startswith(BEHAVIOUR) and means.get("return_per_capita") is not None:
        return means.get("behaviour", {}).get(metric.removeprefix(BEHAVIOUR), 0.0)
    return means.get(metric)


def values_in(rows: Sequence[Measures], metric: str) -> list[float]:
    """Return a metric's values in the rows that have it."""
    return [row[metric] for row in rows if metric in row]


def _mean(rows: list[Measures], metric: str) -> float | None:
    """Return a metric's mean over the rows.

    An event that is missing from a row counts as 0. Any other missing metric is undefined there.
    """
    values = values_in(rows, metric)
    count = len(rows if metric.startswith(BEHAVIOUR) else values)
    return math.fsum(values) / count if count else None
