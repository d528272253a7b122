"""Importing the user's code, which a spec names as `module:name`."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from envs.errors import EnvSetupError, describe_exception, suggest

# What the name of a folder begins with that holds only a stored run's own modules.
SERVED_PREFIX = "harness-served-"

_added: list[str] = []
_restrictions: list[Callable[[str], bool]] = []


def extend_search_path(folders: Iterable[str]) -> None:
    """Make the user's modules importable. They come last, so that they cannot hide a library.

    A stored run's own come first, as they must hide the user's edits and have no library's name.
    """
    for folder in searchable(folders):
        if Path(folder).name.startswith(SERVED_PREFIX):
            sys.path[:] = [folder, *(each for each in sys.path if each != folder)]
        elif folder in sys.path:
            continue
        else:
            sys.path.append(folder)
        _added.append(folder)


def reset_search_path() -> None:
    """Remove the added folders, whose modules would hide those of the same name in later ones."""
    while _added:
        with contextlib.suppress(ValueError):
            sys.path.remove(_added.pop())


def added_folders() -> list[str]:
    """Return the folders that `extend_search_path` has added."""
    return list(_added)


def searchable(folders: Iterable[str]) -> list[str]:
    """Return those of the folders that may go on the search path."""
    return [each for each in folders if all(allows(each) for allows in _restrictions)]


@contextlib.contextmanager
def restricted(allows: Callable[[str], bool]) -> Iterator[None]:
    """Within the block, add no folder to the search path that this function does not allow."""
    _restrictions.append(allows)
    try:
        yield
    finally:
        _restrictions.remove(allows)


def resolve(reference: str) -> Any:
    """Import and return the object that `module:name` refers to, or raise `EnvSetupError`."""
    module_name, _, name = reference.partition(":")
    if not module_name or not name:
        raise EnvSetupError(f"'{reference}' must have the form module:name, like my_game:make_env.")
    _refuse_standard(reference, module_name)
    try:
        if module_name not in sys.modules:
            importlib.invalidate_caches()
        module = importlib.import_module(module_name)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module_name}.".startswith(f"{missing}."):
            remedy = (
                "The name `envs` belongs to marl-harness, so rename a package of your own."
                if module_name.startswith("envs.")
                else "Install it, put it beside the spec or in the working directory, "
                "or list its folder under python_path."
            )
            raise EnvSetupError(f"Cannot find the module of '{reference}'. {remedy}") from None
        raise EnvSetupError(
            f"Importing {module_name} failed with {describe_exception(error)}. "
            f"`python -c 'import {module_name}'` shows the whole traceback."
        ) from error
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [member for member in vars(module) if not member.startswith("_")]
        raise EnvSetupError(f"{module_name} has no '{name}'. {suggest(name, public)}") from None
    # A module's attributes include all that it has imported.
    origin = found.func if isinstance(found, functools.partial) else found
    if callable(origin):
        owner = getattr(origin, "__module__", None) or type(origin).__module__
        _refuse_standard(reference, str(owner))
    return found


def _refuse_standard(reference: str, module: str) -> None:
    """Refuse Python's own modules, with which a shared spec could delete files or run programs."""
    if module.partition(".")[0] in sys.stdlib_module_names:
        raise EnvSetupError(
            f"'{reference}' is part of Python's standard library, which a spec may not call. "
            "Name your own code, in a module whose name is not one of Python's."
        )
