"""Grouping of runs into arms, which are the only sets of runs that a statistic is taken over."""

import contextlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import redaction
from harness.errors import InputError
from harness.reporting.reading import Run, read_run
from harness.reporting.setting import digest
from harness.store import formats
from harness.store.evaluations import describe_game
from harness.store.run_folder import TRIALS, RunFolder
from harness.text import counted, short_names


@dataclass(eq=False)
class Arm:
    """Runs of one setting, each with another seed, that have all got equally far."""

    # It ends with whatever sets the arm apart beyond its spec, as in "ours (unfinished)".
    label: str
    runs: list[Run]
    # What a reader of its numbers must know, each as a phrase.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Study:
    """The runs in some folders."""

    # For each folder that was given, its runs.
    by_folder: list[list[Run]]
    arms: list[Arm]
    # Sentences on the runs that were left out or kept apart.
    notes: list[str]


def read_study(given: Sequence[RunFolder], labels: Sequence[str] = (), smoothing: int = 0) -> Study:
    """Read the runs in these folders, and group them. `labels` name the folders or the settings."""
    inside = [[run.path for run in folder.members() or [folder]] for folder in given]
    paths = list(dict.fromkeys(path for own in inside for path in own))
    runs: dict[Path, Run] = {}
    notes = []
    for path, name in zip(paths, short_names(paths), strict=True):
        run = read_run(RunFolder(path), name, smoothing)
        runs[path] = original = next((r for r in runs.values() if _is_copy(run, r)), run)
        if original is not run:
            notes.append(f"{name} is a copy of {original.label}, and counts once.")
            stored = {each.folder.name: each for each in [*run.evaluations, *original.evaluations]}
            original.evaluations = sorted(stored.values(), key=lambda each: each.data["made"])
    distinct = list(dict.fromkeys(runs.values()))
    settings = _seed_sets(distinct, given, {})
    by_folder = len(labels) == len(given) != len(settings)
    if by_folder:
        named = {path: label for own, label in zip(inside, labels, strict=True) for path in own}
        settings = _seed_sets(distinct, given, named)
    names = _names(settings, given, labels, by_folder)
    arms = _arms(settings, names, is_named=bool(labels))
    return Study([[runs[path] for path in own] for own in inside], arms, notes + _repeats(arms))


def _is_copy(run: Run, other: Run) -> bool:
    """A summary has the run's id and the times of its attempts, so no two runs have the same."""
    is_same = run.summary == other.summary and run.setting.key == other.setting.key
    return is_same and bool(run.summary.get("attempts"))


def _seed_sets(
    runs: Sequence[Run], given: Sequence[RunFolder], named: dict[Path, str]
) -> list[list[Run]]:
    """Return the runs of each setting. No set has a seed twice, or two of the user's names.

    A folder of seeds joins others only as a whole, and only if the same commit of marl-harness
    trained them, since two such folders are how one compares two versions of it.
    """
    folders = {folder.path for folder in given}
    parts: dict[tuple[Any, ...], list[Run]] = {}
    for run in runs:
        path = run.folder.path
        trial = path.name.partition("seed-")[0] if path.parent in folders else None
        place = path if trial is None else (path.parent, trial)
        parts.setdefault((place, run.setting.key), []).append(run)

    def can_join(part: list[Run], others: list[Run]) -> bool:
        new, old = part[0], others[0]
        is_loose = not folders & {new.folder.path.parent, old.folder.path.parent}
        return (
            new.setting.key == old.setting.key
            and named.get(new.folder.path) == named.get(old.folder.path)
            and (is_loose or new.summary.get("commit") == old.summary.get("commit"))
            and not _seeds(part) & _seeds(others)
        )

    sets: list[list[Run]] = []
    for part in parts.values():
        if joined := next((others for others in sets if can_join(part, others)), None):
            joined += part
        else:
            sets.append(part)
    return sets


def _seeds(runs: Sequence[Run]) -> set[Any]:
    return {run.summary.get("seed", run.spec.get("seed")) for run in runs}


def _arms(settings: Sequence[list[Run]], names: Sequence[str], is_named: bool) -> list[Arm]:
    """Return the arms of these settings. Runs that have not got as far as the others go apart."""
    arms = []
    firsts = [runs[0] for runs in settings]
    for runs, name in zip(settings, names, strict=True):
        marks = _marks(runs[0], firsts)
        # The user's own name is enough to tell one version of the code from another.
        tags = [] if is_named and names.count(name) == 1 else list(marks)
        notes = list(marks.values())
        if runs[0].setting.lineage:
            notes.append("population-based training changed its settings as it went")
        if changes := runs[0].setting.changes:
            tags.append("changed in training")
            notes += map(str, changes)
        lessons = {run.lesson for run in runs if not run.standing}
        parts: dict[str, list[Run]] = {}
        for run in sorted(runs, key=lambda run: run.standing):
            lesson = run.lesson if len(lessons) > 1 else ""
            parts.setdefault(run.standing or lesson, []).append(run)
        for standing, part in parts.items():
            # Runs from several folders are named after the first, which may have gone apart.
            is_loose = not is_named and name.endswith(f" and {len(runs) - 1} more")
            more = f" and {len(part) - 1} more" if len(part) > 1 else ""
            own = part[0].label + more if is_loose else name
            tagged = ", ".join(filter(None, [*tags, standing]))
            arms.append(Arm(f"{own} ({tagged})" if tagged else own, part, notes))
    used = Counter[str]()
    for arm in arms:
        used[arm.label] += 1
        arm.label += f" ({used[arm.label]})" if used[arm.label] > 1 else ""
    return arms


