"""Records what a run was made with, for its summary."""

import contextlib
import datetime
import json
import platform
import subprocess
import uuid
from importlib import metadata
from pathlib import Path

from envs.meltingpot import install
from harness.metrics.records import AttemptRecord
from harness.paths import IMPORT_ROOT
from harness.spec.machine import available_cores
from harness.usercode.grants import run_around

# The packages that bear on results or on speed.
_PACKAGES = (
    *("marl-harness", "ray", "torch", "onnxruntime", "numpy", "gymnasium", "pettingzoo"),
    *("dm-meltingpot", "dmlab2d", "numba", "grpcio", "protobuf", "pillow"),
)


def describe_attempt(command: str) -> AttemptRecord:
    """Return the record of an attempt that starts now, without what depends on its phase."""
    return {
        "id": uuid.uuid4().hex,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds"),
        "command": command,
        "commit": _harness_commit(),
        # A repository's settings can make git start a program, and a run's may be anybody's.
        "working_commit": None if run_around(Path.cwd()) else _commit_of(Path.cwd()),
        "packages": _versions(),
        "machine": f"{platform.system()} {platform.machine()}, {available_cores()} cores",
        "env_steps": None,
        "code": None,
        "game": None,
        "changes": None,
        "met": None,
        "partners": None,
        "parent": None,
    }


def _versions() -> dict[str, str]:
    cached = metadata.distributions(path=[str(install.cache_folder() / "metadata")])
    versions = {"python": platform.python_version()}
    versions |= {package.name.replace("_", "-"): package.version for package in cached}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _harness_commit() -> str | None:
    """Return the commit of marl-harness itself, if it is known."""
    if (IMPORT_ROOT / ".git").exists():
        return _commit_of(IMPORT_ROOT)
    with contextlib.suppress(metadata.PackageNotFoundError):
        # pip records the commit of what it installed from a git URL.
        origin = json.loads(
            metadata.distribution("marl-harness").read_text("direct_url.json") or "{}"
        )
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def _commit_of(folder: Path) -> str | None:
    """Return the commit of a folder's repository, with `-dirty` if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
