"""Runs trials one after another in this process, without Ray."""

from pathlib import Path

from harness.data.job import DriverLink
from harness.runs.execution.executor import AttemptSource
from harness.runs.execution.trainable import Trial


def run_locally(source: AttemptSource, scratch: Path | None) -> None:
    """Run each attempt's trial to its end. This is the `Executor` of `--local`."""
    while (attempt := source.next_attempt()) is not None:
        link = DriverLink(source.stop_requested, attempt.judged_at)
        trial = Trial({"job": attempt.job, "link": link})
        try:
            is_done = False
            while not is_done:
                result = trial.train()
                source.receive(attempt, result["report"].open())
                is_done = result["done"] or attempt.outcome is not None
        finally:
            trial.stop()
        source.retire(attempt)