def _marks(run: Run, everyone: Sequence[Run]) -> dict[str, str]:
    """Return what sets a run apart where the specs do not show it, as phrases by their tags."""
    own = run.setting
    others = [each.setting for each in everyone]
    namesakes = [other for other in others if other.spec == own.spec]
    marks = {}
    files = [n for n, sum_ in own.code.items() if any(o.code.get(n, sum_) != sum_ for o in others)]
    if files or any(other.code != own.code for other in namesakes):
        versions = ", ".join(
            f"{name} in version {own.code[name][:6]}" for name in files or own.code
        )
        tag = own.code[files[0]][:6] if len(files) == 1 else digest(own.code)
        marks[f"code {tag}"] = f"trained with {versions or 'code that was not recorded'}"
    if own.game and any((other.game or {}).get("digest") != own.game["digest"] for other in others):
        marks[describe_game(own.game)] = f"trained in {describe_game(own.game)}"
    if own.borrowed and any(other.borrowed != own.borrowed for other in namesakes):
        named = ", ".join(f"{key} held the weights {v[:6]}" for key, v in own.borrowed.items())
        marks[f"weights {digest(own.borrowed)}"] = named
    if own.met and any(other.met != own.met for other in namesakes):
        marks["met bots"] = f"trained beside {', '.join(own.met)}"
    return marks


def _repeats(arms: Sequence[Arm]) -> list[str]:
    """Return a sentence for each setting that has several arms because its seeds repeat."""
    alike: dict[tuple[Any, ...], list[str]] = {}
    for arm in arms:
        for run in arm.runs:
            alike.setdefault((run.setting.key, *_seeds([run])), []).append(arm.label)
    return [
        f"{' and '.join(labels)} repeat seeds of one setting, so they are not pooled."
        for labels in dict.fromkeys(map(tuple, alike.values()))
        if len(labels) > 1
    ]


def _names(
    settings: Sequence[list[Run]],
    given: Sequence[RunFolder],
    labels: Sequence[str],
    by_folder: bool,
) -> list[str]:
    """Return each setting's name: the user's, its trial's values, or its folder's."""
    folders = [_folder_of(runs) for runs in settings]
    names = short_names(folders)
    given_names = short_names([each.path for each in given])
    for index, parent in enumerate(given):
        trials = _trial_names(parent)
        prefix = labels[index] if by_folder else given_names[index] if len(given) > 1 else ""
        places = [(runs[0].folder.path, runs[0].folder.path.parent) for runs in settings]
        own = [i for i, place in enumerate(places) if parent.path in place]
        for i in own:
            trial = trials.get(folders[i].name.partition("-seed-")[0])
            is_trial = folders[i].name.startswith("trial-")
            if trial or by_folder or (is_trial and prefix):
                inner = trial or (folders[i].name if len(own) > 1 else "")
                names[i] = ", ".join(filter(None, [prefix, inner]))
    if not labels or by_folder:
        return names
    if len(labels) != len(settings):
        raise InputError(
            f"There are {counted(len(labels), '--label')} for {counted(len(settings), 'setting')}: "
            f"{'; '.join(names[:12])}. Give one for each setting, or one for each RUN."
        )
    return list(labels)


def _folder_of(runs: Sequence[Run]) -> Path:
    """Return a path whose end names the runs. It need not exist."""
    first = runs[0].folder.path
    if len(runs) == 1:
        return first
    trial, is_seed, _ = first.name.rpartition("seed-")
    if is_seed and all(run.folder.path.parent == first.parent for run in runs):
        return first.parent / trial.rstrip("-")
    return first.with_name(f"{first.name} and {len(runs) - 1} more")


def _trial_names(sweep: RunFolder) -> dict[str, str]:
    """Return each trial's settings as `svo=45`, by its folder. PBT's change, so they have none."""
    stored: dict[str, Any] = {}
    with contextlib.suppress(formats.DamagedError):
        if sweep.storage.exists(TRIALS):
            stored = formats.decode_json(sweep.storage.read(TRIALS), sweep.path)
    trials = [] if stored.get("generations") else redaction.redact(stored.get("trials", []))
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
        return Path(value).stem if Path(value).is_absolute() else " ".join(value.split())
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
