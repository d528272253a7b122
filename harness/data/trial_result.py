"""What a trial tells the process that writes its run."""

import pickle
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from harness.metrics.records import EpisodeRecord, MetricsLine, RunStatistics
from harness.store.checkpoints import TrainingState

Status = Literal["running", "finished", "interrupted", "failed"]


@dataclass(frozen=True)
class RunOutcome:
    status: Status
    reason: str
    criterion: str | None = None


@dataclass(frozen=True)
class TrialResult:
    snapshot: TrainingState | None = None
    statistics: RunStatistics | None = None
    # A line of metrics.jsonl, if there was an update.
    metrics: MetricsLine | None = None
    episodes: list[EpisodeRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outcome: RunOutcome | None = None
    # By scenario, if there was an evaluation.
    videos: dict[str, bytes] = field(default_factory=dict)


class ResultPayload:
    """Carries a report inside a Tune result. Tune copies and stores results, so it is emptied."""

    def __init__(self, report: TrialResult | None) -> None:
        self._report = report

    def open(self) -> TrialResult | None:
        report, self._report = self._report, None
        return report

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        """As plain bytes. Arrays would arrive as views of Ray's object store, and die with it."""
        return _unpack, (pickle.dumps(self._report),)


def _unpack(content: bytes) -> ResultPayload:
    return ResultPayload(pickle.loads(content))
