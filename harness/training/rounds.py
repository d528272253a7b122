"""What all workers together have played and learned in one round, as the first one hears of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import cast

import numpy as np

from envs.unity.statistics import GameStatistics
from harness.data.messages import Rollout
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import (
    EpisodeRecord,
    LearningStatistics,
    MetricsLine,
    RecentStatistics,
    RunStatistics,
)
from harness.training.faults import Loss


@dataclass(frozen=True)
class Tally:
    """What one worker has to say after an update."""

    # Seconds, by timer.
    times: dict[str, float]
    # `Runners.pipeline`
    pipeline: dict[str, float]
    notes: list[str]
    faults: list[Loss]
    # On a cluster, the ids of its runners' nodes.
    nodes: set[str]


class Round:
    """The records of every runner's rollout, in the runners' order, without their experience."""

    def __init__(
        self, rollouts: list[Rollout], settings: EnvSettings, env_steps_before: int
    ) -> None:
        self.rollouts = rollouts
        self.settings = settings
        self.env_steps = sum(rollout.env_steps for rollout in rollouts)
        # By player, guests included.
        self.player_steps = Counter[str]()
        for rollout in rollouts:
            self.player_steps.update(rollout.agent_steps)
        # Whether anyone acted and then observed again or ended.
        self.has_samples = any(rollout.has_samples for rollout in rollouts)
        self.episodes = episodes_in_order(rollouts, env_steps_before)
        # These two are known once the workers have learned from it.
        self.learned: Mapping[str, LearningStatistics] = {}
        self.seconds = 0.0

    def metrics_line(
        self, statistics: RunStatistics, times: Mapping[str, float], tallies: Sequence[Tally]
    ) -> MetricsLine:
        """Return its line of metrics.jsonl. `statistics` are the run's after it."""
        policies = {
            name: cast(RecentStatistics, {**recent, **self.learned.get(name, {})})
            for name, recent in statistics["policies"].items()
        }
        line: MetricsLine = {
            **statistics,
            "policies": policies,
            "env_steps_per_second": self.env_steps / self.seconds,
            "agent_steps_per_second": self.player_steps.total() / self.seconds,
            "update_seconds": {"total": self.seconds, **times},
            "shaping": self.settings.shaping.weights(),
        }
        if flows := [tally.pipeline for tally in tallies if tally.pipeline]:
            line["pipeline"] = means(flows) | {
                "max_policy_lag": max(flow["max_policy_lag"] for flow in flows),
                "queue_depth": sum(flow["queue_depth"] for flow in flows),
            }
        game = GameStatistics()
        for rollout in self.rollouts:
            game.take_from(rollout.game)
        if values := game.values():
            line["game"] = values
        return line


def episodes_in_order(rollouts: Sequence[Rollout], env_steps_before: int) -> list[EpisodeRecord]:
    """Return the rollouts' episodes in the order of their ends, with the run's `env_steps` then.

    The steps are counted as if the runners had taken one step each in turn.
    """
    lengths = np.array([rollout.env_steps for rollout in rollouts])
    records: list[EpisodeRecord] = []
    for runner, rollout in enumerate(rollouts):
        is_later = np.arange(len(rollouts)) > runner
        ends = np.array([record["env_steps"] for record in rollout.episodes], np.int64)
        totals = env_steps_before + np.minimum(lengths, ends[:, None] - is_later).sum(1)
        pairs = zip(rollout.episodes, totals.tolist(), strict=True)
        records += [{**record, "env_steps": total} for record, total in pairs]
    return sorted(records, key=lambda record: record["env_steps"])


def means(tables: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each key over the tables, in which a missing one counts as 0."""
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: fmean(table.get(name, 0.0) for table in tables) for name in names}
