"""Importing Melting Pot's substrate modules without its `__init__`, which loads TensorFlow."""

import contextlib
import importlib
import sys
import threading
import types
from collections.abc import Iterator

from envs.errors import EnvSetupError
from envs.meltingpot import install, jit

_private_modules: dict[str, types.ModuleType] = {}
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
def substrate_modules() -> Iterator[None]:
    """Make `import meltingpot.x` load only `x` and what it needs, within the block.

    The modules are taken out of `sys.modules` again afterwards, so that a user's
    `import meltingpot` gets the whole package. After such an import, we share that package.
    """
    with _lock:
        if "meltingpot" in sys.modules:
            yield
            return
        if not _private_modules:
            package = types.ModuleType("meltingpot")
            package.__path__ = [str(install.require_package("meltingpot"))]
            _private_modules["meltingpot"] = package
        sys.modules.update(_private_modules)
        try:
            yield
        finally:
            # A copy, as another thread may be importing.
            for name in [name for name in sys.modules.copy() if name.split(".")[0] == "meltingpot"]:
                _private_modules[name] = sys.modules.pop(name)


def module(name: str) -> types.ModuleType:
    """Import and return `meltingpot.<name>`, as `substrate_modules` does."""
    with substrate_modules():
        return importlib.import_module(f"meltingpot.{name}")
