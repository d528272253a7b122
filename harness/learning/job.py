"""What a trial is given, and what each update gives back. Neither needs torch or RLlib."""

import os
from dataclasses import dataclass, field
from typing import Any

from harness.learning.plan import Plan
from harness.metrics.conditions import Conditions
from harness.metrics.episodes import EpisodeRecord
from harness.store.checkpoints import PolicyState


class StopRequestedError(Exception):
    """Sampling was abandoned, because the run is to stop."""


@dataclass(frozen=True)
class Job:
    plan: Plan
    # What to start from. Policies and layers that are left out start afresh.
    policies: dict[str, PolicyState] = field(default_factory=dict)
    progress: dict[str, Any] | None = None
    # All in one process, without Ray.
    local: bool = False
    log_level: str = "INFO"


@dataclass(frozen=True)
class Update:
    env_steps: int
    agent_steps: int
    seconds: float
    has_samples: bool
    episodes: list[EpisodeRecord]
    # By policy, for those that learned.
    losses: dict[str, dict[str, float | None]]
    schedules: dict[str, float]
    conditions: Conditions
    times: dict[str, float]


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
