"""Drives a command's attempts on one Ray, and ends them in good order whatever happens to it."""

import contextlib
import os
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from envs.errors import describe_exception
from harness.cluster.local_ray import LocalRay, confined_to_loopback
from harness.console import redirect
from harness.console.signals import Interrupted, interruption
from harness.data.trial_result import RunOutcome, TrialResult
from harness.errors import HarnessError
from harness.runs.output.attempt import Attempt
from harness.runs.output.context import RunContext
from harness.store.run_folder import LOGS, RunFolder

# After a signal, a process that has not ended by itself in this time is stuck.
_STUCK_SECONDS = 20.0


class AttemptQueue(Protocol):
    """One run's phases, or the runs of several seeds or of a sweep."""

    run: RunFolder
    # That a private Ray must offer.
    cpus: int

    def next_attempt(self) -> Attempt | None:
        """None if there is nothing to start now. With none under way either, it is over."""

    def done(self, attempt: Attempt) -> None: ...

    def conclude(self, cause: RunOutcome) -> RunOutcome:
        """How it all ended. `cause` is why anything that is left was not done."""


class Supervisor:
    """A second thread watches for signals and for Ray's death, as either can block the first."""

    def __init__(
        self,
        queue: AttemptQueue,
        context: RunContext,
        on_exit: Callable[[RunOutcome], int],
        leave: Callable[[], None],
    ) -> None:
        """`last_words` gives the exit status. `leave` disconnects from a cluster."""
        self.display = context.display
        self._queue = queue
        self._context = context
        self._interrupts = context.interrupts
        self._on_exit = on_exit
        self._leave = leave
        self._active: list[Attempt] = []
        self._unstarted: list[Attempt] = []
        self._cause: RunOutcome | None = None
        self._ray: LocalRay | None = None
        self._lock = threading.RLock()
        self._over = threading.Event()

    def run(self) -> RunOutcome:
        watcher = threading.Thread(target=self._watch, name="harness-watcher", daemon=True)
        with contextlib.ExitStack() as stack, self._recording_errors():
            if (first := self.next_attempt()) is not None:
                self._unstarted.append(first)
                watcher.start()
                stack.callback(watcher.join)
                stack.callback(self._over.set)
                # A live view would draw over a debugger's prompt.
                stack.enter_context(self.display.showing(live=not first.job.local))
                log = self._queue.run.path / LOGS / "driver.log"
                debugger_output = self.display.stream if first.job.local else None
                stack.enter_context(redirect.output_to(log, debugger_output))
                stack.callback(self._leave)
                self._drive(first, stack)
        return self._conclude()

    def next_attempt(self) -> Attempt | None:
        with self._lock:
            if self.stop_requested():
                return None
            if self._unstarted:
                return self._unstarted.pop()
            if (attempt := self._queue.next_attempt()) is not None:
                self._active.append(attempt)
            return attempt

    def receive(self, attempt: Attempt, report: TrialResult) -> None:
        """What goes wrong with one run's files or callbacks ends that run alone."""
        with self._lock:
            try:
                attempt.receive(report)
            except HarnessError as error:
                attempt.end(RunOutcome("failed", str(error)))

    def retire(
        self, attempt: Attempt, failure: str | None = None, may_restart: bool = False
    ) -> None:
        """Its trial is gone."""
        with self._lock:
            if failure and may_restart and attempt.restart(failure):
                self._unstarted.append(attempt)
                return
            attempt.end(RunOutcome("failed", failure or "The trial ended without a reason."))
            self._active.remove(attempt)
            attempt.close()
            self._queue.done(attempt)

    def stop_requested(self) -> bool:
        return self._interrupts.number is not None or self._cause is not None

    def _drive(self, first: Attempt, stack: contextlib.ExitStack) -> None:
        import ray

        # A cluster, or a program's own Ray, is used as it is.
        is_private = not ray.is_initialized()
        if is_private:
            stack.enter_context(confined_to_loopback())
        if is_private and not first.job.local and not self.stop_requested():
            self._start_ray(first.job.log_level, stack)
        from harness.runs.execution import tune_executor

        if self.stop_requested():
            return
        if first.job.local:
            tune_executor.drive_locally(self)
        else:
            scratch = self._ray.folder if self._ray else None
            scratch = scratch or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            tune_executor.drive_with_tune(self, scratch)

    def _start_ray(self, log_level: str, stack: contextlib.ExitStack) -> None:
        logs = self._queue.run.storage.child(LOGS)
        starts = len(self._queue.run.summary().get("attempts", [])) or 1
        self._ray = LocalRay()
        stack.callback(self._stop_ray, self._ray)
        with self._interrupts.around_ray():
            self._ray.start(self._queue.cpus, logs.root / f"ray-{starts}", log_level)

    def _stop_ray(self, ray: LocalRay) -> None:
        with self._interrupts.around_ray():
            ray.stop()

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        """Saves before anything is shut down, which is slow and can fail."""
        reason = "The trial ended without a reason."
        try:
            yield
        except Interrupted as interrupt:
            self._interrupts.number = interrupt.number
        except HarnessError as error:
            reason = str(error)
        except Exception as error:
            traceback.print_exc()
            reason = f"Running the trial raised {describe_exception(error)}."
        self._end_all(RunOutcome("failed", reason))

    def _end_all(self, cause: RunOutcome) -> None:
        with self._lock:
            number = self._interrupts.number
            self._cause = self._cause or (interruption(number) if number else cause)
            for attempt in self._active:
                attempt.end(self._cause)

    def _conclude(self) -> RunOutcome:
        assert self._cause is not None
        for attempt in list(self._active):
            self.retire(attempt)
        return self._queue.conclude(self._cause)

    def _watch(self) -> None:
        interrupts, uploader, signalled_at = self._interrupts, self._context.uploader, None
        while not self._over.is_set():
            interrupts.poll(0.05)
            if lost := self._ray and self._ray.lost_service():
                interrupts.poll(0.2)  # A signal for the whole group may have reached Ray first.
                cause = f"Ray's {lost} process died, perhaps for lack of memory."
                self._end_all(RunOutcome("failed", cause))
            elif interrupts.number and signalled_at is None:
                signalled_at = time.monotonic()
                self._end_all(interruption(interrupts.number))
                self.display.say("Stopping. Ctrl-C again exits at once.")
            elif uploader and uploader.lease.is_lost and self._cause is None:
                self._end_all(RunOutcome("failed", "Another process has taken over this run."))
            is_stuck = signalled_at is not None and time.monotonic() - signalled_at > _STUCK_SECONDS
            if interrupts.owns_process and (lost or interrupts.insistent or is_stuck):
                self._exit_now()

    def _exit_now(self) -> None:
        self._lock.acquire()  # Never released, so that no write begins.
        status = 1
        try:
            self.display.stop_live_view()
            status = self._on_exit(self._conclude())
            if self._ray:
                self._ray.kill()
        finally:
            os._exit(status)
