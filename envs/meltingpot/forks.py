"""Which copy of Melting Pot a game is played from: the installed one, or a user's fork.

A fork is named by the folder that holds its `meltingpot` package.
"""

import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from envs.digests import GameIdentity, files_under, source_digest
from envs.errors import EnvSetupError
from envs.meltingpot import install

NAME = "meltingpot"
# Digests of dm-meltingpot 2.4.1: of all its games, and of the rules that the compiled engine and
# `lua/quick_*.lua` stand in for.
_STOCK = "1ca45bc4a74368062835d390825697bce86032a7b62980a7610563f0243465a8"
_STOCK_RULES = "0100b6078cfe49505d26c12ebbeb94a276cdbb4662ab406005352980eb4e6134"
# The Python that Melting Pot puts around a game, which our games do without.
_WRAPPERS = (
    *("substrate.py", "utils/substrates/substrate.py", "utils/substrates/substrate_factory.py"),
    *(f"utils/substrates/wrappers/{name}.py" for name in ("base", "observables")),
    *(
        f"utils/substrates/wrappers/{name}_wrapper.py"
        for name in ("collective_reward", "discrete_action", "multiplayer", "observables", "reset")
    ),
)
# How their digest begins in 2.4.1, and in each state of DeepMind's repository since 2.2.
_PUBLISHED_WRAPPERS = (
    *("6c4e22952229ad1d", "5294e301fcc84f08", "19b97bc89b8e4291", "6ce64754eb26b3f4"),
    *("b0c8acfe562031bd", "a15ade966e35fd09", "73587efccca24e7e", "cca8150240bcb449"),
    *("1ba55ebfa0316f4e", "2ee244c9644e68df"),
)
_RULES = ("lua/", "utils/substrates/builder.py", "utils/substrates/game_object_utils.py")
# A job's working directory has one name on all nodes, but may lie in different places.
_RAY_PACKAGE = "_ray_pkg_"
_NOT_THE_GAME = ("assets", "human_players", "testing")


@dataclass(frozen=True)
class Package:
    """A `meltingpot` package as it was at one time. After an edit, it is another one."""

    folder: Path
    # Each file's name, size and time.
    stamps: tuple[tuple[str, int, int], ...]

    @property
    def root(self) -> Path:
        """The folder that holds it, from which the names of levels start."""
        return self.folder.parent

    @property
    def files(self) -> dict[str, Path]:
        """The files that make its games, by their names within it."""
        return {name: self.folder / name for name, _, _ in self.stamps}

    @functools.cached_property
    def digest(self) -> str:
        """A digest of its files, wherever they lie."""
        return source_digest(self.files)

    @property
    def is_stock(self) -> bool:
        """Whether it is as DeepMind published it."""
        return self.digest == _STOCK

    @property
    def identity(self) -> GameIdentity | None:
        """Its name and digest, or None if it is as published."""
        return None if self.is_stock else {"name": self.root.name, "digest": self.digest}

    @functools.cached_property
    def has_stock_rules(self) -> bool:
        """Whether at most its configs are edited. Our stand-ins would undo any other edit."""
        return self._digest_of(_RULES) == _STOCK_RULES

    @functools.cached_property
    def has_stock_wrappers(self) -> bool:
        """Whether the Python around its games is as DeepMind published it at some time."""
        return self._digest_of(_WRAPPERS).startswith(_PUBLISHED_WRAPPERS)

    def _digest_of(self, parts: tuple[str, ...]) -> str:
        return source_digest({n: path for n, path in self.files.items() if n.startswith(parts)})


def package(fork: str | os.PathLike[str] | None) -> Package:
    """Return a fork's package, or with None the one that Python would import."""
    folder = install.require_package(NAME) if fork is None else locate(fork)
    if folder is None:
        raise EnvSetupError(
            f"There is no fork of Melting Pot in {fork}. Set env.fork to the folder that holds "
            "its `meltingpot` package."
        )
    return _package_in(folder)


def published() -> Package:
    """Return Melting Pot as DeepMind published it, installing it if this machine has only forks."""
    return find_published() or _package_in(install.install_into_cache(NAME))


def find_published() -> Package | None:
    """Return what `published` does, if that needs no installation."""
    complete = (folder for folder in install.find_packages(NAME) if _is_complete(folder))
    return next((each for each in map(_package_in, complete) if each.is_stock), None)


def edited_installation() -> str | None:
    """Return the fork that Python imports by itself, as after `pip install -e`, if there is one."""
    folder = next((each for each in install.find_packages(NAME) if each != _Default.folder), None)
    if folder is None or (_is_complete(folder) and _package_in(folder).is_stock):
        return None
    return str(folder.parent)


def locate(fork: str | os.PathLike[str]) -> Path | None:
    """Return the folder of a fork's package, if it has one. On a cluster, that is a copy."""
    given = Path(fork).absolute()
    if given.name.startswith(_RAY_PACKAGE) and given.name == Path.cwd().name:
        given = Path.cwd()
    for folder in (shipped_folder(fork), given / NAME, given):
        marks = (folder / "__init__.py", folder / "lua")
        if folder.name == NAME and any(map(os.path.exists, marks)):
            return folder
    return None


def find(folders: Iterable[str | os.PathLike[str]]) -> str | None:
    """Return the first of these folders that holds a fork."""
    return next((os.fspath(folder) for folder in folders if locate(folder)), None)


def make_default(fork: str | None) -> None:
    """Make a fork the Melting Pot of code that names none, such as `import meltingpot`."""
    folder = package(fork).folder if fork else None
    if folder != _Default.folder:
        _Default.folder = folder
        take_modules()
    if folder and _Default not in sys.meta_path:
        sys.meta_path.insert(0, _Default)


def take_modules() -> dict[str, types.ModuleType]:
    """Remove Melting Pot's modules from `sys.modules`, and return them."""
    # A copy, as another thread may be importing.
    names = [name for name in sys.modules.copy() if name.partition(".")[0] == NAME]
    return {name: sys.modules.pop(name) for name in names}


def shipped_folder(fork: str | os.PathLike[str], ours: Path = Path(__file__).parent) -> Path:
    """Return the folder, within a copy of our package, that carries a fork to a cluster."""
    return ours / "shipped" / hashlib.sha256(os.fsencode(fork)).hexdigest()[:16] / NAME


class _Default:
    """The finder of modules that `make_default` installs."""

    folder: Path | None = None

    @classmethod
    def find_spec(cls, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != NAME or cls.folder is None:
            return None
        return PathFinder.find_spec(name, [str(cls.folder.parent)])


def _is_complete(folder: Path) -> bool:
    return (folder / "configs" / "substrates").is_dir()


def _package_in(folder: Path) -> Package:
    if not _is_complete(folder):
        problem = "has no configs/substrates, so it is incomplete. Restore that"
        if (folder / "python").is_dir():
            problem = (
                "has the older layout with meltingpot/python, of the versions before 2.2. Copy its "
                "configs and levels out of it, drop `.python` from their imports, and name the "
                "config in env.config"
            )
        raise EnvSetupError(
            f"The Melting Pot in {folder} {problem}. To play the installed version, work in "
            "another folder."
        )
    files = sorted(files_under(folder, _is_left_out).items())
    stats = [(name, path.stat()) for name, path in files]
    return _package(folder, tuple((name, s.st_size, s.st_mtime_ns) for name, s in stats))


def _is_left_out(name: str) -> bool:
    return name in _NOT_THE_GAME or name.endswith(("_test.py", "_test.lua", ".md", ".pyc", "~"))


_package = functools.lru_cache(maxsize=16)(Package)
