"""Chooses each file of a run's code: the user's if that is unchanged, or else the run's copy."""

import os
from collections.abc import Sequence
from pathlib import Path

from harness.store.run_folder import RunFolder
from harness.text import shell_command
from harness.usercode import copies, files, grants
from harness.usercode.files import Digests


class Choice:
    """The files that a run would be played with. Nothing is imported here."""

    def __init__(
        self,
        run: RunFolder,
        wanted: Sequence[str],
        folders: Sequence[str],
        given: Sequence[str],
        accepts_changes: bool,
    ) -> None:
        """Choose the `wanted` files and all that they use.

        `folders` are the stored `python_path`, and `given` those that the user has put there.
        """
        self._run = run
        self._accepts = accepts_changes
        self._record = copies.record_of(run, wanted) if wanted else {}
        own = [each for each in folders if grants.is_own(each)]
        self._by_python = files.on_search_path([*own, os.curdir])
        self._in_given = files.in_folders(given)
        # A stored path may lead anywhere, but the copy is good only for what the record has.
        self._others = [f for f in folders if f not in own and not grants.run_around(Path(f))]
        self._in_others = files.in_folders(self._others)
        self._own = own
        self._gone: list[str] = []
        self.played = files.gather(wanted, self._find)
        self._digests = files.digests(self.played)
        self._differing = [n for n, each in self._digests.items() if not self._is_recorded(n, each)]

    @property
    def changed(self) -> list[str]:
        """The files that are played otherwise than they were trained with, or that are gone."""
        return sorted([*self._differing, *self._gone])

    @property
    def code(self) -> Digests:
        """The run's record, with the files that are played in place of the recorded ones."""
        kept = {name: each for name, each in self._record.items() if name not in self._gone}
        return kept | {name: self._digests[name] for name in self._differing}

    @property
    def asked_for(self) -> set[str]:
        """The files that the user has asked for as they are now, which are so the user's."""
        return {n for n in self.played if self._accepts and self._is_at_hand(n, self._live(n))}

    @property
    def is_in_place(self) -> bool:
        """Whether Python finds every file by itself."""
        return all(self._is_at_hand(name, self._by_python(name)) for name in self.played)

    @property
    def roots(self) -> list[str]:
        """The folders that must be searched if it `is_in_place`."""
        used = [str(files.root_of(name, path)) for name, path in self.played.items()]
        return [*self._own, *used] if used else []

    @property
    def neighbours(self) -> dict[Path, bool]:
        """The folders that hold a version of its modules, each with whether it is the user's."""
        found = ((n, find(n)) for find in (self._live, self._in_others) for n in self.played)
        roots = [files.root_of(name, path) for name, path in found if path]
        return {root: grants.is_own(root) for root in roots if not grants.run_around(root)}

    def problem(self) -> str | None:
        """Return why the run cannot be played with its own code, if that is wanted and so."""
        if self._accepts:
            return None
        since = f"since {self._run.path} was last trained"
        # An edited copy has been trusted as it is, and is marked as changed.
        if lost := [n for n in self.changed if not self._is_copy(self.played.get(n))]:
            return f"{', '.join(lost)} changed or went {since}, and the run has no copy to use."
        for name, path in self.played.items():
            if not name.endswith(".py") and self._is_copy(path) and files.is_file(Path(name)):
                return (
                    f"{name} changed {since}, and its code may read that and not the run's copy. "
                    f"`{shell_command(['cp', str(path), name])}` puts the copy in its place."
                )
        return None

    def note(self, advice: str) -> str | None:
        """Return what the user should know about the choice. `advice` says how to take changes."""
        run = self._run.path
        if self.changed:
            return (
                f"{', '.join(self.changed)} changed since {run} was last trained, and is used as "
                "it is now. What comes of it counts as other code's."
            )
        copied = [name for name, path in self.played.items() if self._is_copy(path)]
        if edited := [name for name in copied if self._live(name) not in (None, self.played[name])]:
            return (
                f"{', '.join(edited)} changed since {run} was last trained, so the run's own copy "
                f"is used. To use the code as it is now, {advice}."
            )
        return None

    def _find(self, name: str) -> Path | None:
        live, other = self._live(name), self._in_others(name)
        if name not in self._record:
            if _twin(name) in self._record and not self._accepts:
                return None
            return live or other or self._copied_credentials(name)
        if (self._accepts and (live or other)) or (live and self._matches(name, live)):
            return live or other
        kept = [*copies.versions(self._run, name)]
        if name.endswith(".py") and (library := files.library_root(name)):
            kept = []  # A copy never stands in for a library.
            installed = library / name
            if not live and files.is_file(installed) and self._matches(name, installed):
                return None
        if self._accepts and self._live(_twin(name)):
            kept = []
        versions = list(filter(None, [live, other, *kept]))
        same = (path for path in versions if self._matches(name, path))
        if (found := next(same, None) or next(iter([*kept[:1], *versions]), None)) is None:
            self._gone.append(name)
        return found

    def _copied_credentials(self, name: str) -> Path | None:
        """Return a file that is in the copy of a run without a record, and yet is no code."""
        found = None if name.endswith(".py") else copies.newest(self._run, name)
        return found if found and copies.recorded(self._run) is None else None

    def _live(self, name: str) -> Path | None:
        return self._in_given(name) or self._by_python(name)

    def _matches(self, name: str, path: Path) -> bool:
        return self._is_recorded(name, files.digest(path))

    def _is_recorded(self, name: str, digest: str) -> bool:
        return self._record.get(name, digest) == digest

    def _is_at_hand(self, name: str, path: Path | None) -> bool:
        return path == self.played[name] and not grants.run_around(self.played[name].parent)

    def _is_copy(self, path: Path | None) -> bool:
        return path is not None and path.is_relative_to(self._run.path.absolute())


def _twin(name: str) -> str:
    """Return the other file that a module can be in: `game.py` for `game/__init__.py`."""
    stem = name.removesuffix(".py")
    return f"{stem[:-9]}.py" if stem.endswith("/__init__") else f"{stem}/__init__.py"
