"""One launch or resume of a run, as the driver sees it."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from envs.errors import describe_exception
from harness.cluster.restarts import RestartBudget
from harness.console.display import RunLogger
from harness.console.signals import Interrupted
from harness.data.context import TRAINER, Contexts
from harness.data.experience import RETRIES_OF_SAVED_GAMES
from harness.data.job import Job
from harness.data.trial_result import RunOutcome, TrialResult
from harness.errors import HarnessError
from harness.metrics.records import MetricsLine, RunStateData
from harness.runs.output.context import RunContext
from harness.runs.output.writer import RunWriter
from harness.store.run_folder import RunFolder


@dataclasses.dataclass(frozen=True)
class EarlyStopper:
    """A sweep's scheduler, which may end a run before its own criteria do."""

    # Takes the newest line of metrics, and the means over the final window.
    judge: Callable[[MetricsLine, Mapping[str, Any]], RunOutcome | None] = lambda *_: None
    # Gives the env steps from which on it must see the next update, while the workers wait.
    judged_at: Callable[[], float] = lambda: math.inf


def interruption(number: int) -> RunOutcome:
    """Return the outcome of a run that this signal has ended."""
    return RunOutcome("interrupted", str(Interrupted(number)))


class Attempt:
    """Writes a trial's results to the run's folder, and saves the run however it ends.

    `outcome` is None until the attempt has ended.
    """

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
        self._early_stopper = early_stopper or EarlyStopper()
        self.judged_at = self._early_stopper.judged_at
        # By env steps: how often it has been started again from there.
        self._restarts_at: Counter[int] = Counter()
        faults = job.plan.spec.faults
        self._restarts = RestartBudget(faults.max_restarts, faults.within)
        self._contexts = Contexts()
        self._callbacks = self._contexts.make_callbacks(job.plan.spec)
        if kept := writer.begin():
            logger.say(f"What this attempt replaces is kept in {kept}.")
        logger.begin(job.plan.spec)

    @property
    def is_restarted(self) -> bool:
        """Whether `job` follows one whose trial has died."""
        return bool(self._restarts_at)

    def receive(self, result: TrialResult) -> None:
        """Log a result, and write a checkpoint if one is due or the attempt has ended."""
        if self.outcome and self.outcome.status != "interrupted":
            return  # The workers had gone on before they heard of it.
        self._context.follow_folder()
        self._writer.add(result)
        for note in result.notes:
            self._logger.say(note)
        outcome = result.outcome
        if lines := result.lines:
            verdict = self._early_stopper.judge(lines[-1], self._writer.final_statistics)
            outcome = outcome or verdict
            self._logger.update(lines, is_last=outcome is not None)
        if outcome:
            self.end(outcome, overrides=outcome.status == "finished")
        elif self._writer.checkpoint_is_due():
            self._checkpoint()

    def end(self, outcome: RunOutcome, overrides: bool = False) -> None:
        """Save the run with this outcome. An earlier outcome stands, unless this one `overrides`.

        A failure after a signal counts as that signal's doing.
        """
        if (number := self._context.interrupts.number) and outcome.status != "finished":
            outcome = interruption(number)
        if self.outcome is None or overrides:
            self.outcome = outcome
        try:
            self._context.follow_folder()
        except HarnessError as error:
            self.outcome = RunOutcome("failed", str(error))
            return  # The old place is something else's now.
        for save in (self._checkpoint, lambda: self._writer.end(self.outcome or outcome)):
            try:
                save()
            except HarnessError as error:
                if self.outcome.status != "failed":
                    self.outcome = RunOutcome("failed", str(error))

    def restart(self, cause: str) -> bool:
        """Set `job` to go on from the last report, or return False if it may not be restarted."""
        plan = self.job.plan
        if self.outcome or self._context.interrupts.number or not self._restarts.take():
            return False
        self._logger.say(f"{cause} It starts again from its last update.")
        job = self.job
        if (last := self._writer.snapshot) is not None:
            job = dataclasses.replace(
                job,
                plan=plan.with_discovered_policies(last.descriptions),
                policies=last.policies,
                progress=last.progress,
                experience=self._writer.experience.whole(),
            )
        counters = job.counters()
        # An earlier restart may have died before it reported anything.
        counters.restarts = max(counters.restarts, self.job.counters().restarts) + 1
        self._restarts_at[counters.env_steps] += 1
        if self._restarts_at[counters.env_steps] > RETRIES_OF_SAVED_GAMES:
            job = dataclasses.replace(job, experience=job.experience.without_games())
        if counters.iterations and not job.experience.has_games:
            counters.dropped_episodes += plan.spec.resources.env_count
        progress: RunStateData = {**(job.progress or {}), "counters": counters.to_data()}
        self.job = dataclasses.replace(job, progress=progress)
        return True

    def close(self) -> None:
        """Take the ended attempt out of the display and out of tracking."""
        self._logger.end()
        self._context.tracker.release(self._folder.path)

    def _checkpoint(self) -> None:
        """Write a checkpoint if there is anything new, and call users' `on_checkpoint_saved`."""
        is_final = self.outcome is not None and self.outcome.status == "finished"
        if (path := self._writer.checkpoint(is_final)) is None:
            return
        statistics = self._writer.statistics
        self._logger.checkpoint(statistics)
        if self._context.uploader:
            self._context.uploader.soon()
        if snapshot := self._writer.snapshot:
            self._contexts.env_steps = snapshot.env_steps
            self._contexts.load(snapshot.progress.get("user_state", {}).get(TRAINER, {}))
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
