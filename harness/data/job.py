"""What the workers are given, and what each update gives back. Neither needs torch or RLlib."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

from harness.data.experience import Experience
from harness.data.plan import Plan
from harness.errors import RunError
from harness.metrics.counters import Counters
from harness.metrics.records import EpisodeRecord, MetricsLine, RunStateData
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
    # What Ray has reserved for it, if that is less than the spec's `resources.bundles`.
    bundles: list[dict[str, float]] | None = None

    def part_of(self, rank: int) -> Self:
        """Return the job with only one worker's part of the `experience`."""
        return replace(self, experience=self.experience.part_of(rank, self.plan.spec.resources))

    def counters(self) -> Counters:
        """Return a copy of the counters to start from."""
        return Counters.from_progress(self.progress)


class DriverLink:
    """What a trial hears from the driver while it trains. This class serves one process."""

    def __init__(self, stop_requested: Callable[[], bool], judged_at: Callable[[], float]) -> None:
        """`judged_at` gives the env steps at which a sweep's scheduler must see the run next."""
        self._stop_requested = stop_requested
        self._judged_at = judged_at

    def stop_requested(self) -> bool:
        """Return whether the run is to stop. Asking also shows that the caller does not hang."""
        return self._stop_requested()

    def judged_at(self) -> float:
        """Return the env steps after which the trial must wait for the driver's verdict."""
        return self._judged_at()

    def excused(self, is_excused: bool = True) -> AbstractContextManager[None]:
        """Return a context that may take any time without counting as a hang, or again may not."""
        return nullcontext()

    def __deepcopy__(self, memo: object) -> Self:
        """Tune copies a trial's config, which would copy the driver."""
        return self


@dataclass
class Update:
    """What one round of playing and learning has given."""

    # Whether the driver hears of it at once, and whether the next update waits for the answer.
    is_reported: bool = False
    is_awaited: bool = False
    # The run's, after it.
    env_steps: int = 0
    # Its line of metrics.jsonl. It has none if time ran out before anything was played.
    metrics: MetricsLine | None = None
    episodes: list[EpisodeRecord] = field(default_factory=list)
    # The numbers of the runners whose processes were started anew during it.
    replaced_runners: list[int] = field(default_factory=list)
    # What users' code has logged, as one reduced `MetricsLogger` for each runner.
    runner_metrics: list[dict[str, Any]] = field(default_factory=list)
