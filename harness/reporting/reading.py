"""Reading of run folders, finished or not, and their grouping into sets of seeds."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.errors import InputError
from harness.metrics.episodes import value_of
from harness.spec import yaml_text
from harness.store import formats, run_folder
from harness.store.evaluations import StoredEvaluation, evaluations_in
from harness.store.formats import DamagedError
from harness.store.run_folder import RunFolder
from harness.text import short_names

# About how many points a curve has, however long the run is.
POINTS = 240
# Keys of a spec that are ignored when runs' settings are compared.
_INCIDENTAL = {"seed", "name", "description", "python_path", "wandb", "report", "format_version"}


@dataclass(frozen=True)
class Run:
    """All that a report shows of one run."""

    label: str
    folder: RunFolder
    summary: dict[str, Any]
    # The latest statistics, of the last phase if there are phases.
    statistics: dict[str, Any]
    spec_text: str
    # By dotted key.
    settings: dict[str, Any]
    # Some lines of metrics.jsonl, with env steps counted through all phases.
    lines: list[dict[str, Any]]
    # Where each phase after the first begins.
    phase_starts: list[int]
    # Seconds, by the path of each part. The whole has the empty path.
    timers: dict[str, float]
    timed_env_steps: int
    # The last phase's evaluations, oldest first.
    evaluations: list[StoredEvaluation]


@dataclass
class Arm:
    """One arm of an experiment: runs that differ only in their seed."""

    label: str
    runs: list[Run] = field(default_factory=list)

    def finals(self, metric: str = "return_per_capita", policy: str | None = None) -> list[float]:
        """Return the final value of a metric for each run that has one."""
        values = (value_of(run.statistics, metric, policy) for run in self.runs)
        return [value for value in values if value is not None]


def read_runs(given: Sequence[RunFolder]) -> tuple[list[list[Run]], list[Arm]]:
    """Return the runs in each of the folders, and the same runs grouped into arms."""
    inside = [folder.members() or [folder] for folder in given]
    paths = list(dict.fromkeys(run.path for runs in inside for run in runs))
    names = dict(zip(paths, short_names(paths), strict=True))
    read = {path: _read(RunFolder(path), name) for path, name in names.items()}
    arms: dict[tuple[Any, ...], Arm] = {}
    for path, run in read.items():
        # Two sweeps stay apart even if their settings agree, as their code may not.
        sweep = next((folder.path for folder in given if folder.path == path.parent), None)
        key: tuple[Any, ...] = (sweep, repr(sorted(run.settings.items())))
        while key in arms and run.summary.get("seed") in [
            r.summary.get("seed") for r in arms[key].runs
        ]:
            key = (*key, "repeated")
        arms.setdefault(key, Arm("")).runs.append(run)
    _label(list(arms.values()))
    return [[read[run.path] for run in runs] for runs in inside], list(arms.values())


def _label(arms: list[Arm]) -> None:
    """Give each arm a distinct label, made from its runs' folders."""
    paths = []
    for arm in arms:
        first = arm.runs[0].folder.path
        trial, is_seed, _ = first.name.rpartition("seed-")
        if (
            len(arm.runs) > 1
            and is_seed
            and all(r.folder.path.parent == first.parent for r in arm.runs)
        ):
            first = first.parent / trial.rstrip("-")
        elif len(arm.runs) > 1:
            first = first.with_name(f"{first.name} and {len(arm.runs) - 1} more")
        paths.append(first)
    used = Counter[str]()
    for arm, name in zip(arms, short_names(paths), strict=True):
        used[name] += 1
        arm.label = name if used[name] == 1 else f"{name} ({used[name]})"


def _read(folder: RunFolder, label: str) -> Run:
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
    text = folder.storage.read(run_folder.SPEC).decode(errors="replace")
    settings = {}
    with contextlib.suppress(InputError):
        settings = dict(_flat_settings(yaml_text.parse(text, run_folder.SPEC).data, ()))
    # A summary can be missing, and a killed run's is older than its last line.
    statistics = max([phases[-1].summary(), *records[-1:]], key=lambda s: s.get("env_steps", -1))
    return Run(
        label,
        folder,
        folder.summary(),
        statistics,
        text,
        settings,
        lines,
        starts[1:-1],
        dict(timers),
        sum(phase.summary().get("env_steps", 0) for phase in phases),
        evaluations_in(phases[-1].path),
    )


def _flat_timers(tree: Mapping[str, Any], path: str) -> Iterator[tuple[str, float]]:
    """Yield (path, seconds) for each node of the tree in timers.json."""
    yield path, tree.get("seconds", 0.0)
    for name, child in tree.get("children", {}).items():
        yield from _flat_timers(child, f"{path}/{name}".lstrip("/"))


def _flat_settings(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each setting of a spec that is not incidental."""
    if path == ("phases",) and isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield ".".join(map(str, path)), value
        return
    is_top = not path or (len(path) == 2 and path[0] == "phases")
    for key, member in value.items():
        if not (is_top and key in _INCIDENTAL):
            yield from _flat_settings(member, (*path, key))
