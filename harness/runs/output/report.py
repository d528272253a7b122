"""Writes a finished run's report.html."""

from collections.abc import Callable

from envs.errors import describe_exception
from harness.errors import HarnessError
from harness.store.run_folder import REPORT, RunFolder


def write_report(run: RunFolder, warn: Callable[[str], None]) -> None:
    """Write report.html. A failure is only a warning, as the run is complete without it."""
    try:
        from harness.reporting.page import build_report

        run.storage.write(REPORT, build_report([run]).page.encode())
    except Exception as error:
        cause = error if isinstance(error, HarnessError) else f"{describe_exception(error)}."
        warn(f"The report was not written: {cause} `harness report {run.path}` tries again.")
