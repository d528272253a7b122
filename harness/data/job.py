"""What a trial is given, and what each update gives back. Neither needs torch or RLlib."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from harness.data.plan import Plan
from harness.errors import RunError
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import EpisodeRecord, LearningStatistics, RunStateData
from harness.policy.description import PolicyDescription
from harness.store.checkpoints import PolicyState


class LearnerLostError(RunError):
    """One of several learners died, perhaps with its node."""


# For a policy that the game has just shown: its first state, and a line that says where it is from.
WarmStarter = Callable[[str, PolicyDescription], tuple[PolicyState | None, str]]


@dataclass(frozen=True)
class Job:
    plan: Plan
    # What to start from. Policies and layers that are left out start afresh.
    policies: dict[str, PolicyState] = field(default_factory=dict)
    progress: RunStateData | None = None
    inherit: WarmStarter | None = None
    # All in one process, without Ray.
    local: bool = False
    log_level: str = "INFO"


@dataclass(frozen=True)
class Update:
    env_steps: int
    # By player, guests included.
    player_steps: dict[str, int]
    seconds: float
    has_samples: bool
    episodes: list[EpisodeRecord]
    # By policy, for those that learned: the losses, and the values of its `schedules`.
    learning: dict[str, LearningStatistics]
    # The statistics that the game itself reported.
    game: dict[str, float | None]
    # `AsyncSampler.statistics`, if sampling runs ahead.
    pipeline: dict[str, float]
    env_settings: EnvSettings
    times: dict[str, float]
    # What users' callbacks logged, as one reduced `MetricsLogger` for each runner.
    runner_metrics: list[dict[str, Any]] = field(default_factory=list)

    @property
    def agent_steps(self) -> int:
        return sum(self.player_steps.values())
