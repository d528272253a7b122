"""Writes a finished run's report.html."""

from collections.abc import Callable

from envs.errors import describe_exception
from harness.errors import HarnessError
from harness.store import remote
from harness.store.run_folder import REPORT, RunFolder
from harness.text import shell_command


def write_report(run: RunFolder, warn: Callable[[str], None], *, replace: bool) -> None:
    """Write report.html. One that exists, and may be the user's own, stays unless `replace` is set.

    If `report` has made a folder of files beside it, that is made again, with the same flags.
    A failure is only a warning, as the run is complete without the report.
    """
    if not replace and run.storage.exists(REPORT):
        return
    try:
        from harness.reporting import folder

        for note in folder.refresh(run, run.path / REPORT):
            warn(note)
    except Exception as error:
        cause = error if isinstance(error, HarnessError) else f"{describe_exception(error)}."
        command = shell_command(["harness", "report", remote.shown(run.path)])
        warn(f"The report was not written: {cause} `{command}` tries again.")
