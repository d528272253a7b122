"""Which of a run's lines and media go to W&B, so that any run stays within its advised limits.

Those are 100,000 values for a metric, 1,000 files for a run, and a few lines a second.
"""

from collections.abc import Mapping
from typing import Any

# A short run is sent whole.
_FIRST_LINES = 100
# Later, lines are at least a second apart, and at least the training time so far divided by this.
# So each factor of e in that time adds this many, and a year has 50,000.
_LINES_PER_E = 5000
# All of a command's runs share their project's rate limit.
_LINES_A_SECOND_IN_ALL = 5
_FIRST_FILES = 300
_FILES_PER_E = 40


def is_line_due(line: Mapping[str, Any], last_seconds: float, runs: int) -> bool:
    """Return whether to send a line of metrics.jsonl, while so many `runs` are being sent.

    `last_seconds` is the training time of the last line that was sent.
    """
    if line["iterations"] <= _FIRST_LINES or "evaluation" in line:
        return True
    gap = max(1.0, last_seconds / _LINES_PER_E, runs / _LINES_A_SECOND_IN_ALL)
    return bool(line["seconds"] - last_seconds >= gap)


def are_files_due(count: int, env_steps: int, files_so_far: int, last_env_steps: int) -> bool:
    """Return whether to send an evaluation's `count` files: its table and its videos."""
    is_early = files_so_far + count <= _FIRST_FILES
    return is_early or env_steps >= last_env_steps * (1 + 1 / _FILES_PER_E) ** count
