"""A run's attempts, with what its files show in place of the records that an attempt lacks."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import redaction
from harness.errors import InputError
from harness.metrics.records import SpecChange
from harness.spec import sources
from harness.spec.draft import Draft, Setting, differences
from harness.spec.quantities import parse_number
from harness.spec.yaml_text import KeyPath, dotted
from harness.store import exposure, run_folder
from harness.store.run_folder import RunFolder
from harness.usercode import copies, files
from harness.usercode.naming import Named

# Where a copy has its displaced files, the oldest first.
_EARLIER = (".earlier", copies.EARLIER)
_ONLY_PLACES = ("python_path", "init_from", "phases", "format_version")


def attempts_of(run: RunFolder) -> list[dict[str, Any]]:
    """Return the attempts of a run or a phase, with `code`, `changes` and `met` where possible.

    Nothing is imported. `env_steps` and `game` stay None where they were not recorded.
    """
    attempts = run.summary().get("attempts", [])
    unknown = [each for each in attempts if each.get("changes") is None]
    if not unknown or run.phases() or run.members():
        return list(attempts)
    with contextlib.suppress(InputError):
        named = Named().add_source(source := sources.find(run.path))
        wanted = files.wanted_by(named.references, named.texts)
        unknown[-1]["met"] = sorted(exposure.met_by(run))
        unknown[0]["code"] = _oldest_code(run, wanted, _EARLIER)
        unknown[-1]["code"] = _oldest_code(run, wanted, _EARLIER[1:])
        _fill_changes(run, attempts, source.drafts[0])
    return list(attempts)


def _oldest_code(run: RunFolder, wanted: list[str], histories: tuple[str, ...]) -> files.Digests:
    """Return the record of the copy as it was before all that these folders hold was displaced."""
    store = run.storage.child(copies.CODE)
    folders = [
        str(store.root / history / number)
        for history in histories
        for number in sorted(filter(str.isdecimal, store.child(history).names()), key=int)
    ]
    return copies.identity(files.gather(wanted, files.in_folders([*folders, str(store.root)])))


def _fill_changes(run: RunFolder, attempts: list[dict[str, Any]], now: Draft) -> None:
    """Give attempts the changes that their commands show, and the last those of the checkpoints."""
    values = _read(run.path / run_folder.SOURCE) or Draft({})
    unknown = [each for each in attempts if each.get("changes") is None]
    for index, attempt in enumerate(unknown):
        attempt["changes"] = []
        for setting in _settings_in(str(attempt.get("command"))):
            if index and not _is_same(was := values.get(*setting.path), setting.value):
                attempt["changes"] += _change(setting.path, was, setting.value)
            with contextlib.suppress(InputError):
                values.apply(setting)
    # A file's edits and a program's overrides are in no command.
    oldest = next(filter(None, map(_read, sorted(run.path.glob("checkpoints/*/spec.yaml")))), None)
    known = {change["key"] for each in attempts for change in each["changes"]}
    for path, was, value in differences(oldest.data, now.data) if oldest and unknown[1:] else ():
        if dotted(path) not in known and was is not None:
            unknown[-1]["changes"] += _change(path, was, value)


def _change(path: KeyPath, was: object, now: object) -> list[SpecChange]:
    change = {"key": dotted(path), "from": was, "to": now}
    return [] if path[0] in _ONLY_PLACES else [redaction.redact(change)]


def _settings_in(command: str) -> Iterator[Setting]:
    with contextlib.suppress(ValueError, InputError):
        words = shlex.split(command)
        for before, word in zip(["", *words], words, strict=False):
            if before == "--set" or word.startswith("--set="):
                yield Setting.parse(word.removeprefix("--set="))


def _is_same(one: object, other: object) -> bool:
    with contextlib.suppress(ValueError):
        return parse_number(one) == parse_number(other)
    return one == other


def _read(file: Path) -> Draft | None:
    with contextlib.suppress(InputError):
        return sources.read(file).drafts[0]
    return None
