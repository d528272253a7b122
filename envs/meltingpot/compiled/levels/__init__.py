"""The rules of each compiled level, in a module that has the name of its folder in Melting Pot."""

import importlib
import pkgutil

from envs.meltingpot.compiled.component import Level
from envs.meltingpot.compiled.config import NotCompilableError


def find(name: str) -> Level:
    """Return the `LEVEL` of this module, or raise `NotCompilableError` if there is none."""
    if name not in {module.name for module in pkgutil.iter_modules(__path__)}:
        raise NotCompilableError(f"its level, {name}, is not compiled")
    level: Level = importlib.import_module(f"{__name__}.{name}").LEVEL
    return level
