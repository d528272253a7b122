"""One start of one run: drives its trial, and sees that it is saved however it ends."""

import contextlib
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from envs.errors import describe_exception
from envs.references import resolve
from harness.errors import HarnessError
from harness.learning.job import Job
from harness.runs import chatter
from harness.runs.display import Display
from harness.runs.local_ray import LocalRay, confined_to_loopback
from harness.runs.report import Ending, Report
from harness.runs.signals import Interrupted, Interrupts
from harness.runs.writer import RunWriter
from harness.store.run_folder import LOGS, RunFolder

# After a signal, a process that has not ended by itself in this time is stuck.
_STUCK_SECONDS = 20.0


class Attempt:
    """A second thread watches for signals and for Ray's death, as either can block the first."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        writer: RunWriter,
        display: Display,
        interrupts: Interrupts,
        conclude: Callable[[Ending], int],
    ) -> None:
        self._job = job
        self._folder = folder
        self._writer = writer
        self._display = display
        self._interrupts = interrupts
        # Says the last words and gives the exit status, if the process must end from here.
        self._conclude = conclude
        self._ending: Ending | None = None
        self._ray: LocalRay | None = None
        self._lock = threading.RLock()
        self._over = threading.Event()
        self._callbacks = [resolve(reference)() for reference in job.plan.spec.callbacks]

    def run(self) -> Ending:
        watcher = threading.Thread(target=self._watch, name="harness-watcher", daemon=True)
        debugger_output = self._display.stream if self._job.local else None
        with contextlib.ExitStack() as stack, self._recording_errors():
            self._writer.begin()
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(self._over.set)
            stack.enter_context(self._display.showing(self._job))
            log = self._folder.path / LOGS / "driver.log"
            stack.enter_context(chatter.diverted_to(log, debugger_output))
            self._drive(stack)
        assert self._ending is not None
        return self._ending

    def _drive(self, stack: contextlib.ExitStack) -> None:
        import ray

        # A program's own Ray is used as it is, and left running.
        is_private = not ray.is_initialized()
        if is_private:
            stack.enter_context(confined_to_loopback())
        job = self._job
        if is_private and not job.local and not self._stop_requested():
            self._start_ray(stack)
        from harness.runs import drivers

        if self._stop_requested():
            return
        if job.local:
            drivers.drive_locally(job, self._receive, self._stop_requested)
        else:
            scratch = (
                self._ray.folder
                if self._ray
                else stack.enter_context(tempfile.TemporaryDirectory())
            )
            drivers.drive_with_tune(job, self._receive, self._stop_requested, Path(scratch))

    def _start_ray(self, stack: contextlib.ExitStack) -> None:
        plan = self._job.plan
        self._ray = LocalRay()
        stack.callback(self._stop_ray, self._ray)
        logs = self._folder.path / LOGS / f"ray-{plan.attempt + 1}"
        try:
            self._ray.start(len(plan.spec.resources.bundles()), logs, self._job.log_level)
        except SystemExit as error:  # What Ray's handler of SIGTERM raises.
            raise Interrupted(signal.SIGTERM) from error
        finally:
            self._interrupts.reinstall()

    def _stop_ray(self, ray: LocalRay) -> None:
        ray.stop()
        self._interrupts.reinstall()

    def _stop_requested(self) -> bool:
        return self._interrupts.number is not None or self._ending is not None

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
        self._end(Ending("failed", reason))

    def _receive(self, report: Report) -> None:
        with self._lock:
            self._writer.add(report)
            for note in report.notes:
                self._display.say(note)
            if report.metrics:
                self._display.update(report.metrics, is_last=report.ending is not None)
            if report.ending:
                self._end(report.ending, overrides=report.ending.status == "finished")
            elif self._writer.checkpoint_is_due():
                self._checkpoint()

    def _end(self, ending: Ending, overrides: bool = False) -> None:
        """The first cause stands. Whatever fails after a signal has been caused by it."""
        with self._lock:
            if (number := self._interrupts.number) and ending.status != "finished":
                ending = Ending("interrupted", str(Interrupted(number)))
            if self._ending is None or overrides:
                self._ending = ending
            for save in (self._checkpoint, lambda: self._writer.end(self._ending or ending)):
                try:
                    save()
                except HarnessError as error:
                    if self._ending.status != "failed":
                        self._ending = Ending("failed", str(error))

    def _checkpoint(self) -> None:
        if (path := self._writer.checkpoint()) is None:
            return
        statistics = self._writer.statistics
        self._display.checkpoint(statistics)
        for callback in self._callbacks:
            for policy in self._folder.policy_names():
                try:
                    getattr(callback, "on_checkpoint_saved", lambda **_: None)(
                        policy=policy,
                        checkpoint=path,
                        policy_folder=self._folder.policy(policy).storage.root,
                        env_steps=statistics["env_steps"],
                        statistics=statistics["policies"].get(policy),
                    )
                except Exception as error:
                    name = f"{type(callback).__name__}.on_checkpoint_saved"
                    raise HarnessError(
                        f"The callback {name} raised {describe_exception(error)}."
                    ) from error

    def _watch(self) -> None:
        interrupts, signalled_at = self._interrupts, None
        while not self._over.is_set():
            interrupts.poll(0.05)
            if lost := self._ray and self._ray.lost_service():
                interrupts.poll(0.2)  # A signal for the whole group may have reached Ray first.
                cause = f"Ray's {lost} process died, perhaps for lack of memory."
                self._end(Ending("failed", cause))
            elif interrupts.number and signalled_at is None:
                signalled_at = time.monotonic()
                self._end(Ending("interrupted", ""))
                self._display.say("Stopping. Ctrl-C again exits at once.")
            is_stuck = signalled_at is not None and time.monotonic() - signalled_at > _STUCK_SECONDS
            if interrupts.owns_process and (lost or interrupts.insistent or is_stuck):
                self._exit_now()

    def _exit_now(self) -> None:
        self._lock.acquire()  # Never released, so that no write begins.
        assert self._ending is not None
        status = 1
        try:
            self._display.stop_live_view()
            status = self._conclude(self._ending)
            if self._ray:
                self._ray.kill()
        finally:
            os._exit(status)
