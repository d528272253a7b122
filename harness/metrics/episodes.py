"""Statistics of episodes, for everyone together and for each policy."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from harness.metrics.records import AgentRecord, EpisodeRecord, Measures, RecentStatistics
from harness.spec.criteria import BEHAVIOUR, ELO, RECENT_EPISODES, SOCIAL, SOCIAL_MEASURES

# The run's own policies together, without guests. No policy can have this name.
EVERYONE = ""


def measure(agents: Iterable[AgentRecord], length: int) -> Measures:
    """Every metric of one episode for some of its agents. Behaviour is counted per capita."""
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
    """The measures of the latest episodes. A policy's are those in which it played."""

    def __init__(self, size: int, kept: Mapping[str, Iterable[Measures]] | None = None) -> None:
        self._size = size
        self._measures = {group: deque(rows, size) for group, rows in (kept or {}).items()}

    def add(self, record: EpisodeRecord) -> None:
        groups: dict[str, list[AgentRecord]] = {}
        for agent in record["agents"].values():
            for group in [agent["policy"]] if agent.get("guest") else [EVERYONE, agent["policy"]]:
                groups.setdefault(group, []).append(agent)
        social = {SOCIAL + name: value for name, value in record.get("social", {}).items()}
        for group, agents in groups.items():
            rows = self._measures.setdefault(group, deque(maxlen=self._size))
            rows.append(measure(agents, record["length"]) | social)

    def mean(self, metric: str, episodes: int, group: str = EVERYONE) -> float | None:
        """None until that many episodes have ended."""
        rows = self._latest(episodes, group)
        return _mean(rows, metric) if len(rows) >= episodes else None

    def report(self, group: str = EVERYONE) -> RecentStatistics:
        """Means over the latest few episodes, or as many as there are. None before the first."""
        rows = self._latest(RECENT_EPISODES, group)
        events = sorted({name for row in rows for name in row if name.startswith(BEHAVIOUR)})
        report: RecentStatistics = {
            "return_per_capita": _mean(rows, "return_per_capita"),
            "total_return": _mean(rows, "total_return"),
            "shaped_return_per_capita": _mean(rows, "shaped_return_per_capita"),
            "length": _mean(rows, "length"),
            "behaviour": {name.removeprefix(BEHAVIOUR): _mean(rows, name) for name in events},
        }
        if group == EVERYONE:
            report["social"] = {name: _mean(rows, SOCIAL + name) for name in SOCIAL_MEASURES}
        return report

    def to_data(self) -> dict[str, list[Measures]]:
        return {group: list(rows) for group, rows in self._measures.items()}

    def _latest(self, count: int, group: str) -> list[Measures]:
        return list(itertools.islice(reversed(self._measures.get(group, deque())), count))


def value_of(statistics: Mapping[str, Any], metric: str, policy: str | None = None) -> float | None:
    """Finds a metric in a summary, or in a line of metrics.jsonl."""
    if metric == ELO:
        ratings = statistics.get("self_play", {}).get("elo", {})
        return ratings.get(policy) if policy else max(ratings.values(), default=None)
    if metric.startswith(SOCIAL):
        return statistics.get("social", {}).get(metric.removeprefix(SOCIAL))
    own = statistics.get("policies", {}).get(policy, {}) if policy else statistics
    if metric.startswith(BEHAVIOUR) and own.get("return_per_capita") is not None:
        return own.get("behaviour", {}).get(metric.removeprefix(BEHAVIOUR), 0.0)
    return own.get(metric)


def _mean(rows: list[Measures], metric: str) -> float | None:
    """An event that is missing did not happen. Any other metric that is missing is undefined."""
    if not metric.startswith(BEHAVIOUR):
        rows = [row for row in rows if metric in row]
    return math.fsum(row.get(metric, 0.0) for row in rows) / len(rows) if rows else None
