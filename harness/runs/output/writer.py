"""The one writer of a run's folder. Its order of writes makes a kill safe at any moment.

Logs are synced before a checkpoint, so they always reach at least as far; resuming cuts them.
A policy's `latest` follows the checkpoint, so it is never ahead of what can be resumed.
"""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import cast

from harness.data.experience import Experience, ExperienceCopy
from harness.data.plan import Plan
from harness.data.trial_result import RunOutcome, TrialResult
from harness.metrics.counters import Counters, passes_milestone
from harness.metrics.records import (
    AttemptRecord,
    MetricsLine,
    RunStateData,
    RunStatistics,
    SummaryHeader,
)
from harness.metrics.run_state import RunState
from harness.metrics.timers import Stopwatch, as_tree
from harness.planning import guests
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import exports_with_checkpoints
from harness.runs.output.best import BestWeights, weights_file
from harness.spec import yaml_text
from harness.spec.blocks.running import CheckpointsSpec
from harness.store import formats, run_folder, superseded
from harness.store.checkpoints import TrainingState
from harness.store.evaluations import VIDEOS
from harness.store.run_folder import RunFolder
from harness.store.storage import StorageError
from harness.store.tensorboard import EventFile

# While training, summary.json is rewritten at most so often.
_SUMMARY_SECONDS = 1.0
_DEFAULT_INTERVAL = CheckpointsSpec().every
# The default interval between checkpoints grows, so that they take at most this share of the time.
_MOST_SAVING_SHARE = 0.04
# The timers that are measured here, and not by the workers.
_WRITER_TIMERS = ("checkpoints", "logs")


