"""Importing Melting Pot's substrate modules without its `__init__`, which loads TensorFlow."""

import contextlib
import importlib
import sys
import threading
import types
from collections.abc import Iterator
from pathlib import Path

from envs.errors import EnvSetupError
from envs.meltingpot import forks, install, jit
from envs.meltingpot.forks import NAME, Package

Modules = dict[str, types.ModuleType]
_LIBRARIES = {"site-packages", "dist-packages"}

# By package: its modules, and the user's that were imported with it and hold parts of it.
_private: dict[Package, Modules] = {}
_users: dict[Package, Modules] = {}
# The package whose block was entered last.
_current: Package | None = None
_lock = threading.RLock()


def import_dmlab2d() -> types.ModuleType:
    """Import and return the engine's module, installing it first if it is missing."""
    if "dmlab2d" in sys.modules:
        return sys.modules["dmlab2d"]
    search_path = str(install.require_package("dmlab2d").parent)
    if search_path not in sys.path:
        sys.path.append(search_path)
    importlib.import_module("numpy")  # Or its libraries would take the engine's place.
    try:
        with jit.room_for_compiled_code():
            return importlib.import_module("dmlab2d")
    except ImportError as error:
        remedy = install.platform_problem() or "Reinstall dmlab2d."
        raise EnvSetupError(f"Melting Pot's engine does not load: {error}. {remedy}") from None


@contextlib.contextmanager
def substrate_modules(package: Package | None = None) -> Iterator[None]:
    """Make `import meltingpot.x` load only `x` and what it needs, within the block.

    They come from `package`, by default the one that Python would import. They are taken out of
    `sys.modules` again afterwards, so that a user's `import meltingpot` gets the whole package.
    After such an import of the same package, we share that.
    """
    package = package or forks.package(None)
    with _lock, _users_modules_of(package):
        if str(package.folder) in getattr(sys.modules.get(NAME), "__path__", ()):
            yield
            return
        if package not in _private:
            top = types.ModuleType(NAME)
            top.__path__ = [str(package.folder)]
            _private[package] = {NAME: top}
        others = forks.take_modules()
        sys.modules.update(_private[package])
        try:
            yield
        finally:
            _private[package] = forks.take_modules()
            sys.modules.update(others)


def module(name: str, package: Package | None = None) -> types.ModuleType:
    """Import and return `meltingpot.<name>`, as `substrate_modules` does."""
    with substrate_modules(package):
        return importlib.import_module(f"{NAME}.{name}")


@contextlib.contextmanager
def _users_modules_of(package: Package) -> Iterator[None]:
    """Put away the configs that were imported with another package, as they build its games.

    Those that are imported within the block belong to this one.
    """
    global _current
    if package != _current:
        for name, each in _users.get(_current, {}).items() if _current else ():
            if sys.modules.get(name) is each:
                del sys.modules[name]
        for name, each in _users.get(package, {}).items():
            sys.modules.setdefault(name, each)
        _current = package
    before = sys.modules.copy()
    try:
        yield
    finally:
        new = {name: each for name, each in sys.modules.copy().items() if name not in before}
        _users.setdefault(package, {}).update({n: m for n, m in new.items() if _is_users(n, m)})


def _is_users(name: str, module: types.ModuleType) -> bool:
    file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    top = name.partition(".")[0]
    is_library = top in sys.stdlib_module_names or top in ("envs", "harness", "dmlab2d", NAME)
    return bool(file.name) and not is_library and not _LIBRARIES & set(file.parts)
