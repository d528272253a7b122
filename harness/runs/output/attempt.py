"""One start of one run: takes its trial's reports, and sees that it is saved however it ends."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

from envs.errors import describe_exception
from envs.references import resolve
from harness.console.display import Narrator
from harness.console.signals import interruption
from harness.data.job import Job
from harness.data.trial_result import Ending, Report
from harness.errors import HarnessError
from harness.runs.output.context import Host
from harness.runs.output.writer import RunWriter
from harness.store.run_folder import RunFolder

# Sees each line of metrics, and may end the run before its own criteria do.
Judge = Callable[[Mapping[str, Any]], Ending | None]


class Attempt:
    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        writer: RunWriter,
        host: Host,
        narrator: Narrator,
        judge: Judge | None,
    ) -> None:
        self.job = job
        self.ending: Ending | None = None
        self._folder = folder
        self._writer = writer
        self._host = host
        self._narrator = narrator
        self._judge = judge
        self._restarted_at: list[float] = []
        self._callbacks = [resolve(reference)() for reference in job.plan.spec.callbacks]
        writer.begin()
        narrator.begin(job.plan.spec)

    def receive(self, report: Report) -> None:
        self._writer.add(report)
        for note in report.notes:
            self._narrator.say(note)
        verdict = self._judge(report.metrics) if self._judge and report.metrics else None
        ending = report.ending or verdict
        if report.metrics:
            self._narrator.update(report.metrics, is_last=ending is not None)
        if ending:
            self.end(ending, overrides=ending.status == "finished")
        elif self._writer.checkpoint_is_due():
            self._checkpoint()

    def end(self, ending: Ending, overrides: bool = False) -> None:
        """The first cause stands. Whatever fails after a signal has been caused by it."""
        if (number := self._host.interrupts.number) and ending.status != "finished":
            ending = interruption(number)
        if self.ending is None or overrides:
            self.ending = ending
        for save in (self._checkpoint, lambda: self._writer.end(self.ending or ending)):
            try:
                save()
            except HarnessError as error:
                if self.ending.status != "failed":
                    self.ending = Ending("failed", str(error))

    def restart(self, cause: str) -> bool:
        """On a cluster, nodes come and go. The job then starts again from the last update."""
        plan, now = self.job.plan, time.monotonic()
        faults = plan.spec.faults
        self._restarted_at = [then for then in self._restarted_at if now - then < faults.within]
        if not plan.on_cluster or self.ending or len(self._restarted_at) >= faults.max_restarts:
            return False
        self._restarted_at.append(now)
        self._narrator.say(f"{cause} It starts again from its last update.")
        if (last := self._writer.snapshot) is not None:
            counters = dict(last.progress["counters"])
            counters["restarts"] += 1
            counters["dropped_episodes"] += plan.spec.resources.env_count
            self.job = dataclasses.replace(
                self.job,
                plan=plan.with_shown_policies(last.descriptions),
                policies=last.policies,
                progress={**last.progress, "counters": counters},
            )
        return True

    def close(self) -> None:
        self._narrator.end()
        self._host.tracker.release(self._folder.path)

    def _checkpoint(self) -> None:
        if (path := self._writer.checkpoint()) is None:
            return
        statistics = self._writer.statistics
        self._narrator.checkpoint(statistics)
        if self._host.uploader:
            self._host.uploader.soon()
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
