"""What a trial tells the driver after each of its steps."""

import pickle
import sys
import traceback
from dataclasses import dataclass, field
from typing import Any, Self

from harness.data.experience import Experience
from harness.data.job import Update
from harness.errors import HarnessError, StopRequestedError, describe_failure
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import MetricsLine, RunStatistics, Status
from harness.redaction import redact_message
from harness.store.checkpoints import TrainingState

# The stop criterion of a run that a sweep's scheduler has stopped.
SCHEDULER = "scheduler"


@dataclass(frozen=True)
class RunOutcome:
    """How a run ended. A finished run's `criterion` names the stop criterion that it met."""

    status: Status
    reason: str
    criterion: str | None = None

    def __post_init__(self) -> None:
        # A game's error may quote its key, and the reason goes into the summary.
        object.__setattr__(self, "reason", redact_message(self.reason))


INTERRUPTED = RunOutcome("interrupted", "interrupted")


def outcome_of(error: Exception) -> RunOutcome:
    """Return the outcome of a trial that this error ends, and print the error for the log."""
    if isinstance(error, StopRequestedError):
        print("Asked to stop.", file=sys.stderr)
        return INTERRUPTED
    traceback.print_exception(error)
    if isinstance(error, HarnessError):
        return RunOutcome("failed", str(error))
    return RunOutcome("failed", describe_failure("Training", error))


@dataclass(frozen=True)
class TrialResult:
    """All that the driver is to store and show of the updates since the last result."""

    # These three are as of the last of those updates. `final` is `RunState.final_statistics`.
    snapshot: TrainingState | None = None
    statistics: RunStatistics | None = None
    final: dict[str, Any] | None = None
    updates: list[Update] = field(default_factory=list)
    # Earlier states that may be a policy's best. Each has only its weights, window and counters.
    peaks: list[TrainingState] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outcome: RunOutcome | None = None
    # The settings to evaluate the snapshot with, if that is due.
    evaluation: EnvSettings | None = None
    # By scenario, once it has been evaluated.
    videos: dict[str, bytes] = field(default_factory=dict)
    # What is in play after the last update, and what the replay buffers have gained.
    experience: Experience | None = None
    # After a failure, which leaves no statistics: the run's `restarts` and `dropped_episodes`.
    losses: dict[str, int] = field(default_factory=dict)

    @property
    def lines(self) -> list[MetricsLine]:
        """The lines of metrics.jsonl."""
        return [update.metrics for update in self.updates if update.metrics]

    @property
    def is_awaited(self) -> bool:
        """Whether the workers wait until the driver has taken it in."""
        return not self.updates or self.updates[-1].is_awaited or self.outcome is not None


class ResultPayload:
    """Carries a `TrialResult` inside a Tune result, which Tune copies and stores.

    It travels as plain bytes. Arrays would arrive as views of Ray's object store, and die with it.
    """

    def __init__(self, result: TrialResult) -> None:
        self.is_awaited = result.is_awaited
        self._content: TrialResult | bytes | None = result

    def open(self) -> TrialResult | None:
        """Return the result and let go of it, so that Tune does not keep its weights alive."""
        content, self._content = self._content, None
        return pickle.loads(content) if isinstance(content, bytes) else content

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, object]:
        if isinstance(self._content, TrialResult):
            return vars(self) | {"_content": pickle.dumps(self._content)}
        return vars(self)
