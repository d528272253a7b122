"""What specs and policies name that can be executed, read from their unchecked data.

Checking a spec can import its code, so nothing here relies on a spec being valid. Every text of
the form `module:name` counts, under whichever key it stands.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import redaction
from harness.errors import InputError
from harness.spec import resolving, sources, variables
from harness.spec.draft import Draft, Setting
from harness.spec.section import is_reference
from harness.spec.sources import Source
from harness.store import run_folder
from harness.store.run_folder import RunFolder

# Keys whose values are only ever shown.
_PROSE = ("name", "description", "wandb")
_NUMBER = re.compile(r"[-+]?\.?\d[-+.\de_]*")
# An argument with such a key is taken for where to write, and not for what to read.
_OUTPUT = re.compile(r"(^|[._])(logs?|logfile|out|output|outfile|save|dump|trace|record)($|[._])")


@dataclass
class Named:
    """All that some specs and policies name. Each collection keeps the order of its finds."""

    # Each `module:name`, with the first key that has it.
    references: dict[str, str] = field(default_factory=dict)
    # (the code or program that is given it, its key, its text). Numbers have an empty text.
    arguments: dict[tuple[str, str, str], None] = field(default_factory=dict)
    # The paths in `env.path`, `env.fork` and `env.bots`, each with that last word.
    paths: dict[tuple[str, str], None] = field(default_factory=dict)
    variables: dict[str, None] = field(default_factory=dict)
    # The folders of `python_path`, and those of the spec files.
    folders: dict[str, None] = field(default_factory=dict)
    homes: dict[str, None] = field(default_factory=dict)
    # The texts in `env.args`, which may be the names of data files.
    texts: dict[str, None] = field(default_factory=dict)
    # Whether any of it is a game, and not only a policy, and whether any such is a program.
    has_game: bool = False
    has_program: bool = False
    # Whether a spec has `env.fork` as it was read, and has not only come upon a fork.
    states_fork: bool = False

    def add_source(self, source: Source, settings: Sequence[Setting] = ()) -> "Named":
        """Add every phase of a source after these settings, and every choice of its sweep."""
        if source.folder:
            self.homes[str(source.folder)] = None
        self.states_fork |= any(draft.get("env", "fork") for draft in source.drafts)
        applied = Source(resolving.applied(source, settings), source.folder)
        for draft in applied.drafts:
            self.add_spec(draft.data)
            for key, choice in _choices(draft):
                self.add_trial(applied, {key: choice})
        return self

    def add_trial(self, source: Source, values: Mapping[str, Any]) -> None:
        """Add a source with a trial's values. One that cannot be applied never runs."""
        with contextlib.suppress(InputError):
            settings = [Setting.of(str(k), v, resolving.SWEPT) for k, v in values.items()]
            for draft in resolving.applied(source, settings):
                self.add_spec(draft.data)

    def add_spec(self, data: Mapping[str, Any]) -> "Named":
        """Add one phase's data, or a policy's description."""
        self._walk({k: v for k, v in data.items() if k not in (*_PROSE, "sweep")}, "")
        self.variables |= dict.fromkeys(variables.names_in(data))
        self.has_game |= "env" in data
        draft = Draft(dict(data))
        if config := draft.get("env", "config"):
            self.references.setdefault(f"{config}:get_config", "env.config")
        for block, key in [
            ("env", "path"),
            ("env", "fork"),
            ("env", "bots"),
            ("evaluation", "bots"),
        ]:
            if path := draft.get(block, key):
                self.paths[key, str(path)] = None
        folders = draft.get("python_path")
        self.folders |= dict.fromkeys(map(str, folders if isinstance(folders, list) else []))
        given = _leaves(draft.get("env", "args"))
        self.texts |= {v: None for k, v in given if isinstance(v, str) and not _OUTPUT.search(k)}
        self.has_program |= bool(draft.get("env", "path"))
        return self

    def add_setting(self, setting: Setting) -> None:
        """Add what a setting names by itself."""
        draft = Draft({})
        path = setting.path[2:] if setting.path[0] == "phases" else setting.path
        draft.apply(Setting(path or ("name",), setting.value, setting.origin))
        sources.expand_shorthands(draft.data)
        sources.anchor_paths(draft, Path.cwd())
        self.add_spec(draft.data)

    def add_policy(self, description: Any) -> "Named":
        """Add what the content of a `policy.json` names."""
        network = description.get("network") if isinstance(description, dict) else None
        return self.add_spec({"network": network})

    def add_policies(self, run: RunFolder, kind: str = "policies") -> "Named":
        """Add what a run's saved policies name, or with `guests`, its copies of those."""
        folder = run.path / kind
        # A guest's members are one level deeper. `**` would skip a folder that is a link.
        for file in sorted([*folder.glob("*/policy.json"), *folder.glob("*/*/policy.json")]):
            self.add_policy(_json(file))
        return self

    def add_run(self, run: RunFolder, stored: Source) -> "Named":
        """Add all that resuming a run may read, from its checkpoints to its trials.

        `stored` is its own spec. A file that cannot be read names nothing, as it cannot be used.
        """
        self.add_source(stored)
        trials = _json(run.path / run_folder.TRIALS).get("trials")
        for values in trials if isinstance(trials, list) else []:
            self.add_trial(stored, values if isinstance(values, dict) else {})
        seen: set[bytes] = set()
        for each in [run, *inner_runs(run)]:
            self.add_policies(each).add_policies(each, "guests")
            saved = [*each.path.glob("checkpoints/*"), *each.path.glob("inherited/*")]
            specs = [folder / run_folder.SPEC for folder in saved]
            if each is not run:
                specs += [each.path / run_folder.SPEC, each.path / run_folder.SOURCE]
            for file in specs:
                with contextlib.suppress(InputError, OSError):
                    if (content := file.read_bytes()) not in seen or file.parent == each.path:
                        seen.add(content)
                        self.add_source(sources.read(file))
            for folder in saved:
                described = _json(folder / "state.json").get("descriptions")
                for description in described.values() if isinstance(described, dict) else []:
                    self.add_policy(description)
        return self

    def _walk(self, data: Any, key: str) -> None:
        if is_reference(data):
            self.references.setdefault(data, key)
        elif isinstance(data, list | tuple):
            for member in data:
                self._walk(member, key)
        elif isinstance(data, Mapping):
            owner = next(filter(is_reference, data.values()), "")
            for name, member in data.items():
                self._walk(member, f"{key}.{name}".lstrip("."))
                if str(name).endswith("args"):
                    given = ((owner, at, _as_text(at, each)) for at, each in _leaves(member))
                    self.arguments |= dict.fromkeys(given)


