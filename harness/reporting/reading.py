"""Reads run folders, finished or not, and sorts them into sets of seeds."""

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

# Of a curve, however long the run.
POINTS = 240
# What does not change what is learned.
_INCIDENTAL = {"seed", "name", "description", "python_path", "wandb", "report", "format_version"}


@dataclass(frozen=True)
class Run:
    label: str
    folder: RunFolder
    summary: dict[str, Any]
    # Of its last phase, if it has phases.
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
    # Of its last phase, oldest first.
    evaluations: list[StoredEvaluation]


@dataclass
class Arm:
    """Runs that differ only in their seed."""

    label: str
    runs: list[Run] = field(default_factory=list)

    def finals(self, metric: str = "return_per_capita", policy: str | None = None) -> list[float]:
        values = (value_of(run.statistics, metric, policy) for run in self.runs)
        return [value for value in values if value is not None]


def read_runs(given: Sequence[RunFolder]) -> tuple[list[list[Run]], list[Arm]]:
    """The runs in each of the folders, and the same runs as arms."""
    inside = [folder.members() or [folder] for folder in given]
    paths = list(dict.fromkeys(run.path for own in inside for run in own))
    names = dict(zip(paths, short_names(paths), strict=True))
    read = {path: _read(RunFolder(path), name) for path, name in names.items()}
    arms: dict[tuple[Any, ...], Arm] = {}
    for path, run in read.items():
        # Two groups stay apart even if their settings agree, as their code may not.
        group = next((folder.path for folder in given if folder.path == path.parent), None)
        key: tuple[Any, ...] = (group, repr(sorted(run.settings.items())))
        while key in arms and run.summary.get("seed") in [
            r.summary.get("seed") for r in arms[key].runs
        ]:
            key = (*key, "repeated")
        arms.setdefault(key, Arm("")).runs.append(run)
    _label(list(arms.values()))
    return [[read[run.path] for run in own] for own in inside], list(arms.values())


def _label(arms: list[Arm]) -> None:
    homes = []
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
        homes.append(first)
    used = Counter[str]()
    for arm, name in zip(arms, short_names(homes), strict=True):
        used[name] += 1
        arm.label = name if used[name] == 1 else f"{name} ({used[name]})"


def _read(folder: RunFolder, label: str) -> Run:
    stages, lines, starts, timers = folder.phases() or [folder], [], [0], Counter[str]()
    for stage in stages:
        own = list(stage.records(run_folder.METRICS, most=max(20, POINTS // len(stages))))
        lines += [{**line, "env_steps": line["env_steps"] + starts[-1]} for line in own]
        starts.append(lines[-1]["env_steps"] if lines else 0)
        with contextlib.suppress(DamagedError):
            if stage.storage.exists(run_folder.TIMERS):
                tree = formats.decode_json(stage.storage.read(run_folder.TIMERS), stage.path)
                timers.update(dict(_parts(tree, "")))
    text, settings = folder.storage.read(run_folder.SPEC).decode(errors="replace"), {}
    with contextlib.suppress(InputError):
        settings = dict(_flat(yaml_text.parse(text, run_folder.SPEC).data, ()))
    # A summary can be missing, and a killed run's is older than its last line.
    statistics = max([stages[-1].summary(), *own[-1:]], key=lambda s: s.get("env_steps", -1))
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
        sum(stage.summary().get("env_steps", 0) for stage in stages),
        evaluations_in(stages[-1].path),
    )


def _parts(tree: Mapping[str, Any], path: str) -> Iterator[tuple[str, float]]:
    yield path, tree.get("seconds", 0.0)
    for name, child in tree.get("children", {}).items():
        yield from _parts(child, f"{path}/{name}".lstrip("/"))


def _flat(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if path == ("phases",) and isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield ".".join(map(str, path)), value
        return
    is_top = not path or (len(path) == 2 and path[0] == "phases")
    for key, member in value.items():
        if not (is_top and key in _INCIDENTAL):
            yield from _flat(member, (*path, key))
