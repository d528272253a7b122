"""Runs a command's attempts on one Ray, and saves them whatever happens to that Ray."""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Protocol

from envs import scratch
from envs.errors import describe_exception
from harness.cluster.connection import watch_head
from harness.cluster.local_ray import LocalRay, confined_to_loopback, is_connected
from harness.console import redirect
from harness.data.trial_result import RunOutcome, TrialResult
from harness.errors import HarnessError
from harness.runs.execution.executor import Executor
from harness.runs.output.attempt import Attempt, interruption
from harness.runs.output.context import RunContext
from harness.store.run_folder import LOGS, RunFolder

# After a signal, a process that has not ended by itself in this time is stuck.
_STUCK_SECONDS = 20.0
_NO_REASON = "The trial ended without a reason."
_HEAD_LOST = "The cluster's head has stopped answering. It may have run out of memory or time."


class AttemptQueue(Protocol):
    """The attempts that a command makes: one run's phases, or the runs of seeds or of a sweep."""

    run: RunFolder
    # The cores that a private Ray must offer.
    cpus: int

    def next_attempt(self) -> Attempt | None:
        """Return an attempt to start now, or None. If none is under way either, all is over."""

    def done(self, attempt: Attempt) -> None:
        """Note that an attempt has ended and is saved."""

    def conclude(self, cause: RunOutcome) -> RunOutcome:
        """Return the whole command's outcome. `cause` is why anything that is left was not done."""


class Supervisor:
    """Hands a queue's attempts to an executor, and gives each of them an outcome.

    A second thread watches for signals and for Ray's death, since either can block the first.
    """

    def __init__(
        self,
        queue: AttemptQueue,
        executor: Executor,
        context: RunContext,
        on_exit: Callable[[RunOutcome], int],
        disconnect: Callable[[], None],
    ) -> None:
        """`disconnect` leaves a cluster.

        If the process has to exit at once, `run` never returns. The second thread then calls
        `on_exit` with the outcome, and exits with the status that it returns.
        """
        self._queue = queue
        self._executor = executor
        self._context = context
        self._display = context.display
        self._interrupts = context.interrupts
        self._on_exit = on_exit
        self._disconnect = disconnect
        self._active: list[Attempt] = []
        self._unstarted: list[Attempt] = []
        # Why every attempt is ending, once that is so.
        self._cause: RunOutcome | None = None
        self._ray: LocalRay | None = None
        self._lock = threading.RLock()
        self._is_over = threading.Event()
        self._head_is_lost = threading.Event()

    def run(self) -> RunOutcome:
        """Run all the queue's attempts, and return the command's outcome."""
        watcher = threading.Thread(target=self._watch, name="harness-watcher", daemon=True)
        with contextlib.ExitStack() as stack, self._ending_all_attempts():
            if (first := self.next_attempt()) is not None:
                self._unstarted.append(first)
                watcher.start()
                stack.callback(watcher.join)
                stack.callback(self._is_over.set)
                # A live view would draw over a debugger's prompt.
                stack.enter_context(self._display.showing(live=not first.job.local))
                log = self._queue.run.path / LOGS / "driver.log"
                debugger_output = self._display.stream if first.job.local else None
                stack.enter_context(redirect.output_to(log, debugger_output))
                stack.callback(self._disconnect)
                self._start_ray_if_needed(first, stack)
                if not self.stop_requested():
                    self._executor(self, self._ray.folder if self._ray else None)
        return self._conclude()

    def next_attempt(self) -> Attempt | None:
        """Return an attempt to start, or None if there is none to start now."""
        with self._lock:
            if self.stop_requested():
                return None
            if self._unstarted:
                return self._unstarted.pop()
            if (attempt := self._queue.next_attempt()) is not None:
                self._active.append(attempt)
            return attempt

    def receive(self, attempt: Attempt, result: TrialResult) -> None:
        """Pass a result to its attempt. A fault in one run's files or callbacks ends only it."""
        with self._lock:
            try:
                attempt.receive(result)
            except HarnessError as error:
                attempt.end(RunOutcome("failed", str(error)))

    def retire(
        self, attempt: Attempt, failure: str | None = None, may_restart: bool = False
    ) -> None:
        """End an attempt whose trial is gone, or queue it again if it can be restarted."""
        with self._lock:
            if failure and may_restart and attempt.restart(failure):
                self._unstarted.append(attempt)
                return
            attempt.end(RunOutcome("failed", failure or _NO_REASON))
            self._active.remove(attempt)
            attempt.close()
            self._queue.done(attempt)

    def stop_requested(self) -> bool:
        """Return whether all trials are to stop."""
        return self._interrupts.number is not None or self._cause is not None

    def say(self, text: str) -> None:
        """Show the user a line."""
        self._display.say(text)

    def _start_ray_if_needed(self, first: Attempt, stack: contextlib.ExitStack) -> None:
        """Start a private Ray. A cluster, or the Ray of a user's program, is used as it is."""
        if is_connected():
            if self._context.on_cluster:
                watch_head(self._head_is_lost, until=self._is_over)
            return
        stack.enter_context(confined_to_loopback())
        if (first.job.local and not self._context.needs_ray) or self.stop_requested():
            return
        run = self._queue.run
        number = len(run.summary().get("attempts", [])) or 1
        logs = run.storage.child(LOGS).root / f"ray-{number}"
        self._ray = LocalRay()
        job, cpus = first.job, self._queue.cpus
        workers = 0 if job.local else job.plan.spec.resources.actors
        stack.enter_context(self._ray.running(cpus, workers, logs, job.log_level, self._interrupts))

    @contextlib.contextmanager
    def _ending_all_attempts(self) -> Iterator[None]:
        """Save every attempt on leaving, with any exception as its reason, and swallow that.

        This comes before anything is shut down, which is slow and can fail.
        """
        reason = _NO_REASON
        try:
            yield
        except KeyboardInterrupt as interrupt:  # A game may raise a plain one.
            self._interrupts.number = getattr(interrupt, "number", signal.SIGINT)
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
        """Save all attempts on a signal, on Ray's death or on losing the run to another process."""
        interrupts = self._interrupts
        uploader = self._context.uploader
        signalled_at = None
        while not self._is_over.is_set():
            interrupts.poll(0.05)
            if lost := self._why_ray_is_lost():
                interrupts.poll(0.2)  # A signal for the whole group may have reached Ray first.
                self._end_all(RunOutcome("failed", lost))
            elif interrupts.number and signalled_at is None:
                signalled_at = time.monotonic()
                self._end_all(interruption(interrupts.number))
                self._display.say("Stopping. Ctrl-C again exits at once.")
            elif uploader and uploader.lease.is_lost and self._cause is None:
                self._end_all(RunOutcome("failed", "Another process has taken over this run."))
            is_stuck = signalled_at is not None and time.monotonic() - signalled_at > _STUCK_SECONDS
            if interrupts.owns_process and (lost or interrupts.insistent or is_stuck):
                self._exit_now()

    def _why_ray_is_lost(self) -> str | None:
        if service := self._ray and self._ray.lost_service():
            return f"Ray's {service} process died, perhaps for lack of memory."
        return _HEAD_LOST if self._head_is_lost.is_set() else None

    def _exit_now(self) -> None:
        self._lock.acquire()  # Never released, so that no write begins.
        status = 1
        try:
            self._display.stop_live_view()
            status = self._on_exit(self._conclude())
            if self._ray:
                self._ray.kill()
            scratch.remove_all()
        finally:
            os._exit(status)
