"""What `evaluate` prints and stores for a suite: its table."""

import contextlib
from collections.abc import Iterator, Sequence

import filelock

from harness.errors import HarnessError
from harness.evaluation.result_text import stored_by_run
from harness.evaluation.results import Evaluation
from harness.metrics import uncertainty
from harness.reporting.arms import read_study
from harness.reporting.sections import suites
from harness.reporting.suite import table_of
from harness.store import uploads
from harness.store.evaluations import EVALUATIONS
from harness.store.run_folder import SUITE, RunFolder


def describe(given: Sequence[RunFolder], evaluations: Sequence[Evaluation]) -> Iterator[str]:
    """Yield the lines of the table of these evaluations."""
    arms, stored = read_study(given).arms, stored_by_run(evaluations)
    for run in (run for arm in arms for run in arm.runs):
        run.evaluations = stored.get(run.folder.path, [])
    return suites.lines(table_of(given, arms, (), uncertainty.MEAN))


def store_tables(given: Sequence[RunFolder]) -> Iterator[str]:
    """Write the table of all its evaluations into each suite that allows it, and yield where."""
    for folder in filter(RunFolder.is_suite, given):
        with contextlib.suppress(HarnessError, OSError):
            # Of two commands, the one that writes last has then also read last.
            with filelock.FileLock(folder.path / EVALUATIONS / ".lock"):
                table = table_of([folder], read_study([folder]).arms, (), uncertainty.MEAN)
                folder.storage.write(SUITE, table.to_json())
            uploads.upload(folder.path)
            yield f"The table of all its evaluations: {folder.path / SUITE}"
