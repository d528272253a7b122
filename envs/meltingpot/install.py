"""Finding Melting Pot, or installing its substrates and engine into the user's cache."""

import importlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from envs.cache import cache_root, holding
from envs.errors import EnvSetupError
from envs.references import added_folders

VERSION = "2.4.1"
_PACKAGE = Path(__file__).parent
# A file of requirements for each of the two packages.
PINNED = _PACKAGE / "pinned"
_TITLES = {
    "meltingpot": f"Melting Pot {VERSION} (no TensorFlow, no bots)",
    "dmlab2d": "Melting Pot's Lua engine",
}
ASSET_ARCHIVE = "meltingpot-assets-2.3.0.tar.gz"
_INSTALL_TIMEOUT_SECONDS = 900


def cache_folder() -> Path:
    """Return the folder of the cached installation for this Python and platform."""
    tag = f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
    return cache_root() / f"meltingpot-{VERSION}-{tag}"


def shipped_folder(name: str, package: Path = _PACKAGE) -> Path:
    """Return the folder, within a copy of this package, that carries `name` to a cluster.

    The engine fits only one platform, so its folder is named after that.
    """
    return package / "shipped" / (cache_folder().name if name == "dmlab2d" else "any")


def find_packages(name: str) -> Iterator[Path]:
    """Yield each folder of `meltingpot` or `dmlab2d`: installed, shipped and cached ones.

    The folders of a run's `python_path` are passed over, as they are only that run's.
    """
    on_path = [[folder] for folder in sys.path if folder not in added_folders()]
    # The finder of paths alone misses editable installs, and `find_spec` trusts `sys.modules`.
    for finder in sys.meta_path:
        for path in on_path if finder is PathFinder else [None]:
            yield from _folder_of(finder.find_spec(name, path))
    for copy in (shipped_folder(name), cache_folder() / name):
        yield from _folder_of(PathFinder.find_spec(name, [str(copy)]))


def find_package(name: str) -> Path | None:
    """Return the first of `find_packages`, which Python would import, or None."""
    return next(find_packages(name), None)


def require_package(name: str) -> Path:
    """Return the folder that `find_package` does, installing the package if it is missing."""
    return find_package(name) or install_into_cache(name)


def install_into_cache(name: str) -> Path:
    """Install the published `meltingpot` or `dmlab2d` into the cache, and return its folder."""
    if name == "dmlab2d" and (problem := platform_problem()):
        raise EnvSetupError(
            f"Melting Pot's Lua engine cannot run on this platform: {problem} The substrates in "
            "envs.meltingpot.COMPILED_SUBSTRATES run without it."
        )
    _install_once(name)
    importlib.invalidate_caches()
    if not (found := cache_folder() / name / name).is_dir():
        raise EnvSetupError(
            f"{name} is missing from {cache_folder()}. Delete that folder and retry."
        )
    return found


def platform_problem() -> str | None:
    """Return why dmlab2d 1.0.2 has no build for this machine, or None if it has one."""
    system, machine = platform.system(), platform.machine()
    if system not in ("Linux", "Darwin"):
        return f"{system} is not supported. On Windows, use WSL 2 with Ubuntu 22.04 or newer."
    if machine not in ("x86_64", "aarch64", "arm64"):
        return f"{machine} processors are not supported. Use an x86-64 or 64-bit Arm machine."
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 15):
        return f"Python {platform.python_version()} is not supported. Use CPython 3.11 to 3.14."
    if system == "Darwin":
        release = platform.mac_ver()[0]
        if _numbers(release) < (15,):
            return f"macOS {release} is not supported. It needs macOS 15 or newer."
        return None
    library, release = platform.libc_ver()
    if library != "glibc" or _numbers(release) < (2, 35):
        return (
            f"Linux with {f'{library} {release}'.strip() or 'this C library'} is not supported. "
            "It needs glibc 2.35, as in Ubuntu 22.04 or Debian 12; a container of either will do."
        )
    return None


def pip_install_without_bots(
    arguments: list[str], action: str = "install"
) -> subprocess.CompletedProcess[str]:
    """Run `pip install`, or another action, so that Melting Pot's build downloads no bots.

    The build takes an asset archive that it finds in the temporary folder, so it gets an empty
    one. Nothing is cached, or a later install that wants the bots would get this build.
    """
    with tempfile.TemporaryDirectory() as scratch:
        assets = Path(scratch, "assets")
        assets.mkdir()
        with tarfile.open(Path(scratch, ASSET_ARCHIVE), "w:gz") as archive:
            archive.add(assets, "assets")
        return subprocess.run(
            [
                sys.executable,
                "-P",
                "-m",
                "pip",
                action,
                "--no-cache-dir",
                "--no-deps",
                *arguments,
            ],
            env={**os.environ, "TMPDIR": scratch, "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_INSTALL_TIMEOUT_SECONDS,
        )


def _folder_of(spec: ModuleSpec | None) -> Iterator[Path]:
    if spec is not None and spec.origin and spec.submodule_search_locations:
        yield Path(spec.origin).parent


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(int(part) for part in release.split(".") if part.isdigit())


def _install_once(name: str) -> None:
    """Install one of the two packages, into a search path of its own under `cache_folder`."""
    target = cache_folder() / name
    if os.environ.get("HARNESS_NO_INSTALL", "").lower() not in ("", "0", "false", "no"):
        raise EnvSetupError(
            "Melting Pot is not installed, and HARNESS_NO_INSTALL forbids installing it. "
            f"Unset that variable, or run: pip install dm-meltingpot=={VERSION}"
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with holding(Path(f"{target.parent}.lock"), "installing Melting Pot", 1200):
            if not target.exists():
                _install(name, target)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EnvSetupError(
            f"Could not install Melting Pot into {target}: {error}. "
            "Check the network, or set HARNESS_CACHE_DIR to a folder that you can write to."
        ) from None


def _install(name: str, target: Path) -> None:
    print(
        f"Installing {_TITLES[name]} into {target}. HARNESS_NO_INSTALL=1 turns this off.",
        file=sys.stderr,
        flush=True,
    )
    # The folder gets its name only when it is complete, so a killed install is never used.
    partial = Path(f"{target}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        download = partial / "download"
        pinned = PINNED / f"{name}.txt"
        done = pip_install_without_bots(
            ["--require-hashes", "--no-user", "--target", str(download), "-r", str(pinned)]
        )
        if done.returncode != 0:
            tail = "\n".join(f"  {line}" for line in done.stderr.strip().splitlines()[-8:])
            raise EnvSetupError(
                f"Could not install Melting Pot. pip said:\n{tail}\n"
                "Check that pip reaches a package index, or copy the folder "
                f"{target} from a machine that does."
            )
        (partial / name).mkdir()
        (download / name).rename(partial / name / name)
        shutil.copytree(download, target.parent / "metadata", dirs_exist_ok=True)
        (partial / name).rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
