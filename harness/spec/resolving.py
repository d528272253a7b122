"""Resolution of drafts and flags into checked specs, with every problem reported at once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from envs.errors import suggest
from envs.references import extend_search_path
from envs.sent import RAY_UNPACKED
from harness.errors import InputError, refuse
from harness.spec import algorithm_keys, sources
from harness.spec.draft import Draft, Setting
from harness.spec.fork import pin_fork
from harness.spec.model import Spec
from harness.spec.problems import explain, located
from harness.spec.quantities import parse_count
from harness.spec.sources import Source

# The origin of a trial's settings.
SWEPT = "sweep.parameters"


@dataclass(frozen=True)
class Phase:
    """One phase's checked spec and its draft. A spec without `phases` is one unnamed phase."""

    name: str | None
    spec: Spec
    draft: Draft

    def problem(self, key: str, text: str) -> str:
        """Return a message about a dotted key, with its origin, like those of validation."""
        return located(self.draft, Setting.of(key, None, "").path, text)


def resolve(source: Source, settings: Sequence[Setting] = (), first_open: int = 0) -> list[Phase]:
    """Apply the settings and check each phase. Raise `InputError` with all the problems.

    `first_open` is the index of the first unfinished phase, as in `applied`.
    """
    problems = list(source.problems)
    phases = []
    drafts = applied(source, settings, first_open)
    for draft in drafts:
        _find_users_settings(draft, source)
    algorithm_keys.note_rivals(drafts)
    for index, draft in enumerate(drafts):
        # A sweep keeps the keys of all its algorithms for its trials.
        own = draft.copy() if algorithm_keys.swept_names(draft) else draft
        algorithm_keys.drop_spare(own)
        try:
            spec = Spec.model_validate(own.data, context={"env_steps": _env_step_budget(draft)})
        except ValidationError as error:
            problems += explain(draft, error)
            continue
        if index == 0 and spec.init_from and not (spec.init_from.run or spec.init_from.checkpoints):
            problems.append(located(draft, ("init_from",), "needs `run`, the run to start from."))
        if spec.substrates and draft.get("env", "substrate"):
            text = "has no effect on a suite. Leave it out, and choose with `substrates`."
            problems.append(located(draft, ("env", "substrate"), text))
        phases.append(Phase(draft.phase, _with_search_path(spec, source.folder), draft))
    refuse(problems)
    return phases


def applied(source: Source, settings: Sequence[Setting], first_open: int = 0) -> list[Draft]:
    """Return a copy of each phase's draft with the settings applied.

    A setting reaches every phase from index `first_open` on, or the one that `phases.N.key` names.
    """
    drafts = [draft.copy() for draft in source.drafts]
    if any(setting.path == ("substrates",) and setting.value for setting in settings):
        for draft in drafts[first_open:]:
            sources.forget_substrate(draft)
    for setting in settings:
        if setting not in source.applied:
            _apply(setting, drafts, first_open)
    for before, draft in zip(source.drafts, drafts, strict=True):
        algorithm_keys.note_replaced(before, draft)
        sources.expand_shorthands(draft.data)
        sources.anchor_paths(draft, Path.cwd())
        pin_fork(draft, source.folder, settings)
    return drafts


def to_yaml(phases: Sequence[Phase]) -> str:
    """Return the resolved spec as YAML.

    For seeds or a sweep the defaults are left out, because they can depend on the swept keys.
    """
    if phases[0].spec.is_group:
        return as_source(phases).to_yaml()
    return sources.join_phases([(phase.name, phase.spec.to_data()) for phase in phases])


def as_source(phases: Sequence[Phase]) -> Source:
    """Return the phases' drafts as a source, with the flags and the resolved `python_path`."""
    drafts = [phase.draft.copy() for phase in phases]
    for draft, phase in zip(drafts, phases, strict=True):
        if phase.spec.python_path:
            draft.data["python_path"] = phase.spec.python_path
    return Source(drafts)


def _apply(setting: Setting, drafts: list[Draft], first_open: int) -> None:
    if setting.path[0] != "phases":
        # Later phases start from the one before, wherever the first one starts.
        reached = drafts[:1] if setting.path[0] == "init_from" else drafts[first_open:]
        for draft in reached:
            _apply_to(draft, setting)
        return
    names = [draft.phase for draft in drafts]
    if names == [None] or len(setting.path) < 3 or setting.path[2] == "name":
        raise InputError(
            f"{setting.origin}: phases are listed and named in the spec's file. "
            "A flag can change one that exists, as in phases.0.stop.env_steps=1e6."
        )
    phase = setting.path[1]
    if str(phase) not in names and phase not in range(len(drafts)):
        raise InputError(f"{setting.origin}: there is no phase '{phase}'. {suggest(phase, names)}")
    index = names.index(str(phase)) if str(phase) in names else int(phase)
    _apply_to(drafts[index], Setting(setting.path[2:], setting.value, setting.origin))


def _apply_to(draft: Draft, setting: Setting) -> None:
    """Apply a setting. For an argument of a user's code, null removes it and `None` is a null.

    A sweep's null is a value like its other choices.
    """
    *block, key = setting.path
    is_argument = bool(block) and str(block[-1]).endswith("args") and isinstance(key, str)
    if not is_argument or setting.origin == SWEPT or setting.value not in (None, "None"):
        draft.apply(setting)
    elif setting.value == "None":
        draft.apply(Setting(setting.path, None, setting.origin))
    elif isinstance(arguments := draft.get(*block), dict):
        arguments.pop(key, None)


def _env_step_budget(draft: Draft) -> int | None:
    """Return `stop.env_steps`, which is the default length of a schedule."""
    budget = draft.get("stop", "env_steps")
    try:
        return None if budget is None else max(1, parse_count(budget))
    except ValueError:
        return 1  # Validation reports the budget, and schedules need not fail as well.


def _find_users_settings(draft: Draft, source: Source) -> None:
    """Make the user's modules importable, if an `algorithm` block may take its keys from one."""
    blocks = [draft.get("algorithm"), draft.get("policies", "overrides")]
    blocks += algorithm_keys.swept_names(draft)
    if re.search(r"'[\w.]+:[\w.]+'", repr(blocks)):
        folders = [*(draft.get("python_path") or []), source.folder, Path.cwd()]
        extend_search_path(str(each) for each in folders if each)


def _with_search_path(spec: Spec, folder: Path | None) -> Spec:
    """Add the folders of the user's code to `python_path`, so that a run resumes anywhere."""
    packages = spec.user_packages()
    folders = [
        str(path)
        for path in [folder, Path.cwd()]
        if path
        and RAY_UNPACKED not in path.parts
        and any((path / name).is_dir() or (path / f"{name}.py").exists() for name in packages)
    ]
    return spec.model_copy(update={"python_path": list(dict.fromkeys(spec.python_path + folders))})
