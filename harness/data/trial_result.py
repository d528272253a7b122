"""What the trainer tells the driver after each of its steps."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from harness.data.experience import Experience
from harness.metrics.records import EpisodeRecord, MetricsLine, RunStatistics, Status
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


@dataclass(frozen=True)
class TrialResult:
    """All that the driver is to store and show after one step of the trainer."""

    snapshot: TrainingState | None = None
    statistics: RunStatistics | None = None
    # A line of metrics.jsonl, if there was an update.
    metrics: MetricsLine | None = None
    episodes: list[EpisodeRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outcome: RunOutcome | None = None
    # By scenario, if there was an evaluation.
    videos: dict[str, bytes] = field(default_factory=dict)
    # `Update.experience`, if there was an update.
    experience: Experience | None = None


class ResultPayload:
    """Carries a `TrialResult` inside a Tune result, which Tune copies and stores."""

    def __init__(self, result: TrialResult | None) -> None:
        self._result = result

    def open(self) -> TrialResult | None:
        """Return the result and let go of it, so that Tune does not keep its weights alive."""
        result = self._result
        self._result = None
        return result

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[[bytes], "ResultPayload"], tuple[bytes]]:
        """Pickle the result as plain bytes.

        Arrays would arrive as views of Ray's object store, and die with it.
        """
        return _unpack, (pickle.dumps(self._result),)


def _unpack(content: bytes) -> ResultPayload:
    return ResultPayload(pickle.loads(content))
