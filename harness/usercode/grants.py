"""Which of the things that a run names need the user's trust, and which are the user's own."""

import contextlib
import datetime
import functools
import os
import sys
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path

from envs import references
from envs.errors import EnvSetupError
from envs.meltingpot import forks
from envs.unity.builds import build_identity
from harness.errors import InputError
from harness.paths import IMPORT_ROOT
from harness.spec import sources
from harness.store import run_folder
from harness.store.run_folder import RunFolder
from harness.usercode import copies, files, reading, trust
from harness.usercode.files import Files
from harness.usercode.naming import Named
from harness.usercode.trust import Grant

# With any arguments, the classes and functions that these modules define only compute. Much else
# of ours imports a module or starts a program that its arguments name.
_HARMLESS_MODULES = ("envs.probes", "harness.recipes.", "harness.algorithms.")
_METHODS = {f"harness.methods:{n}" for n in ("Ppo", "Mappo", "Poca", "Sac", "Dqn", "Vdn", "Qmix")}
# This one too, unless it is given a module or a fork.
_MELTING_POT = ("envs.meltingpot:MeltingPotEnv", "envs.meltingpot.env:MeltingPotEnv")
# The most seconds between the writing of a run's spec and the start of that attempt, and between
# that and the copying of its code.
_TO_START, _TO_COPY = 5.0, 60.0


def missing(named: Named, played: Files, asked_for: Collection[str]) -> dict[Grant, str]:
    """Return what would run and is not trusted, each with a line that says what it is.

    `asked_for` names those of the `played` files that the user has chosen.
    """
    needed = _of_names(named, played)
    for name, path in played.items():
        root = files.root_of(name, path)
        is_code = name.endswith((".py", ".lua")) or run_around(root)
        if is_code and not (name in asked_for or is_own(root) or _is_shipped(name, path)):
            needed["file", name, files.digest(path)] = f"the file {path}"
    needed |= dict(_of_paths(named))
    return {grant: line for grant, line in needed.items() if not trust.allows(grant)}


def remember_content(named: Named, played: Files) -> None:
    """Trust these names and files wherever they turn up, as they are about to run."""
    contents = (("file", name, digest) for name, digest in copies.identity(played).items())
    trust.remember([*_of_names(named, played), *_of_arguments(named, played), *contents])


def remember_places(named: Named, found: Files) -> None:
    """Trust whatever lies at the paths that the user has given, as users edit their own files."""
    roots = {files.root_of(name, path) for name, path in found.items()}
    paths: list[str | Path] = [*named.folders, *(path for _, path in named.paths), *roots]
    contents = [("own fork", _digest_of(key, path)) for key, path in named.paths if key == "fork"]
    trust.remember([*map(trust.place, paths), *contents])


def is_ours(reference: str) -> bool:
    """Return whether a reference is to code of ours that can do no harm with any arguments."""
    module, _, name = reference.partition(":")
    if module == _HARMLESS_MODULES[0] or module.startswith(_HARMLESS_MODULES[1:]):
        return name in _defined_in(IMPORT_ROOT / f"{module.replace('.', '/')}.py")
    return reference in _METHODS


def is_own(folder: str | Path) -> bool:
    """Return whether the user keeps code in this folder. No folder of a run counts."""
    return trust.allows(trust.place(folder)) and run_around(Path(folder)) is None


def run_around(path: Path) -> RunFolder | None:
    """Return the innermost run whose folder is or holds this path."""
    place = Path(os.path.realpath(path))
    runs = map(RunFolder, [place, *place.parents])
    return next((run for run in runs if run.exists() or _has_weights(run)), None)


def remember_if_made_here(run: RunFolder) -> None:
    """Trust a run that has no record of its code, if the file system shows that it is the user's.

    Nobody can set the time at which a file last changed on a disk. If that of `spec.yaml` lies
    just before the start of an attempt, the file was written here by that attempt, as any copy is
    younger. Its modules must also still be where it found them.
    """
    proofs = ((each, _written_by_attempt(each)) for each in (run, RunFolder(run.path.parent)))
    proven, written = next((proof for proof in proofs if proof[1]), (run, None))
    if written is None or copies.recorded(run) is not None:
        return
    with contextlib.suppress(InputError):
        named = Named().add_source(sources.read(proven.path / run_folder.SPEC))
        wanted = files.wanted_by(named.references, named.texts)
        folders = [each for each in named.folders if run_around(Path(each)) is None]
        found = files.gather(wanted, files.in_folders(folders))
        kept = files.gather(wanted, lambda name: copies.newest(run, name))
        if kept.keys() & wanted <= found.keys():
            remember_places(named, found)
            old = {n: path for n, path in kept.items() if path.stat().st_ctime < written + _TO_COPY}
            remember_content(named, old)


