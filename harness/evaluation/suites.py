"""What `evaluate` prints and stores for a suite: one table, from this command's evaluations."""

import contextlib
from collections.abc import Iterator, Sequence

from harness.errors import HarnessError
from harness.evaluation.result_text import stored_by_run
from harness.evaluation.results import Evaluation
from harness.metrics import uncertainty
from harness.reporting.arms import read_study
from harness.reporting.sections import suites
from harness.reporting.suite import table_of
from harness.store import uploads
from harness.store.run_folder import SUITE, RunFolder


def describe(given: Sequence[RunFolder], evaluations: Sequence[Evaluation]) -> Iterator[str]:
    """Yield the lines of the table, and write it into a lone suite's folder, if that is allowed."""
    arms, stored = read_study(given).arms, stored_by_run(evaluations)
    for run in (run for arm in arms for run in arm.runs):
        run.evaluations = stored.get(run.folder.path, [])
    table = table_of(given, arms, (), uncertainty.MEAN)
    yield from suites.lines(table)
    for folder in given if len(given) == 1 else ():
        with contextlib.suppress(HarnessError):
            folder.storage.write(SUITE, table.to_json())
            uploads.upload(folder.path)
            yield f"Table: {folder.path / SUITE}"
