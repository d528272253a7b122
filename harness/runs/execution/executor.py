"""The interface between the supervisor and an executor, which runs the attempts' trials."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from harness.data.trial_result import TrialResult
from harness.runs.output.attempt import Attempt


class AttemptSource(Protocol):
    """What an executor needs of the supervisor."""

    def next_attempt(self) -> Attempt | None:
        """Return an attempt to start, or None if there is none to start now."""

    def receive(self, attempt: Attempt, result: TrialResult) -> None:
        """Take a result of an attempt's trial, which must stop once `attempt.outcome` is set."""

    def retire(
        self, attempt: Attempt, failure: str | None = None, may_restart: bool = False
    ) -> None:
        """Note that an attempt's trial is gone. `failure` is why, if it did not end by itself."""

    def stop_requested(self) -> bool:
        """Return whether all trials are to stop."""

    def say(self, text: str) -> None:
        """Show the user a line."""


# Runs trials until no attempt is under way or left to start. The path is a folder for temporary
# files that is removed even if the process is killed, where there is one.
Executor = Callable[[AttemptSource, Path | None], None]
