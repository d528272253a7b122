"""The user's code in this process during one command: what is allowed, and what is imported."""

import contextlib
import importlib
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder, all_suffixes
from pathlib import Path
from types import ModuleType

from envs import references, scratch
from envs.meltingpot import forks
from harness.store import remote
from harness.text import printable
from harness.usercode import files, grants
from harness.usercode.files import Digests, Files


@dataclass(eq=False)
class Session:
    """One command, or one call of a public function."""

    trust_code: bool = False
    accept_changes: bool = False
    # Whether a program calls, so that advice names keywords and not flags.
    is_call: bool = False
    # The files that it has settled on. A process can have only one module of a name.
    digests: Digests = field(default_factory=dict)
    # The folders from `serve`, and the modules that theirs have taken the place of.
    served: list[str] = field(default_factory=list)
    displaced: dict[str, ModuleType] = field(default_factory=dict)
    said: set[str] = field(default_factory=set)
    # Whether the user's settings say which fork or build to play.
    names_game: bool = False
    # Whether a stored spec is in use, whose `python_path` the user has not chosen.
    has_stored_paths: bool = False
    thread: int = field(default_factory=threading.get_ident)

    def may_search(self, folder: str) -> bool:
        """Return whether a folder may go on the search path.

        Libraries try to import modules that may be absent, so what lies there runs unnamed.
        """
        is_served = any(folder in each.served for each in _open)
        if not self.has_stored_paths or folder in sys.path or is_served:
            return True
        is_here = Path(folder) == Path.cwd() and grants.run_around(Path.cwd()) is None
        return is_here or grants.is_own(folder)

    def advice(self, option: str) -> str:
        """Return how to turn on `trust_code` or `accept_changes`."""
        return f"pass {option}=True" if self.is_call else f"add --{option.replace('_', '-')}"

    def warn(self, text: str) -> None:
        """Print a warning once. It cannot wait, as it may explain an error that follows."""
        if text not in self.said:
            self.said.add(text)
            print(f"Warning: {printable(remote.shown(text))}", file=sys.stderr)


_open: list[Session] = []
# The digest that each file had when it was last settled on, and so when it was imported.
_imported: dict[Path, str] = {}


def current() -> Session:
    """Return this thread's innermost session, or else the command's. Without one, none allows."""
    own = [each for each in _open if each.thread == threading.get_ident()]
    return (own[-1:] or _open[:1] or [Session()])[0]


@contextlib.contextmanager
def opened(
    trust_code: bool = False, accept_changes: bool = False, is_call: bool = False
) -> Iterator[None]:
    """Open the session of a command that plays. It takes no folder or fork from an earlier one."""
    if is_outermost := not _open:
        references.reset_search_path()
    try:
        with _holding(Session(trust_code, accept_changes, is_call)):
            yield
    finally:
        if is_outermost:
            forks.make_default(None)


def for_loading(trust_code: bool, accept_changes: bool) -> contextlib.AbstractContextManager[None]:
    """Open the session of a function that loads policies, which a game in play may call."""
    return _holding(Session(trust_code, accept_changes, is_call=True))


@contextlib.contextmanager
def _holding(session: Session) -> Iterator[None]:
    """Make a session the current one. After it, the caller's modules are imported as before."""
    _open.append(session)
    try:
        with references.restricted(session.may_search):
            yield
    finally:
        _open.remove(session)
        if session.served:
            _withdraw(session)


def use(found: Files) -> None:
    """Settle on these files for the rest of the session."""
    current().digests |= refresh(found)


def refresh(found: Files) -> Digests:
    """Have these modules imported anew if any was imported from another text. Return digests.

    Otherwise a program that trains, edits a module and trains again would record the new text
    and run the old.
    """
    digests = files.digests(found)
    loaded = {
        name: getattr(sys.modules.get(_module_of(name)), "__file__", path)
        for name, path in found.items()
    }
    if any(_digest_when_imported(Path(loaded[name] or "")) != digests[name] for name in found):
        _forget(_packages(found))  # The others may hold on to what they took from that one.
    _imported.update({path: digests[name] for name, path in found.items()})
    return digests


def serve(played: Files, beside: Mapping[Path, bool]) -> None:
    """Make exactly these files importable, from a private folder that comes first.

    A run's own folder is never searched, as anything may lie there. `beside` has the folders that
    the files came from, each with whether it is the user's. Their other data is linked in.
    """
    session = current()
    folder = scratch.make(references.SERVED_PREFIX.removeprefix(scratch.PREFIX))
    for name, path in played.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / name)
    for inner in {parent for name in played for parent in Path(name).parents}:
        for root, is_own in beside.items():
            _link_data(root / inner, folder / inner, with_code=is_own and inner != Path())
    # What this session has settled on already is the same, and may be in use.
    new = _packages(played.keys() - session.digests.keys())
    session.displaced = _forget(new) | session.displaced
    session.served.append(str(folder))
    references.extend_search_path([str(folder)])
    use({name: folder / name for name in played})


def _link_data(source: Path, target: Path, with_code: bool) -> None:
    """Link what lies beside a module and is no part of the copy, such as credentials and images."""
    with contextlib.suppress(OSError):
        for entry in source.iterdir():
            is_code = entry.name.endswith(tuple(all_suffixes())) or any(
                os.path.exists(entry / f"__init__{suffix}")  # noqa: PTH110
                for suffix in all_suffixes()
            )
            is_wanted = entry.name != "__pycache__" and (with_code or not is_code)
            if is_wanted and not os.path.lexists(target / entry.name):
                (target / entry.name).symlink_to(entry, entry.is_dir())


def _withdraw(session: Session) -> None:
    """Take the served folders off the path. Their modules stay unless they hide the caller's."""
    sys.path[:] = [each for each in sys.path if each not in session.served]
    served = {t for t in _packages(session.digests) if PathFinder.find_spec(t, session.served)}
    _forget({top for top in served if top in session.displaced or PathFinder.find_spec(top)})
    sys.modules.update(session.displaced)


def _forget(tops: set[str]) -> dict[str, ModuleType]:
    """Take these packages out of `sys.modules`, and return them."""
    importlib.invalidate_caches()
    names = [name for name in sys.modules.copy() if name.partition(".")[0] in tops]
    return {name: sys.modules.pop(name) for name in names}


def _packages(names: Iterable[str]) -> set[str]:
    return {files.top_module(name) for name in names if name.endswith(".py")}


def _digest_when_imported(path: Path) -> str | None:
    return _imported.get(path) or (files.digest(path) if files.is_file(path) else None)


def _module_of(name: str) -> str:
    return name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
