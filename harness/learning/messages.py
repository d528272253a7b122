"""What passes between the trial and its runners."""

from dataclasses import dataclass, field
from typing import Any

from harness.learning.fragment import Fragment
from harness.metrics.conditions import Conditions
from harness.metrics.episodes import EpisodeRecord
from harness.store.formats import Arrays


@dataclass(frozen=True)
class Briefing:
    """All that a runner needs for one update. It comes with every call, so a new runner has it."""

    version: int
    weights: dict[str, Arrays]
    conditions: Conditions


@dataclass(frozen=True)
class Rollout:
    env_steps: int
    agent_steps: int
    fragments: dict[str, Fragment]
    # Each with `env_steps`: how many this runner had taken for this rollout when it ended.
    episodes: list[EpisodeRecord]
    seconds: dict[str, float]
    # The runner's `MetricsLogger`, reduced.
    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """A runner answers several times a second, so that a stop or a hang is noticed."""

    # Once its quota is played.
    rollout: Rollout | None = None
    # Why environments had to be dropped.
    faults: tuple[str, ...] = ()
    # Why the run cannot go on.
    failure: str | None = None
