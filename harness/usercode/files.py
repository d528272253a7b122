"""Finds the user's files that a spec's run imports or reads. Nothing is imported for it."""

import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from envs import references
from harness.spec.draft import Draft
from harness.spec.model import Spec
from harness.spec.sources import Source
from harness.usercode import reading
from harness.usercode.naming import Named

# Files by their path below the folder that they are imported from, such as `games/maze.py`.
Files = dict[str, Path]
# The same names, each with its file's `digest`.
Digests = dict[str, str]


def files_of(specs: Iterable[Spec], also: Iterable[str] = ()) -> Files:
    """Return the modules that these specs name, and all of the user's that those import or read.

    `also` are more references. Installed libraries, our own packages and Melting Pot are left
    out. Files of credentials are not.
    """
    found: Files = {}
    for spec in specs:
        named = Named().add_source(Source([Draft(spec.to_data())]))
        find = on_search_path([*references.searchable(spec.python_path), os.curdir])
        found |= gather(wanted_by([*named.references, *also], named.texts), find)
    return found


def wanted_by(named: Iterable[str], texts: Iterable[str]) -> list[str]:
    """Return the relative paths that these references and arguments may stand for."""
    modules = (file for each in named for file in reading.module_files(each.partition(":")[0]))
    return [*modules, *filter(None, map(reading.data_file, texts))]


def gather(names: Iterable[str], find: Callable[[str], Path | None]) -> Files:
    """Return those of the named files that `find` knows, with all that they import or read."""
    waiting = list(names)
    found: dict[str, Path | None] = {}
    for name in waiting:
        if name in found:
            continue
        path = found[name] = find(name)
        if path and name.endswith(".py"):
            waiting += reading.files_used(path.read_bytes(), name)
    return {name: path for name, path in sorted(found.items()) if path}


def on_search_path(folders: Sequence[str]) -> Callable[[str], Path | None]:
    """Return what finds a file as Python would, once these folders follow its search path."""
    roots = list(dict.fromkeys(Path(each).absolute() for each in [*sys.path, *folders]))
    users = [root for root in roots if not _holds_libraries(root)]

    @functools.cache
    def roots_of(top: str) -> list[Path]:
        if top in sys.stdlib_module_names:
            return []
        for root in roots:
            if is_file(root / top / "__init__.py") or is_file(root / f"{top}.py"):
                return [root] if root in users else []
        return [*users, *_editable_root(top)]

    def find(name: str) -> Path | None:
        places = roots_of(top_module(name)) if name.endswith(".py") else users
        return next(filter(is_file, (root / name for root in places)), None)

    return find


def in_folders(folders: Sequence[str]) -> Callable[[str], Path | None]:
    """Return what finds a file in these folders, unless it would stand in for a library."""

    def find(name: str) -> Path | None:
        found = next(filter(is_file, (Path(folder, name) for folder in folders)), None)
        return None if found and name.endswith(".py") and library_root(name) else found

    return find


def library_root(name: str) -> Path | None:
    """Return the folder of the installed library that a module's file would stand in for."""
    top = top_module(name)
    if top in sys.stdlib_module_names:
        return Path(sysconfig.get_path("stdlib"))
    roots = [Path(each).absolute() for each in sys.path]
    libraries = filter(_holds_libraries, roots)
    return next((root for root in libraries if PathFinder.find_spec(top, [str(root)])), None)


def top_module(name: str) -> str:
    """Return the name of the top-level module that a module's file belongs to."""
    return name.partition("/")[0].removesuffix(".py")


def root_of(name: str, path: Path) -> Path:
    """Return the folder below which a file has this name."""
    return path.parents[name.count("/")]


def digest(path: Path) -> str:
    """Return a file's SHA-256. Windows' line ends count as plain ones."""
    total = hashlib.sha256()
    with path.open("rb") as file:
        while lines := file.readlines(2**20):
            total.update(b"".join(lines).replace(b"\r\n", b"\n"))
    return total.hexdigest()


def digests(files: Mapping[str, Path]) -> Digests:
    """Return the `digest` of each file."""
    return {name: digest(path) for name, path in files.items()}


def is_file(path: Path) -> bool:
    """Return whether there is a file that can be read."""
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 - Path's can raise


def _holds_libraries(root: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(root.parts)
    return is_installed or root.is_relative_to(sysconfig.get_path("stdlib"))


def _editable_root(top: str) -> list[Path]:
    """Return the folder of a package that `pip install -e` has hooked into Python's imports."""
    for finder in sys.meta_path:
        if "editable" in repr(finder).lower() and (found := finder.find_spec(top, None)):
            place = Path(found.origin or "")
            return [place.parents[1] if place.stem == "__init__" else place.parent]
    return []
