"""From a request to its result: checks, the run's folder, training, and the last words."""

import contextlib
import dataclasses

from harness.cluster import connection
from harness.console.display import Display
from harness.console.signals import Interrupts
from harness.data.trial_result import Ending
from harness.errors import HarnessError
from harness.runs import closing
from harness.runs.execution.supervisor import Supervisor
from harness.runs.output.context import Host
from harness.runs.phases import Training
from harness.runs.setup import preparing
from harness.runs.setup.folder import open_run
from harness.runs.setup.request import Request, RunResult, read_result
from harness.runs.sweep import checks
from harness.runs.sweep.sweep import Group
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
            prepared, home, display, interrupts, leave
        )
        held.enter_context(interrupts.deferred())
        run = open_run(prepared, held, display.say)
        uploader = None
        if remote.url_of(run.path):
            uploader = Uploader(
                run.path, prepared.lease or Lease(run.path, display.say), display.warn
            )
        tracker = Tracker(run.path, display.say, display.warn)
        host = Host(display, interrupts, tracker, uploader, on_cluster)
        for note in prepared.notes:
            display.say(note)
        agenda = Group(prepared, specs, run, host) if specs else Training(prepared, run, host)

        def settle(ending: Ending) -> tuple[Ending, int]:
            tracker.close(lambda: interrupts.insistent)
            try:
                if uploader:
                    uploader.finish(lambda: interrupts.insistent)
            except HarnessError as error:
                ending = Ending("failed", str(error))
            return ending, closing.close(run, ending, request, display, interrupts.number)

        def last_words(ending: Ending) -> int:
            status = settle(ending)[1]
            remote.drop_copies()
            return status

        ending, status = settle(Supervisor(agenda, host, last_words, leave.close).run())
        result = read_result(run)
    # On a full disk the summary may not have the last word.
    return dataclasses.replace(result, status=ending.status, stop_reason=ending.reason), status
