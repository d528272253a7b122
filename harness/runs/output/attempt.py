"""One start of one run: takes its trial's reports, and sees that it is saved however it ends."""

import dataclasses
import time
from collections.abc import Callable

from envs.errors import describe_exception
from envs.references import resolve
from harness.console.display import RunLogger
from harness.console.signals import interruption
from harness.data.job import Job
from harness.data.trial_result import RunOutcome, TrialResult
from harness.errors import HarnessError
from harness.metrics.records import MetricsLine
from harness.runs.output.context import RunContext
from harness.runs.output.writer import RunWriter
from harness.store.run_folder import RunFolder

# Sees each line of metrics, and may end the run before its own criteria do.
EarlyStopper = Callable[[MetricsLine], RunOutcome | None]


class Attempt:
    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        writer: RunWriter,
        context: RunContext,
        logger: RunLogger,
        early_stopper: EarlyStopper | None,
    ) -> None:
        self.job = job
        self.outcome: RunOutcome | None = None
        self._folder = folder
        self._writer = writer
        self._context = context
        self._logger = logger
        self._early_stopper = early_stopper
        self._restarted_at: list[float] = []
        self._callbacks = [resolve(reference)() for reference in job.plan.spec.callbacks]
        writer.begin()
        logger.begin(job.plan.spec)

    def receive(self, report: TrialResult) -> None:
        self._writer.add(report)
        for note in report.notes:
            self._logger.say(note)
        early_stop = (
            self._early_stopper(report.metrics) if self._early_stopper and report.metrics else None
        )
        outcome = report.outcome or early_stop
        if report.metrics:
            self._logger.update(report.metrics, is_last=outcome is not None)
        if outcome:
            self.end(outcome, overrides=outcome.status == "finished")
        elif self._writer.checkpoint_is_due():
            self._checkpoint()

    def end(self, outcome: RunOutcome, overrides: bool = False) -> None:
        """The first cause stands. Whatever fails after a signal has been caused by it."""
        if (number := self._context.interrupts.number) and outcome.status != "finished":
            outcome = interruption(number)
        if self.outcome is None or overrides:
            self.outcome = outcome
        for save in (self._checkpoint, lambda: self._writer.end(self.outcome or outcome)):
            try:
                save()
            except HarnessError as error:
                if self.outcome.status != "failed":
                    self.outcome = RunOutcome("failed", str(error))

    def restart(self, cause: str) -> bool:
        """On a cluster, nodes come and go. The job then starts again from the last update."""
        plan, now = self.job.plan, time.monotonic()
        faults = plan.spec.faults
        self._restarted_at = [then for then in self._restarted_at if now - then < faults.within]
        if not plan.on_cluster or self.outcome or len(self._restarted_at) >= faults.max_restarts:
            return False
        self._restarted_at.append(now)
        self._logger.say(f"{cause} It starts again from its last update.")
        if (last := self._writer.snapshot) is not None:
            counters = last.progress["counters"].copy()
            counters["restarts"] += 1
            counters["dropped_episodes"] += plan.spec.resources.env_count
            self.job = dataclasses.replace(
                self.job,
                plan=plan.with_discovered_policies(last.descriptions),
                policies=last.policies,
                progress={**last.progress, "counters": counters},
            )
        return True

    def close(self) -> None:
        self._logger.end()
        self._context.tracker.release(self._folder.path)

    def _checkpoint(self) -> None:
        if (path := self._writer.checkpoint()) is None:
            return
        statistics = self._writer.statistics
        self._logger.checkpoint(statistics)
        if self._context.uploader:
            self._context.uploader.soon()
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
