"""Gathers what a cluster's nodes need: our code, Melting Pot and the user's modules.

They go as folders, which Ray caches by content. It would cache a wheel by its name.
"""

import contextlib
import shutil
import stat
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from envs.digests import files_under
from envs.errors import EnvSetupError
from envs.meltingpot import forks
from envs.references import extend_search_path, searchable
from harness import redaction
from harness.cluster import credentials
from harness.cluster.job_files import files_for
from harness.errors import InputError, refuse
from harness.paths import IMPORT_ROOT
from harness.rollout.adapters.kind import kind_class, kind_of
from harness.spec import sources
from harness.spec.blocks.environment import ENV_KINDS
from harness.spec.model import Spec
from harness.spec.resolving import Phase
from harness.text import printable
from harness.usercode import files
from harness.usercode.files import Files

# Ray refuses a larger package.
_MOST_BYTES = 500 * 2**20
_NEVER = shutil.ignore_patterns("__pycache__", "*.pyc", ".*")
_OURS = ("harness", "envs")


def pack(
    scratch: Path, phases: Sequence[Phase], extras: Iterable[Path] = (), named: Iterable[str] = ()
) -> dict[str, Any]:
    """Copy the code and `extras` into `scratch`, and return the `runtime_env` that names them.

    `named` are the texts of the command, among which may be references to more modules.
    """
    work, code = scratch / "work", scratch / "code"
    work.mkdir()
    for package in _OURS:
        shutil.copytree(IMPORT_ROOT / package, code / package, ignore=_NEVER)
    experiments = files_under(sources.SHIPPED, lambda name: False)
    _copy(_without_credentials(experiments), code / "harness" / "experiments")
    # Without a spec at hand, as when a job resumes a run, any kind of environment may be needed.
    for settings in {type(phase.spec.env) for phase in phases} or ENV_KINDS.values():
        kind_class(settings).ship(code)
    specs = [phase.spec for phase in phases]
    needed = files_for(specs, named)
    refuse([each for n in needed if n.endswith(".py") for each in credentials.in_file(needed[n])])
    roots = [files.root_of(name, path) for name, path in needed.items()]
    levels = [path for spec in specs for path in _level_files(spec)]
    for fork in {spec.env.fork_folder for spec in specs} if specs else [forks.find([Path.cwd()])]:
        if fork:
            _ship_fork(fork, levels, code)
    sent = _under(roots, levels) | needed
    for path in extras:
        sent |= _included(path)
    _copy(_without_credentials(sent), work)
    (work / "shipped-by-marl-harness").touch()  # Ray takes no empty folder.
    return {"working_dir": str(work), "py_modules": [str(code / name) for name in _OURS]}


def _level_files(spec: Spec) -> list[Path]:
    """Return the files of the user's own level. If it does not load here, the job says why."""
    extend_search_path(searchable(spec.python_path))
    with contextlib.suppress(EnvSetupError):
        return list(kind_of(spec.env).level_files().values())
    return []


def _ship_fork(fork: str, levels: Sequence[Path], code: Path) -> None:
    """Copy a fork, with the levels beside it, to where `forks.locate` looks first."""
    try:
        package = forks.package(fork)
    except EnvSetupError:
        return  # It may lie on a disk of the nodes.
    refuse([problem for path in package.files.values() for problem in credentials.in_file(path)])
    target = forks.shipped_folder(fork, code / "envs" / "meltingpot")
    _copy(package.files, target)
    _copy(_under([package.root], levels), target.parent)


def _under(roots: Sequence[Path], paths: Sequence[Path]) -> Files:
    """Return those paths that lie in any of the roots, by their names there."""
    pairs = ((root, path) for root in roots for path in paths if path.is_relative_to(root))
    return {path.relative_to(root).as_posix(): path for root, path in pairs}


def _included(path: Path) -> Files:
    if not path.exists():
        raise InputError(f"{path} does not exist, so it cannot be shipped. Check its name.")
    if not path.is_dir():
        refuse(list(credentials.in_file(path)))
        return {path.name: path}
    inner = files_under(path, lambda name: name.endswith(".pyc"))
    return {f"{path.name}/{name}": file for name, file in inner.items()}


def _without_credentials(found: Files) -> Files:
    """Return the files that may be sent, and name the others."""
    kept_back = [name for name, path in found.items() if redaction.is_credential_file(path)]
    if kept_back:
        print(
            f"Warning: not sent, as they hold credentials: {printable(', '.join(kept_back))}. "
            "If the run needs them, give them to the nodes and read them from there.",
            file=sys.stderr,
        )
    return {name: path for name, path in found.items() if name not in kept_back}


def _copy(found: Files, folder: Path) -> None:
    sizes = {path: path.stat().st_size for path in found.values()}
    if sum(sizes.values()) > _MOST_BYTES:
        raise InputError(
            f"The files are too large to ship, above all {max(sizes, key=sizes.__getitem__)}. "
            "Put such data in the image or on a shared disk."
        )
    for name, path in found.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
            (folder / name).chmod(path.stat().st_mode & 0o777 | stat.S_IWUSR)
        except OSError as error:
            raise InputError(f"Cannot ship {path}: {error}. Mend or move that file.") from None
