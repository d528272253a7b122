"""What the trainer is given, and what each update gives back. Neither needs torch or RLlib."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from harness.data.experience import Experience
from harness.data.plan import Plan
from harness.errors import RunError
from harness.metrics.counters import Counters
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import EpisodeRecord, LearningStatistics, MetricsLine, RunStateData
from harness.policy.description import PolicyDescription
from harness.store.checkpoints import PolicyState


class LearnerLostError(RunError):
    """One of several learners died, perhaps with its node."""


# Returns the first state of a policy that a running game has just reported, or None if it starts
# afresh, and a line that says where the state is from.
WarmStarter = Callable[[str, PolicyDescription], tuple[PolicyState | None, str]]


@dataclass(frozen=True)
class Job:
    """One attempt at training a phase: its plan, and the state to start from."""

    plan: Plan
    # What to start from. Policies and layers that are left out start afresh.
    policies: dict[str, PolicyState] = field(default_factory=dict)
    # The counters and statistics to resume with.
    progress: RunStateData | None = None
    # For policies whose spaces are not known in advance.
    inherit: WarmStarter | None = None
    # All in one process, without Ray.
    local: bool = False
    log_level: str = "INFO"
    # What was in play at `progress`, as far as it still fits the spec.
    experience: Experience = field(default_factory=Experience)
    # The last line of metrics, if training is over and only its closing evaluation is missing.
    unevaluated: MetricsLine | None = None

    def counters(self) -> Counters:
        """Return a copy of the counters to start from."""
        return Counters.from_progress(self.progress)


@dataclass(frozen=True)
class Update:
    """What happened in one round of sampling and learning."""

    env_steps: int
    # By player, guests included.
    player_steps: dict[str, int]
    seconds: float
    # Whether anyone acted and then observed again or ended.
    has_samples: bool
    episodes: list[EpisodeRecord]
    # By policy, for those that learned: the losses, and the values of its `schedules`.
    learning: dict[str, LearningStatistics]
    # The statistics that the game itself reported.
    game: dict[str, float | None]
    # `AsyncSampler.statistics`, if sampling runs ahead.
    pipeline: dict[str, float]
    env_settings: EnvSettings
    # Seconds, by timer.
    times: dict[str, float]
    # What users' callbacks logged, as one reduced `MetricsLogger` for each runner.
    runner_metrics: list[dict[str, Any]] = field(default_factory=list)
    # What is in play after it, and what the replay buffers have gained.
    experience: Experience = field(default_factory=Experience)

    @property
    def agent_steps(self) -> int:
        """The decisions of all players, guests included."""
        return sum(self.player_steps.values())
