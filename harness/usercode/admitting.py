"""The one way in for a stored run's code: it is chosen, checked against trust, and made importable.

Every command calls `admit` before it resolves a stored spec or builds a stored network.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from envs import references
from harness.errors import InputError
from harness.spec.draft import Setting
from harness.spec.sources import Source
from harness.spec.yaml_text import dotted
from harness.store import remote
from harness.store.run_folder import RunFolder
from harness.text import printable
from harness.usercode import copies, files, grants, session, trust
from harness.usercode.choosing import Choice
from harness.usercode.files import Digests
from harness.usercode.naming import Named

_MOST_LINES = 40


@dataclass(frozen=True)
class Admitted:
    """A run's code as it is played now, and the names of the files that differ from its record."""

    code: Digests = field(default_factory=dict)
    changed: Sequence[str] = ()


def run_of(source: Source) -> RunFolder | None:
    """Return the run that a spec file is part of, or None for a spec of the user's own."""
    run = source.folder and grants.run_around(source.folder)
    if not (run and source.folder):
        return None
    # A project may lie anywhere below a run. The harness stores specs only in these places.
    inner = source.folder.resolve().relative_to(run.path).parts
    return run if inner[:1] in [(), ("checkpoints",), ("inherited",), (copies.CODE,)] else None


def admit_source(source: Source, settings: Sequence[Setting] = ()) -> RunFolder | None:
    """Admit what `--exp` names. Return the run that it is from, or None if it is the user's own."""
    if (run := run_of(source)) is not None:
        named = Named().add_source(source)
        named.folders |= dict.fromkeys(run.python_path())
        admit(run, named, settings)
        return run
    _trust_users_own(Named().add_source(source, settings))
    return None


def admit(
    run: RunFolder, named: Named, settings: Sequence[Setting] = (), prefers_live: bool = False
) -> Admitted:
    """Make the code that a run was trained with importable, or raise `InputError`.

    `named` is what the command will take from the run, and `settings` are the user's. With
    `prefers_live`, the user's modules are taken as they are now, since they begin a new run.
    """
    now = session.current()
    given = _take_settings(named, settings)
    accepts = prefers_live or now.accept_changes or given is not None
    wanted = files.wanted_by(named.references, named.texts)
    if wanted or named.references or named.paths or named.folders or named.variables:
        grants.remember_if_made_here(run)
    choice = Choice(run, wanted, list(named.folders), given or [], accepts)
    _check_trust(run, named, choice)
    if problem := choice.problem():
        raise InputError(
            f"{problem} Restore that, or {now.advice('accept_changes')} to go on with the code "
            "as it is now."
        )
    digests = files.digests(choice.played)
    if clashes := [
        name for name in digests if now.digests.get(name, digests[name]) != digests[name]
    ]:
        if prefers_live:
            return Admitted()
        raise InputError(
            f"{run.path} was trained with another {', '.join(clashes)} than the rest of this "
            "command uses, and a process can have only one. Take the runs one by one, or "
            f"{now.advice('accept_changes')} to play all with the code as it is now."
        )
    now.has_stored_paths = True
    if choice.is_in_place:
        references.extend_search_path(choice.roots)
        session.use(choice.played)
    else:
        session.serve(choice.played, choice.neighbours)
    if note := not prefers_live and choice.note(now.advice("accept_changes")):
        now.warn(note)
    return Admitted(choice.code, choice.changed)


def admit_policies(run: RunFolder, descriptions: Iterable[Any], prefers_live: bool = False) -> None:
    """Admit the code of some of a run's policies, given as the content of their `policy.json`."""
    named = Named()
    for description in descriptions:
        named.add_policy(description)
    if named.references or named.variables:
        named.folders = dict.fromkeys(run.python_path())
        admit(run, named, prefers_live=prefers_live)


def _trust_users_own(named: Named) -> None:
    """Trust what the user's own spec or settings name, and the places where that lies."""
    folders = [*named.folders, *named.homes, os.curdir]
    wanted = files.wanted_by(named.references, named.texts)
    found = files.gather(wanted, files.on_search_path(folders))
    grants.remember_places(named, found)
    grants.remember_content(named, found)
    if not session.current().digests:
        session.refresh(found)


def _take_settings(named: Named, settings: Sequence[Setting]) -> list[str] | None:
    """Trust what the user's settings name, and take the paths that they replace out of `named`.

    Return the folders of `python_path`, if the settings have that.
    """
    given = Named()
    for setting in settings:
        given.add_setting(setting)
    _trust_users_own(given)
    keys = {dotted(setting.path) for setting in settings}
    session.current().names_game |= bool(keys & {"python_path", "env.path", "env.fork"})
    named.paths = {(key, path): None for key, path in named.paths if f"env.{key}" not in keys}
    if "python_path" not in keys:
        return None
    named.folders = given.folders
    return list(given.folders)


def _check_trust(run: RunFolder, named: Named, choice: Choice) -> None:
    now = session.current()
    # Another run of this session may have supplied the same file.
    settled = {n for n, path in choice.played.items() if str(files.root_of(n, path)) in now.served}
    needed = grants.missing(named, choice.played, choice.asked_for | settled)
    if now.trust_code:
        trust.remember(needed)
    elif needed:
        lines = list(dict.fromkeys(printable(remote.shown(line)) for line in needed.values()))
        more = [f"and {len(lines) - _MOST_LINES} more"] if lines[_MOST_LINES:] else []
        listed = "".join(f"\n  {line}" for line in [*lines[:_MOST_LINES], *more])
        raise InputError(
            f"{printable(remote.shown(run.path))} would run what you have neither made on this "
            f"machine nor trusted:{listed}\nNone of it has run. It could do all that you can, so "
            f"read it first. To allow it, {now.advice('trust_code')}, which is remembered."
        )
