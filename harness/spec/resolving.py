"""Turns drafts and flags into checked specs, reporting every problem at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from envs.errors import suggest
from harness.errors import InputError, refuse
from harness.spec import sources
from harness.spec.draft import Draft, Setting
from harness.spec.model import Spec
from harness.spec.problems import explain, located
from harness.spec.quantities import parse_count
from harness.spec.sources import Source

# In the path of every folder into which Ray unpacks a job's files, and which it later deletes.
RAY_UNPACKED = "runtime_resources"


@dataclass(frozen=True)
class Phase:
    """A spec without `phases` is a single phase that has no name."""

    name: str | None
    spec: Spec
    draft: Draft

    def problem(self, key: str, text: str) -> str:
        """A problem with a key, worded like those that the spec alone shows."""
        return located(self.draft, Setting.of(key, None, "").path, text)


def resolve(source: Source, settings: Sequence[Setting] = (), first_open: int = 0) -> list[Phase]:
    problems = list(source.problems)
    phases = []
    for index, draft in enumerate(applied(source, settings, first_open)):
        try:
            spec = Spec.model_validate(draft.data, context={"env_steps": _env_steps(draft)})
        except ValidationError as error:
            problems += explain(draft, error)
            continue
        if index == 0 and spec.init_from and not spec.init_from.run:
            problems.append(located(draft, ("init_from",), "needs `run`, the run to start from."))
        phases.append(Phase(draft.phase, _with_search_path(spec, source.folder), draft))
    refuse(problems)
    return phases


def applied(source: Source, settings: Sequence[Setting], first_open: int = 0) -> list[Draft]:
    """Settings reach every phase from `first_open` on, or the one that `phases.N.key` names."""
    drafts = [draft.copy() for draft in source.drafts]
    for setting in settings:
        if setting not in source.applied:
            _apply(setting, drafts, first_open)
    for draft in drafts:
        sources.expand_shorthands(draft.data)
        sources.anchor_paths(draft, Path.cwd())
    return drafts


def to_yaml(phases: Sequence[Phase]) -> str:
    """Several runs keep their defaults open, as those can depend on what a sweep changes."""
    if phases[0].spec.is_group:
        return as_source(phases).to_yaml()
    return sources.join_phases([(phase.name, phase.spec.to_data()) for phase in phases])


def as_source(phases: Sequence[Phase]) -> Source:
    """With the flags applied, and with the folders in which the user's modules were found."""
    drafts = [phase.draft.copy() for phase in phases]
    for draft, phase in zip(drafts, phases, strict=True):
        draft.data |= {"python_path": phase.spec.python_path} if phase.spec.python_path else {}
    return Source(drafts)


def _apply(setting: Setting, drafts: list[Draft], first_open: int) -> None:
    if setting.path[0] != "phases":
        # Later phases start from the one before, wherever the first one starts.
        for draft in drafts[:1] if setting.path[0] == "init_from" else drafts[first_open:]:
            draft.apply(setting)
        return
    names = [draft.phase for draft in drafts]
    if names == [None] or len(setting.path) < 3 or setting.path[2] == "name":
        raise InputError(
            f"{setting.origin}: phases are listed and named in the spec's file. "
            "A flag can change one that exists, as in phases.0.stop.env_steps=1e6."
        )
    which = setting.path[1]
    if str(which) not in names and which not in range(len(drafts)):
        raise InputError(f"{setting.origin}: there is no phase '{which}'. {suggest(which, names)}")
    index = names.index(str(which)) if str(which) in names else int(which)
    drafts[index].apply(Setting(setting.path[2:], setting.value, setting.origin))


def _env_steps(draft: Draft) -> int | None:
    budget = draft.get("stop", "env_steps")
    try:
        return None if budget is None else max(1, parse_count(budget))
    except ValueError:
        return 1  # The budget's own error is enough.


def _with_search_path(spec: Spec, folder: Path | None) -> Spec:
    """Records where the user's code is looked for, so that the run resumes from anywhere."""
    tops = spec.user_packages()
    holders = [
        str(place)
        for place in [folder, Path.cwd()]
        if place
        and RAY_UNPACKED not in place.parts
        and any((place / top).is_dir() or (place / f"{top}.py").exists() for top in tops)
    ]
    return spec.model_copy(update={"python_path": list(dict.fromkeys(spec.python_path + holders))})
