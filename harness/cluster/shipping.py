"""Gathers what a cluster's nodes need: our code, Melting Pot, the user's modules and their data.

Code goes as folders, which Ray caches by content. It would cache a wheel by its name.
"""

import bisect
import contextlib
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from envs.digests import files_under
from envs.errors import EnvSetupError
from envs.meltingpot import forks
from envs.meltingpot.bots.assets import model_files
from envs.references import extend_search_path, searchable
from envs.unity.builds import linux_build_files
from harness import redaction
from harness.cluster import credentials, parcels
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
from harness.usercode.naming import Named

_NEVER = shutil.ignore_patterns("__pycache__", "*.pyc", ".*")
_OURS = ("harness", "envs")
# Unity's own runtime, whose settings have names that look like those of keys.
_MONO = "/MonoBleedingEdge/"


def pack(
    scratch: Path,
    phases: Sequence[Phase],
    extras: Iterable[Path] = (),
    named: Iterable[str] = (),
    results: Path | None = None,
    bots: str | None = None,
) -> dict[str, Any]:
    """Copy the code and `extras` into `scratch`, and return the `runtime_env` that names them.

    `named` are the texts of the command, among which may be references to more modules.
    Large files go through the folder of `results`, if that is in object storage. `bots` is a folder
    of them that no spec names.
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
    large = parcels.Parcels(scratch, results)
    try:
        _copy(_beside_parcels(_without_credentials(sent), large), work)
        for place, found, main in _data_of(phases, bots):
            if found and not large.add_place(place, _without_credentials(found), main):
                print(
                    f"Warning: {printable(place)} is too large for Ray to send, so the nodes must "
                    f"have it at that path. {parcels.REMEDY}",
                    file=sys.stderr,
                )
    except OSError as error:
        raise InputError(f"Cannot ship a file: {error}. Mend or move it.") from None
    large.write_listing(work)
    packages = [str(code / name) for name in _OURS]
    return {"working_dir": str(work), "py_modules": [*packages, *large.packages]}


def _beside_parcels(found: Files, large: parcels.Parcels) -> Files:
    """Return what fits the working directory's package, and send the largest files as a parcel."""
    names = sorted(found, key=lambda name: (not name.endswith(".py"), found[name].stat().st_size))
    # Modules and small files stay, as Ray may need them to set the job up.
    count = bisect.bisect(
        range(1, len(names) + 1),
        False,
        key=lambda count: not parcels.fits_a_package({n: found[n] for n in names[:count]}),
    )
    if names[count:] and not large.add({name: found[name] for name in names[count:]}):
        raise InputError(
            f"The files are too large for Ray to send, above all {found[names[-1]]}. "
            f"{parcels.REMEDY} Or put it in the image or on a shared disk."
        )
    return {name: found[name] for name in names[:count]}


def _data_of(phases: Sequence[Phase], bots: str | None) -> Iterator[tuple[str, Files, str]]:
    """Yield each path of a build, bots or demonstrations, with its files here and its main file.

    A stored spec can name any path, so only files of those kinds count.
    """
    paths = Named().add_source(sources.Source([phase.draft for phase in phases])).paths
    for key, place in dict.fromkeys([*paths, *([("bots", bots)] if bots else [])]):
        if key == "path":
            yield place, (build := linux_build_files(place)), next(iter(build), "")
        elif key == "bots":
            yield place, model_files(place), ""
    blocks = [block for phase in phases for block in phase.spec.blocks("algorithm").values()]
    for place in dict.fromkeys(path for block in blocks for path in block.demonstrations.values()):
        from harness.data.demonstrations import files_at  # It loads torch.

        with contextlib.suppress(InputError):  # They may lie on a disk of the nodes.
            yield place, {file.name: file for file in files_at(place)}, ""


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
    kept_back = [
        name
        for name, path in found.items()
        if _MONO not in name and redaction.is_credential_file(path)
    ]
    if kept_back:
        print(
            f"Warning: not sent, as they hold credentials: {printable(', '.join(kept_back))}. "
            "If the run needs them, give them to the nodes and read them from there.",
            file=sys.stderr,
        )
    return {name: path for name, path in found.items() if name not in kept_back}


def _copy(found: Files, folder: Path) -> None:
    for name, path in found.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
            (folder / name).chmod(path.stat().st_mode & 0o777 | stat.S_IWUSR)
        except OSError as error:
            raise InputError(f"Cannot ship {path}: {error}. Mend or move that file.") from None
