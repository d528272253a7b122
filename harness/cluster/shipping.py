"""Gathers what a cluster's nodes need: our code, Melting Pot and the user's modules.

They go as folders, which Ray caches by content. It would cache a wheel by its name.
"""

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.paths import IMPORT_ROOT
from harness.rollout.adapters.kind import kind_class
from harness.spec import sources
from harness.spec.blocks.environment import ENV_KINDS
from harness.spec.resolving import Phase

# Ray refuses a larger package.
_MOST_BYTES = 500 * 2**20
_NEVER = shutil.ignore_patterns("__pycache__", "*.pyc", ".*")
_OURS = ("harness", "envs")


def pack(scratch: Path, phases: Sequence[Phase], extras: Iterable[Path] = ()) -> dict[str, Any]:
    """Copy the code and `extras` into `scratch`, and return the `runtime_env` that names them."""
    work = scratch / "work"
    code = scratch / "code"
    work.mkdir()
    for package in _OURS:
        _copy(IMPORT_ROOT / package, code / package)
    _copy(sources.SHIPPED, code / "harness" / "experiments")
    # Without a spec at hand, as when a job resumes a run, any kind of environment may be needed.
    for settings in {type(phase.spec.env) for phase in phases} or ENV_KINDS.values():
        kind_class(settings).ship(code)
    for path in [*_user_modules(phases), *extras]:
        if not path.exists():
            raise InputError(f"{path} does not exist, so it cannot be shipped. Check its name.")
        if _size(path) > _MOST_BYTES:
            raise InputError(f"{path} is too large to ship. Put it in the image or a shared disk.")
        _copy(path, work / path.name)
    (work / "shipped-by-marl-harness").touch()  # Ray takes no empty folder.
    return {"working_dir": str(work), "py_modules": [str(code / name) for name in _OURS]}


def _user_modules(phases: Sequence[Phase]) -> list[Path]:
    """Return the modules that the specs name, and those beside them, which they may import."""
    found: dict[str, Path] = {}
    for spec in (phase.spec for phase in phases):
        named = spec.user_packages()
        folders = [Path(folder) for folder in spec.python_path if Path(folder).is_dir()]
        for path in [path for folder in folders for path in sorted(folder.iterdir())]:
            is_code = path.suffix == ".py" or os.path.exists(path / "__init__.py")  # noqa: PTH110
            if (is_code or path.name in named) and path.stem not in _OURS:
                found.setdefault(path.name, path)
    return list(found.values())


def _copy(source: Path, target: Path) -> None:
    try:
        if source.is_dir():
            shutil.copytree(source, target, ignore=_NEVER, dirs_exist_ok=True)
        else:
            shutil.copyfile(source, target)
    except OSError as error:
        raise InputError(f"Cannot ship {source}: {error}. Mend or move that file.") from None


def _size(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())
