"""From a request to its result: checks, the run's folder, training, and the last words."""

import contextlib
import dataclasses

from harness.cluster import connection
from harness.console.display import Display
from harness.console.signals import Interrupts
from harness.data.trial_result import RunOutcome
from harness.errors import HarnessError
from harness.runs import closing
from harness.runs.execution.supervisor import Supervisor
from harness.runs.output.context import RunContext
from harness.runs.phases import PhaseSequence
from harness.runs.setup import preparing
from harness.runs.setup.folder import open_run
from harness.runs.setup.request import Request, RunResult, read_result
from harness.runs.sweep import checks
from harness.runs.sweep.sweep import Sweep
from harness.store import remote
from harness.store.uploads import Lease, Uploader
from harness.tracking.tracker import Tracker


def launch(request: Request, display: Display, interrupts: Interrupts) -> tuple[RunResult, int]:
    """Raises `InputError` before anything is written. Later, any end is in the result.

    Also gives the exit status.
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
        uploader = None
        if remote.url_of(run.path):
            uploader = Uploader(
                run.path, prepared.lease or Lease(run.path, display.say), display.warn
            )
        tracker = Tracker(run.path, display.say, display.warn)
        context = RunContext(display, interrupts, tracker, uploader, on_cluster)
        for note in prepared.notes:
            display.say(note)
        queue = (
            Sweep(prepared, specs, run, context) if specs else PhaseSequence(prepared, run, context)
        )

        def finalize(outcome: RunOutcome) -> tuple[RunOutcome, int]:
            tracker.close(lambda: interrupts.insistent)
            try:
                if uploader:
                    uploader.finish(lambda: interrupts.insistent)
            except HarnessError as error:
                outcome = RunOutcome("failed", str(error))
            return outcome, closing.close(run, outcome, request, display, interrupts.number)

        def on_exit(outcome: RunOutcome) -> int:
            status = finalize(outcome)[1]
            remote.drop_copies()
            return status

        outcome, status = finalize(Supervisor(queue, context, on_exit, leave.close).run())
        result = read_result(run)
    # On a full disk the summary may not have the last word.
    return dataclasses.replace(result, status=outcome.status, stop_reason=outcome.reason), status