class RunWriter:
    """Writes one attempt's logs, checkpoints, policies and summary."""

    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        start: TrainingState | None,
        attempts: list[AttemptRecord],
        experience: Experience | None = None,
    ) -> None:
        """Prepare to write from the state `start`, if any. `attempts` includes this one."""
        self.experience = ExperienceCopy(experience or Experience())
        self._saving_seconds = 0.0
        self._folder = folder
        self._checkpoints = folder.checkpoints
        self._plan = plan
        self._attempts = attempts
        # The state after the last update.
        self.snapshot = start
        self._saved: TrainingState | None = None
        self._unexported: TrainingState | None = None
        self._outcome: RunOutcome | None = None
        self._best = BestWeights(plan.spec, folder, start)
        self._described: set[str] = set()
        self._events: EventFile | None = None
        state = RunState(plan.spec, list(plan.policies), start.progress if start else None)
        self.statistics = state.statistics()
        # The means over the final window.
        self.final_statistics = state.final_statistics()
        self._stopwatch = Stopwatch()
        self._stopwatch.seconds |= {k: v for k, v in state.timers.items() if k in _WRITER_TIMERS}
        self._saved_at = self._summarised_at = time.monotonic()
        self._saved_counters = state.counters

    def begin(self) -> Path | None:
        """Set aside what was written after this attempt's start, and return where, if any was."""
        folder = self._folder
        env_steps = self._saved_counters.env_steps
        kept = superseded.go_back(folder, env_steps if self.snapshot else None, self._best.outdated)
        self._summarise()
        guests.keep_copies(self._plan, folder)
        self._events = EventFile(folder.storage, env_steps)
        return kept.root if kept else None

    def add(self, result: TrialResult) -> None:
        """Append a result to the logs, and keep its state for the next checkpoint."""
        if lines := result.lines:
            with self._stopwatch.timing("logs"):
                self._log(result, lines)
        self.statistics = cast(
            RunStatistics, (result.statistics or self.statistics) | result.losses
        )
        if result.snapshot and (lines or self.snapshot is None):
            self.snapshot = result.snapshot
            self.final_statistics = result.final or self.final_statistics
            for state in [*result.peaks, result.snapshot]:
                self._best.note(state)
        if result.experience and lines:
            self.experience.add(result.experience)
        if time.monotonic() - self._summarised_at >= _SUMMARY_SECONDS:
            self._summarise()

    def checkpoint_is_due(self) -> bool:
        """Return whether one of the spec's intervals for checkpoints has passed."""
        every = self._plan.spec.checkpoints.every
        if every == _DEFAULT_INTERVAL:
            every = max(every, self._saving_seconds / _MOST_SAVING_SHARE)
        is_late = time.monotonic() - self._saved_at >= every
        return self._is_at_milestone() or (
            is_late and self.statistics["env_steps"] > self._saved_counters.env_steps
        )

    def checkpoint(self, is_final: bool = False) -> Path | None:
        """Save the latest state and every policy, and return the checkpoint's folder.

        Return None if there is nothing new to save. A finished run's checkpoint `is_final`, and
        without `checkpoints.keep` it stays if the run is trained for longer.
        """
        snapshot = self.snapshot
        folder = self._folder
        if snapshot is None or snapshot is self._saved:
            return None
        began = time.monotonic()
        with self._stopwatch.timing("checkpoints"):
            for name in (run_folder.METRICS, run_folder.EPISODES):
                folder.storage.sync(name)
            for name in snapshot.policies:
                self._write_description_and_best(name)
            progress: RunStateData = {**snapshot.progress, "timers": self._timers()}
            spec = yaml_text.dump(self._plan.spec.to_data())
            path = self._checkpoints.save(
                dataclasses.replace(snapshot, progress=progress),
                spec,
                self._is_at_milestone() or (is_final and not self._plan.spec.checkpoints.keep),
                self.experience.files(),
            )
            for name in snapshot.policies:
                latest = weights_file(self._plan.spec, snapshot, name)
                folder.policy(name).write_weights("latest", latest)
            self._unexported = snapshot if exports_with_checkpoints(self._plan.spec) else None
            # On Windows, a model that is open in a viewer cannot be replaced until it is closed.
            with contextlib.suppress(StorageError):
                self._export()
            self._checkpoints.prune(self._plan.spec.checkpoints.keep, progress["window"]["since"])
        self._best.unsaved.clear()
        self._saved = snapshot
        self._saved_at = time.monotonic()
        self._saving_seconds = self._saved_at - began
        self._saved_counters = Counters.from_progress(snapshot.progress)
        return path

    def end(self, outcome: RunOutcome) -> None:
        """Write the final summary, and any export that could not be written before."""
        self._outcome = outcome
        self._summarise()
        self._export()

    def _log(self, result: TrialResult, lines: list[MetricsLine]) -> None:
        assert self._events is not None
        storage, env_steps = self._folder.storage, lines[-1]["env_steps"]
        for scenario, video in result.videos.items():
            storage.child(VIDEOS).write(f"{env_steps:012d}-{scenario}.mp4", video)
        episodes = (episode for update in result.updates for episode in update.episodes)
        storage.append(run_folder.EPISODES, formats.encode_lines(episodes))
        if env_steps == self._saved_counters.env_steps:
            # The last line comes again, with the evaluation that it lacked.
            size = self._folder.size_up_to(run_folder.METRICS, env_steps - 1)
            storage.truncate(run_folder.METRICS, size)
        storage.append(run_folder.METRICS, formats.encode_lines(lines))
        for line in lines:
            self._events.add(line)

    def _write_description_and_best(self, name: str) -> None:
        files = self._folder.policy(name)
        if name not in self._described:
            files.write_description(self._description(name).model_dump(mode="json"))
            self._described.add(name)
        if best := self._best.unsaved.get(name):
            files.write_weights("best", best)

    def _is_at_milestone(self) -> bool:
        """Return whether a multiple of a step interval has passed since the last checkpoint."""
        now = Counters.from_data(self.statistics)
        return passes_milestone(self._plan.spec.checkpoints, self._saved_counters, now)

    def _description(self, name: str) -> PolicyDescription:
        assert self.snapshot is not None
        known = self._plan.policies.get(name)
        return known or PolicyDescription.model_validate(self.snapshot.descriptions[name])

    def _export(self) -> None:
        """Write the last checkpoint's ONNX models, so that any end leaves a model for Unity."""
        if self._unexported is None:
            return
        from harness.exporting import to_onnx

        for name, state in self._unexported.policies.items():
            model = to_onnx(self._description(name), state.weights)
            self._folder.storage.child(run_folder.EXPORTS).write(f"{name}.onnx", model)
        self._unexported = None

    def _timers(self) -> dict[str, float]:
        workers = self.snapshot.progress["timers"] if self.snapshot else {}
        return {**workers, **self._stopwatch.seconds}

    def _summarise(self) -> None:
        spec = self._plan.spec
        summary = {
            **summary_header(self._outcome, self._attempts, spec.name, spec.seed),
            **self.statistics,
            **self.final_statistics,
        }
        if self._plan.engine:
            summary["engine"] = self._plan.engine
        self._folder.write_json(run_folder.SUMMARY, summary)
        self._folder.write_json(
            run_folder.TIMERS, as_tree(self._timers(), self.statistics["seconds"])
        )
        self._summarised_at = time.monotonic()


def summary_header(
    outcome: RunOutcome | None, attempts: list[AttemptRecord], experiment: str, seed: int
) -> SummaryHeader:
    """Return a summary without its statistics. Without an `outcome`, the run is still running."""
    return {
        "id": attempts[0].get("id"),
        "status": outcome.status if outcome else "running",
        "stop_reason": outcome.reason if outcome else None,
        "stop_criterion": outcome.criterion if outcome else None,
        "experiment": experiment,
        "seed": seed,
        "command": attempts[0].get("command"),
        "commit": attempts[0].get("commit"),
        "packages": attempts[0].get("packages"),
        "attempts": attempts,
    }
