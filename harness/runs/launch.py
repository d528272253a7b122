"""Carries out a request to train: checks it, opens the run's folder, trains, and closes the run."""

import contextlib
import dataclasses
import functools
from pathlib import Path

from harness.cluster import connection
from harness.console.display import Display
from harness.console.signals import Interrupts
from harness.data.trial_result import RunOutcome
from harness.errors import HarnessError
from harness.runs import closing
from harness.runs.execution.executor import AttemptSource
from harness.runs.execution.supervisor import Supervisor
from harness.runs.output.attempt import EarlyStopper
from harness.runs.output.context import RunContext
from harness.runs.phases import PhaseSequence
from harness.runs.setup import preparing
from harness.runs.setup.folder import open_run
from harness.runs.setup.request import Request, RunResult, read_result
from harness.runs.sweep import checks
from harness.runs.sweep.sweep import Sweep
from harness.store import remote
from harness.store.anchor import FolderAnchor
from harness.store.run_folder import RunFolder
from harness.store.uploads import Lease, Uploader
from harness.tracking.tracker import Tracker


def launch(
    request: Request,
    display: Display,
    interrupts: Interrupts,
    early_stopper: EarlyStopper | None = None,
) -> tuple[RunResult, int]:
    """Train as the request asks, and return the result with the command's exit status.

    Bad input raises `InputError` before anything is written. Any later end is in the result.
    `early_stopper` is for a lone run.
    """
    with contextlib.ExitStack() as held:
        if not request.local:
            request = dataclasses.replace(request, address=connection.job_address(request.address))
        prepared = preparing.prepare(request, held, display.say)
        request = prepared.request
        specs = checks.possible_specs(prepared) if prepared.is_group else []
        home = prepared.run.path if prepared.run else request.results
        connection.check_lasts(home)
        remote.check_writable(home)
        leave = held.enter_context(contextlib.ExitStack())
        on_cluster = not request.local and connection.join(
            request.address, prepared.phases, home, display, interrupts, leave
        )
        held.enter_context(interrupts.deferred())
        run = open_run(prepared, held, display.say)
        anchor = FolderAnchor(run.path, display.warn)
        held.callback(anchor.close)
        uploader = None
        if remote.url_of(run.path):
            uploader = Uploader(
                run.path, prepared.lease or Lease(run.path, display.say), display.warn
            )
        tracker = Tracker(run.path, display.say, display.warn, trains=True)
        possible = [*specs, *(phase.spec for phase in prepared.phases)]
        needs_ray = any(spec.algorithm.is_stock for spec in possible)
        context = RunContext(
            display, interrupts, tracker, uploader, on_cluster, anchor.follow, needs_ray
        )
        for note in prepared.notes:
            display.say(note)
        queue = (
            Sweep(prepared, specs, run, context)
            if specs
            else PhaseSequence(prepared, run, context, early_stopper)
        )

        def finalize(outcome: RunOutcome) -> tuple[RunOutcome, int]:
            tracker.close(lambda: interrupts.insistent)
            try:
                if uploader:
                    uploader.finish(lambda: bool(interrupts.number), lambda: interrupts.insistent)
            except HarnessError as error:
                outcome = RunOutcome("failed", str(error))
            anchor.close()
            moved = RunFolder(anchor.place)
            return outcome, closing.close(moved, outcome, request, display, interrupts.number)

        executor = functools.partial(_run_trials, request.local)
        supervisor = Supervisor(queue, executor, context, lambda end: finalize(end)[1], leave.close)
        outcome, status = finalize(supervisor.run())
        result = read_result(RunFolder(anchor.place))
    # On a full disk the summary may lack the outcome.
    return dataclasses.replace(result, status=outcome.status, stop_reason=outcome.reason), status


def _run_trials(local: bool, source: AttemptSource, scratch: Path | None) -> None:
    # Imported late, so that Tune loads while Ray's processes are starting.
    from harness.runs.execution import local_executor, tune_executor

    executor = local_executor.run_locally if local else tune_executor.run_with_tune
    executor(source, scratch)
