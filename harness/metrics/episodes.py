"""Statistics of episodes, for everyone together and for each policy."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from harness.metrics.records import AgentRecord, EpisodeRecord, Measures, RecentStatistics
from harness.spec.blocks.criteria import BEHAVIOUR, ELO, RECENT_EPISODES, SOCIAL, SOCIAL_MEASURES

# The run's own policies together, without guests. No policy can have this name.
EVERYONE = ""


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
    for event in {event for agent in agents for event in agent["behaviour"]}:
        count = sum(agent["behaviour"].get(event, 0) for agent in agents)
        measures[BEHAVIOUR + event] = count / len(agents)
    return measures


class RecentEpisodes:
    """The metrics of the latest `size` episodes, for `EVERYONE` and for each policy or guest.

    A policy's episodes are those in which it played.
    """

    def __init__(self, size: int, saved: Mapping[str, Iterable[Measures]] | None = None) -> None:
        self._size = size
        self._measures = {player: deque(rows, size) for player, rows in (saved or {}).items()}

    def add(self, record: EpisodeRecord) -> None:
        """Add an episode for everyone who played in it."""
        by_player: dict[str, list[AgentRecord]] = {}
        for agent in record["agents"].values():
            if not agent.get("guest"):
                by_player.setdefault(EVERYONE, []).append(agent)
            by_player.setdefault(agent["policy"], []).append(agent)
        social = {SOCIAL + name: value for name, value in record.get("social", {}).items()}
        for player, agents in by_player.items():
            rows = self._measures.setdefault(player, deque(maxlen=self._size))
            rows.append(measure(agents, record["length"]) | social)

    def mean(self, metric: str, episodes: int, player: str = EVERYONE) -> float | None:
        """Return a metric's mean over the latest episodes, or None until so many have ended."""
        rows = self._latest(episodes, player)
        return _mean(rows, metric) if len(rows) >= episodes else None

    def statistics(self, player: str = EVERYONE) -> RecentStatistics:
        """Return the means over the latest `RECENT_EPISODES`, or over as many as there are."""
        rows = self._latest(RECENT_EPISODES, player)
        events = sorted({name for row in rows for name in row if name.startswith(BEHAVIOUR)})
        means: RecentStatistics = {
            "return_per_capita": _mean(rows, "return_per_capita"),
            "total_return": _mean(rows, "total_return"),
            "shaped_return_per_capita": _mean(rows, "shaped_return_per_capita"),
            "length": _mean(rows, "length"),
            "behaviour": {name.removeprefix(BEHAVIOUR): _mean(rows, name) for name in events},
        }
        if player == EVERYONE:
            means["social"] = {name: _mean(rows, SOCIAL + name) for name in SOCIAL_MEASURES}
        return means

    def to_data(self) -> dict[str, list[Measures]]:
        """Return the metrics as a checkpoint stores them, and as the constructor takes them."""
        return {player: list(rows) for player, rows in self._measures.items()}

    def _latest(self, count: int, player: str) -> list[Measures]:
        return list(itertools.islice(reversed(self._measures.get(player, deque())), count))


def value_of(statistics: Mapping[str, Any], metric: str, policy: str | None = None) -> float | None:
    """Return a metric from a summary or a line of metrics.jsonl, or None if it has no value."""
    if metric == ELO:
        ratings = statistics.get("self_play", {}).get("elo", {})
        return ratings.get(policy) if policy else max(ratings.values(), default=None)
    if metric.startswith(SOCIAL):
        return statistics.get("social", {}).get(metric.removeprefix(SOCIAL))
    means = statistics.get("policies", {}).get(policy, {}) if policy else statistics
    if metric.startswith(BEHAVIOUR) and means.get("return_per_capita") is not None:
        return means.get("behaviour", {}).get(metric.removeprefix(BEHAVIOUR), 0.0)
    return means.get(metric)


def _mean(rows: list[Measures], metric: str) -> float | None:
    """Return a metric's mean over the rows.

    An event that is missing from a row counts as 0. Any other missing metric is undefined there.
    """
    if not metric.startswith(BEHAVIOUR):
        rows = [row for row in rows if metric in row]
    return math.fsum(row.get(metric, 0.0) for row in rows) / len(rows) if rows else None