def inner_runs(run: RunFolder) -> list[RunFolder]:
    """Return a run's phases, seeds and trials, and their phases."""
    return [each for inner in (*run.phases(), *run.members()) for each in (inner, *inner.phases())]


def _choices(draft: Draft) -> Iterator[tuple[str, Any]]:
    axes = draft.get("sweep", "parameters")
    for key, axis in axes.items() if isinstance(axes, dict) else ():
        choices = axis.get("choices") or [0] if isinstance(axis, dict) else axis
        for choice in choices if isinstance(choices, list) else [choices]:
            if not isinstance(choice, int | float) or "args" in str(key):
                yield key, choice


def _leaves(data: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each single value with its dotted key, in which lists leave no trace."""
    if isinstance(data, Mapping):
        for name, member in data.items():
            yield from _leaves(member, f"{key}.{name}".lstrip("."))
    elif isinstance(data, list | tuple):
        for member in data:
            yield from _leaves(member, key)
    elif data is not None:
        yield key, data


def _as_text(key: str, value: object) -> str:
    """Return an argument in one form for all its spellings, with a key hidden."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return "" if _NUMBER.fullmatch(text) else str(redaction.redact({key: text})[key])


def _json(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(data := json.loads(file.read_bytes()), dict):
            return data
    return {}
