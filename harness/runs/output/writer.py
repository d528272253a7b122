"""The one writer of a run's folder. Its order of writes makes a kill safe at any moment.

Logs are synced before a checkpoint, so they always reach at least as far; resuming trims them.
A policy's `latest` follows the checkpoint, so it is never ahead of what can be resumed.
"""

import contextlib
import dataclasses
import time
from pathlib import Path

from harness.data.experience import Experience, ExperienceCopy
from harness.data.plan import Plan
from harness.data.trial_result import RunOutcome, TrialResult
from harness.errors import InputError
from harness.metrics.records import AttemptRecord, RunStateData, SummaryHeader
from harness.metrics.run_state import RunState, score_metric
from harness.metrics.timers import Stopwatch, as_tree
from harness.planning import guests
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec import yaml_text
from harness.spec.model import CheckpointsSpec
from harness.store import formats, run_folder, stored_code
from harness.store.checkpoints import TrainingState
from harness.store.evaluations import VIDEOS
from harness.store.formats import ArrayFile
from harness.store.run_folder import RunFolder
from harness.store.storage import StorageError
from harness.store.tensorboard import EventFile

# While training, summary.json is rewritten at most so often.
_SUMMARY_SECONDS = 1.0
_DEFAULT_INTERVAL = CheckpointsSpec().every
# The default interval between checkpoints grows, so that they take at most this share of the time.
_MOST_SAVING_SHARE = 0.04
# The timers that are measured here, and not by the trainer.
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
        self._plan = plan
        self._attempts = attempts
        # The state after the last update.
        self.snapshot = start
        self._saved: TrainingState | None = None
        self._unexported: TrainingState | None = None
        self._outcome: RunOutcome | None = None
        # The best weights that have not been written yet, by policy.
        self._best: dict[str, ArrayFile] = {}
        self._best_scores = {name: self._stored_best_score(name) for name in plan.policies}
        self._described: set[str] = set()
        self._events: EventFile | None = None
        state = RunState(plan.spec, list(plan.policies), start.progress if start else None)
        self.statistics = state.statistics()
        self._stopwatch = Stopwatch()
        self._stopwatch.seconds |= {k: v for k, v in state.timers.items() if k in _WRITER_TIMERS}
        self._saved_at = self._summarised_at = time.monotonic()
        self._saved_env_steps = state.counters.env_steps
        self._saved_agent_steps = state.counters.agent_steps

    def begin(self) -> None:
        """Drop whatever an earlier attempt wrote after the env step that this one starts from."""
        folder = self._folder
        env_steps = self._saved_env_steps
        self._summarise()
        folder.checkpoints.clear_after(env_steps if self.snapshot else -1)
        for name in (run_folder.METRICS, run_folder.EPISODES):
            folder.storage.append(name, b"")
            folder.storage.truncate(name, folder.size_up_to(name, env_steps))
        videos = folder.storage.child(VIDEOS)
        for name in [name for name in videos.names() if name[:12].isdecimal()]:
            if int(name[:12]) > env_steps:
                videos.remove(name)
        guests.keep_copies(self._plan, folder)
        modules = {each.partition(":")[0] for each in self._plan.spec.references()}
        stored_code.keep_copy(folder, modules, self._plan.spec.python_path)
        self._events = EventFile(folder.storage, env_steps)

    def add(self, result: TrialResult) -> None:
        """Append a result to the logs, and keep its state for the next checkpoint."""
        if result.metrics and self._events:
            with self._stopwatch.timing("logs"):
                storage = self._folder.storage
                for scenario, video in result.videos.items():
                    name = f"{result.metrics['env_steps']:012d}-{scenario}.mp4"
                    storage.child(VIDEOS).write(name, video)
                storage.append(run_folder.EPISODES, formats.encode_lines(result.episodes))
                if (env_steps := result.metrics["env_steps"]) == self._saved_env_steps:
                    # The last line comes again, with the evaluation that it lacked.
                    size = self._folder.size_up_to(run_folder.METRICS, env_steps - 1)
                    storage.truncate(run_folder.METRICS, size)
                storage.append(run_folder.METRICS, formats.encode_lines([result.metrics]))
                self._events.add(result.metrics)
        self.statistics = result.statistics or self.statistics
        if result.snapshot and (result.metrics or self.snapshot is None):
            self.snapshot = result.snapshot
            self._note_best(result.snapshot)
        if result.experience:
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
            is_late and self.statistics["env_steps"] > self._saved_env_steps
        )

    def checkpoint(self) -> Path | None:
        """Save the latest state and every policy, and return the checkpoint's folder.

        Return None if there is nothing new to save.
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
                self._write_description_and_best(snapshot, name)
            progress: RunStateData = {**snapshot.progress, "timers": self._timers()}
            spec = yaml_text.dump(self._plan.spec.to_data())
            path = folder.checkpoints.save(
                dataclasses.replace(snapshot, progress=progress),
                spec,
                self._is_at_milestone(),
                self.experience.files(),
            )
            for name in snapshot.policies:
                folder.policy(name).write_weights("latest", self._weights(snapshot, name))
            self._unexported = (
                snapshot if kind_of(self._plan.spec.env).exports_with_checkpoints else None
            )
            # On Windows, a model that is open in a viewer cannot be replaced until it is closed.
            with contextlib.suppress(StorageError):
                self._export()
            folder.checkpoints.prune(self._plan.spec.checkpoints.keep)
        self._best = {}
        self._saved = snapshot
        self._saved_at = time.monotonic()
        self._saving_seconds = self._saved_at - began
        self._saved_env_steps = snapshot.env_steps
        self._saved_agent_steps = snapshot.progress["counters"]["agent_steps"]
        return path

    def end(self, outcome: RunOutcome) -> None:
        """Write the final summary, and any export that could not be written before."""
        self._outcome = outcome
        self._summarise()
        self._export()

    def _write_description_and_best(self, snapshot: TrainingState, name: str) -> None:
        files = self._folder.policy(name)
        if name not in self._described:
            files.write_description(self._description(name).model_dump(mode="json"))
            self._described.add(name)
        if name in self._best or not files.has_weights("best"):
            files.write_weights("best", self._best.get(name) or self._weights(snapshot, name))

    def _is_at_milestone(self) -> bool:
        """Return whether a multiple of a step interval has passed since the last checkpoint."""
        rule = self._plan.spec.checkpoints
        return any(
            every and now // every > saved // every
            for every, now, saved in [
                (rule.every_env_steps, self.statistics["env_steps"], self._saved_env_steps),
                (rule.every_agent_steps, self.statistics["agent_steps"], self._saved_agent_steps),
            ]
        )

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

    def _weights(self, snapshot: TrainingState, name: str) -> ArrayFile:
        score = {score_metric(self._plan.spec, name): snapshot.scores[name]}
        return ArrayFile(
            snapshot.policies[name].weights, {"env_steps": snapshot.env_steps, **score}
        )

    def _note_best(self, snapshot: TrainingState) -> None:
        """Remember each policy's best weights. Until its score is steady, they are its latest."""
        for name, score in snapshot.scores.items():
            best = self._best_scores.get(name)
            if best is None or (score is not None and score >= best):
                self._best[name] = self._weights(snapshot, name)
                self._best_scores[name] = score

    def _stored_best_score(self, name: str) -> float | None:
        """Return the stored best weights' score. If they are damaged, `start` takes their place."""
        if self.snapshot is not None:
            with contextlib.suppress(InputError):
                notes = self._folder.policy(name).read_weights("best").notes
                return notes.get(score_metric(self._plan.spec, name))
            self._best[name] = self._weights(self.snapshot, name)
        return None

    def _timers(self) -> dict[str, float]:
        trainers = self.snapshot.progress["timers"] if self.snapshot else {}
        return {**trainers, **self._stopwatch.seconds}

    def _summarise(self) -> None:
        spec = self._plan.spec
        summary = {
            **summary_header(self._outcome, self._attempts, spec.name, spec.seed),
            **self.statistics,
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