def _written_by_attempt(run: RunFolder) -> float | None:
    """Return when an attempt of this user wrote the run's spec on this disk, if one did."""
    with contextlib.suppress(OSError, LookupError, TypeError, ValueError):
        spec, summary = (
            (run.path / name).lstat() for name in (run_folder.SPEC, run_folder.SUMMARY)
        )
        # On Windows, that time is the file's birth, which an archive can set.
        if os.name == "nt" or spec.st_uid != os.getuid() or abs(spec.st_ctime - spec.st_mtime) > 2:
            return None
        attempts = run.summary()["attempts"]
        for attempt in [*attempts[:1], *attempts[-3:]]:  # A long list could cover any time.
            started = datetime.datetime.fromisoformat(attempt["started"]).timestamp()
            if spec.st_ctime <= started <= min(spec.st_ctime + _TO_START, summary.st_ctime):
                return spec.st_ctime
    return None


def _of_names(named: Named, played: Files) -> dict[Grant, str]:
    needed: dict[Grant, str] = {
        ("call", reference): f"{reference}, named in {key}"
        for reference, key in named.references.items()
        if not _is_harmless(reference, named, played)
    }
    if needed or named.has_program:
        needed |= _of_arguments(named, played)
    for name in named.variables:
        needed["variable", name] = f"code that reads the environment variable {name}"
    return needed


def _of_arguments(named: Named, played: Files) -> dict[Grant, str]:
    """Return the grants for arguments, which can make a library load or start anything."""
    return {
        ("argument", key, text): f"with the argument {'='.join(filter(None, [key, text]))}"
        for owner, key, text in named.arguments
        if (key or text) and not _is_harmless(owner, named, played)
    }


def _of_paths(named: Named) -> Iterator[tuple[Grant, str]]:
    """Yield the programs, forks and models that are not the user's own, by their content."""
    # Resolving a spec also takes up a fork that lies in one of its folders.
    beside = filter(forks.locate, [*named.folders, *named.homes] if named.has_game else [])
    for key, path in [*named.paths, *(("fork", folder) for folder in beside)]:
        if trust.allows(trust.place(path)):
            continue
        if key == "path":
            yield ("program", _digest_of(key, path)), f"the program {path}"
        elif key == "fork" and not _is_users_fork(path, named):
            yield (
                ("fork", _digest_of(key, path)),
                f"the Python and Lua of the Melting Pot in {path}",
            )
        elif key == "bots" and os.path.isdir(path) and find_spec("tensorflow"):  # noqa: PTH112
            # Only TensorFlow plays a model that is no known network, and to it that is a program.
            yield ("models", path), f"the TensorFlow models in {path}"


def _is_users_fork(path: str, named: Named) -> bool:
    """Return whether a fork is at hand by the user's doing: installed, or where the user works."""
    if Path(path) != Path.cwd():
        return path in sys.path and path not in references.added_folders()
    is_asked_by_run = named.states_fork or path in named.folders
    has_moved = trust.allows(("own fork", _digest_of("fork", path)))
    return run_around(Path(path)) is None and (has_moved or not is_asked_by_run)


def _digest_of(key: str, path: str) -> str:
    try:
        return build_identity(path)["digest"] if key == "path" else forks.package(path).digest
    except (EnvSetupError, OSError, ValueError):
        return path  # It may be only on a cluster's nodes.


def _is_harmless(reference: str, named: Named, played: Files) -> bool:
    module, _, name = reference.partition(":")
    if reference in _MELTING_POT:
        return not any({"config", "fork"} & set(key.split(".")) for _, key, _ in named.arguments)
    file = f"{module.replace('.', '/')}.py"
    if file in played and f"{module}/__init__.py" not in played and _is_shipped(file, played[file]):
        return name in _defined_in(sources.SHIPPED / file)
    return is_ours(reference)


def _is_shipped(name: str, path: Path) -> bool:
    """Return whether a file is a module of one of our experiments, unchanged."""
    ours = sources.SHIPPED / name
    return files.is_file(ours) and files.digest(ours) == files.digest(path)


@functools.cache
def _defined_in(file: Path) -> set[str]:
    return reading.defined_names(file.read_bytes()) if files.is_file(file) else set()


def _has_weights(run: RunFolder) -> bool:
    return run.storage.exists(run_folder.SPEC) and bool(run.policy_names())
