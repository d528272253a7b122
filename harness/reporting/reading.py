"""Reading of run folders, finished or not."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness import redaction
from harness.errors import InputError
from harness.metrics.records import LessonNames
from harness.reporting.setting import Setting, setting_of
from harness.store import formats, run_folder
from harness.store.evaluations import StoredEvaluation, Weights, evaluations_of, weights_record
from harness.store.formats import DamagedError
from harness.store.run_folder import RunFolder

# About how many points a curve has, however long the run is.
POINTS = 240


@dataclass(eq=False)
class Run:
    """All that a report shows of one run."""

    label: str
    folder: RunFolder
    summary: dict[str, Any]
    # The latest statistics, of the last phase if there are phases.
    statistics: dict[str, Any]
    spec: dict[str, Any]
    setting: Setting
    # Some lines of metrics.jsonl, with env steps counted through all phases.
    lines: list[dict[str, Any]]
    # Where each phase after the first begins.
    phase_starts: list[int]
    # Seconds, by the path of each part. The whole has the empty path.
    timers: dict[str, float]
    timed_env_steps: int
    # The last phase's evaluations, oldest first.
    evaluations: list[StoredEvaluation]
    # The env steps over which its curves are averaged.
    smoothing: int = 0

    @property
    def standing(self) -> str:
        """Why its final figures are not those of a whole run, or "" if they are."""
        if self.summary.get("status") != "finished":
            return "unfinished"
        return "stopped early" if self.summary.get("stop_criterion") == "scheduler" else ""

    @property
    def substrate(self) -> str:
        """The substrate of its last phase, or "" if it has none."""
        return str(self.setting.game_values.get("env.substrate", ""))

    @property
    def last_phase(self) -> RunFolder:
        """The folder of its last phase to have begun, or without phases its own."""
        return [self.folder, *self.folder.phases()][-1]

    @property
    def lesson(self) -> str:
        """Where it stands in its curricula, or "" if it has none."""
        return self.describe_lesson(self.statistics.get("lesson"))

    def describe_lesson(self, lesson: LessonNames | None) -> str:
        """Return the phrase for one of its lessons."""
        names = ", ".join(lesson.values()) if isinstance(lesson, dict) else lesson
        is_early = lesson == self.statistics.get("lesson") and self.statistics.get("lessons_left")
        return f"lesson {names}{' (not the last)' if is_early else ''}" if names else ""

    @cached_property
    def saved_weights(self) -> dict[str, Weights]:
        """What identifies its `latest` and `best` weights now, as far as they can be read."""
        folder, found = self.last_phase, {}
        for which in ("latest", "best"):
            with contextlib.suppress(InputError):
                files = {n: folder.policy(n).read_weights(which) for n in folder.policy_names()}
                steps = {name: file.notes.get("env_steps", 0) for name, file in files.items()}
                if files:
                    found[which] = weights_record({n: f.arrays for n, f in files.items()}, steps)
        return found


def read_run(folder: RunFolder, label: str, smoothing: int = 0) -> Run:
    """Return what a run's folder holds. Files that are missing or damaged count as empty."""
    phases = folder.phases() or [folder]
    lines = []
    starts = [0]
    timers = Counter[str]()
    for phase in phases:
        records = list(phase.records(run_folder.METRICS, limit=max(20, POINTS // len(phases))))
        lines += [{**line, "env_steps": line["env_steps"] + starts[-1]} for line in records]
        starts.append(lines[-1]["env_steps"] if lines else 0)
        with contextlib.suppress(DamagedError):
            if phase.storage.exists(run_folder.TIMERS):
                tree = formats.decode_json(phase.storage.read(run_folder.TIMERS), phase.path)
                timers.update(dict(_flat_timers(tree, "")))
    # A summary or an error may quote a credential of the spec.
    redaction.remember(spec := folder.spec_data())
    return Run(
        label,
        folder,
        folder.summary(),
        # Without a summary a run counts as unfinished, and its last line says where it stands.
        phases[-1].summary() or [{}, *records][-1],
        spec,
        setting_of(folder),
        lines,
        starts[1:-1],
        dict(timers),
        sum(phase.summary().get("env_steps", 0) for phase in phases),
        evaluations_of(phases[-1].path),
        smoothing,
    )


def _flat_timers(tree: Mapping[str, Any], path: str) -> Iterator[tuple[str, float]]:
    """Yield (path, seconds) for each node of the tree in timers.json."""
    yield path, tree.get("seconds", 0.0)
    for name, child in tree.get("children", {}).items():
        yield from _flat_timers(child, f"{path}/{name}".lstrip("/"))
