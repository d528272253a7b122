"""Reading of run folders, finished or not, and their grouping into sets of seeds."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.metrics.episodes import value_of
from harness.spec import yaml_text
from harness.store import formats, run_folder
from harness.store.evaluations import StoredEvaluation, evaluations_in
from harness.store.formats import DamagedError
from harness.store.run_folder import RunFolder
from harness.text import counted, short_names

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
    # The env steps over which its curves are averaged.
    smoothing: int = 0


@dataclass
class Arm:
    """One arm of an experiment: runs that differ only in their seed."""

    label: str
    runs: list[Run] = field(default_factory=list)

    def finals(self, metric: str = "return_per_capita", policy: str | None = None) -> list[float]:
        """Return the final value of a metric for each run that has one."""
        values = (value_of(run.statistics, metric, policy) for run in self.runs)
        return [value for value in values if value is not None]


def read_runs(
    given: Sequence[RunFolder], labels: Sequence[str] = (), smoothing: int = 0
) -> tuple[list[list[Run]], list[Arm]]:
    """Return the runs in each of the folders, and the same runs grouped into arms."""
    inside = [folder.members() or [folder] for folder in given]
    paths = list(dict.fromkeys(run.path for runs in inside for run in runs))
    names = dict(zip(paths, short_names(paths), strict=True))
    read = {path: _read(RunFolder(path), name, smoothing) for path, name in names.items()}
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
    _label(list(arms.values()), given, labels)
    return [[read[run.path] for run in runs] for runs in inside], list(arms.values())


def _label(arms: list[Arm], given: Sequence[RunFolder], labels: Sequence[str]) -> None:
    """Give each arm a distinct label: the user's, its trial's settings, or its folder's name."""
    folders = [_folder_of(arm) for arm in arms]
    names = short_names(folders)
    given_names = short_names([each.path for each in given])
    by_folder = len(labels) == len(given) != len(arms)
    for index, parent in enumerate(given):
        trials = _trial_names(parent)
        prefix = labels[index] if by_folder else given_names[index] if len(given) > 1 else ""
        own = [i for i, arm in enumerate(arms) if parent.path in _places_of(arm.runs[0])]
        for i in own:
            trial = trials.get(folders[i].name.partition("-seed-")[0])
            if trial or by_folder:
                inner = trial or (folders[i].name if len(own) > 1 else "")
                names[i] = ", ".join(filter(None, [prefix, inner]))
    if labels and not by_folder:
        if len(labels) != len(arms):
            raise InputError(
                f"There are {counted(len(labels), '--label')} for {counted(len(arms), 'setting')}: "
                f"{'; '.join(names[:12])}. Give one for each setting, or one for each RUN."
            )
        names = list(labels)
    used = Counter[str]()
    for arm, name in zip(arms, names, strict=True):
        used[name] += 1
        arm.label = name if used[name] == 1 else f"{name} ({used[name]})"


def _places_of(run: Run) -> tuple[Path, Path]:
    return run.folder.path, run.folder.path.parent


def _folder_of(arm: Arm) -> Path:
    """Return a path whose end names the arm's runs. It need not exist."""
    first = arm.runs[0].folder.path
    if len(arm.runs) == 1:
        return first
    trial, is_seed, _ = first.name.rpartition("seed-")
    if is_seed and all(run.folder.path.parent == first.parent for run in arm.runs):
        return first.parent / trial.rstrip("-")
    return first.with_name(f"{first.name} and {len(arm.runs) - 1} more")


def _trial_names(sweep: RunFolder) -> dict[str, str]:
    """Return each trial's settings as `svo=45`, by its folder. PBT's change, so they have none."""
    stored: dict[str, Any] = {}
    with contextlib.suppress(DamagedError):
        if sweep.storage.exists(run_folder.TRIALS):
            stored = formats.decode_json(sweep.storage.read(run_folder.TRIALS), sweep.path)
    trials = [] if stored.get("generations") else stored.get("trials", [])
    if not trials or not trials[0]:
        return {}
    keys = short_names([Path(*key.split(".")) for key in trials[0]])
    return {
        f"trial-{index:03d}": ", ".join(
            f"{key.replace('/', '.')}={_short_value(value)}"
            for key, value in zip(keys, settings.values(), strict=False)
        )
        for index, settings in enumerate(trials)
    }


def _short_value(value: Any) -> str:
    if isinstance(value, str):
        return Path(value).stem if os.path.isabs(value) else " ".join(value.split())  # noqa: PTH117
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _read(folder: RunFolder, label: str, smoothing: int) -> Run:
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
    summary = folder.summary()
    # Seeds that each start from the same seed of another run are still one setting.
    own_seed = rf"[/\\]seed-{summary.get('seed')}$"
    for key in [key for key in settings if key.endswith("init_from.run")]:
        settings[key] = re.sub(own_seed, "", str(settings[key]))
    # A summary can be missing, and a killed run's is older than its last line.
    statistics = max([phases[-1].summary(), *records[-1:]], key=lambda s: s.get("env_steps", -1))
    return Run(
        label,
        folder,
        summary,
        statistics,
        text,
        settings,
        lines,
        starts[1:-1],
        dict(timers),
        sum(phase.summary().get("env_steps", 0) for phase in phases),
        evaluations_in(phases[-1].path),
        smoothing,
    )


def _flat_timers(tree: Mapping[str, Any], path: str) -> Iterator[tuple[str, float]]:
    """Yield (path, seconds) for each node of the tree in timers.json."""
    yield path, tree.get("seconds", 0.0)
    for name, child in tree.get("children", {}).items():
        yield from _flat_timers(child, f"{path}/{name}".lstrip("/"))


def _flat_settings(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each setting of a spec that is not incidental."""
    if path in [("phases",), ("algorithm", "intrinsic_rewards")] and isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield ".".join(map(str, path)), value
        return
    is_top = not path or (len(path) == 2 and path[0] == "phases")
    for key, member in value.items():
        if not (is_top and key in _INCIDENTAL):
            yield from _flat_settings(member, (*path, key))
