"""Makes a job of a command: its entrypoint, its files and its variables."""

import dataclasses
import os
import shlex
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.cluster import credentials, shipping
from harness.cluster.connection import STOP_WAIT
from harness.errors import InputError, refuse
from harness.paths import PACKAGE_ROOT
from harness.spec import resolving, yaml_text
from harness.spec.resolving import Phase
from harness.spec.section import is_reference
from harness.spec.sources import Source
from harness.usercode import trust

# The name of `commands/job_entry.py` in the job's working directory.
ENTRY_FILE = "marl_harness_job.py"
# A stopped job has so long for a last checkpoint, W&B and the upload. Ray's default is 3 seconds.
_STOP_SECONDS = 180
# Anyone who can list the jobs can read their variables, so only these go along.
_FORWARDED = ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_MODE")


@dataclasses.dataclass(frozen=True)
class JobBundle:
    """A command that is to run on a cluster, with all that must be shipped for it."""

    command: str
    arguments: list[str]
    # What the job's id begins with.
    name: str
    # The specs whose modules are shipped.
    phases: Sequence[Phase] = ()
    # More files, by their name in the job's working directory.
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    # The folder of the results, and a folder of bots that only the arguments name.
    results: Path | None = None
    bots: str | None = None


def spec_file(source: Source) -> bytes:
    """Return the spec that a job trains.

    Its paths are absolute, as on a shared disk. It has no `python_path`, as those modules are
    shipped.
    """
    drafts = resolving.applied(source, [])
    for draft in drafts:
        draft.data.pop("python_path", None)
    refuse([problem for draft in drafts for problem in credentials.in_spec(draft)])
    return Source(drafts).to_yaml().encode()


def pack(
    bundle: JobBundle, scratch: Path, extras: Sequence[str], runtime_env: str | None, python: str
) -> dict[str, Any]:
    """Write the job's files under `scratch`, and return the arguments of Ray's `submit_job`.

    `extras` are the paths of `--include`, and `runtime_env` is the file of `--runtime-env`.
    """
    users = _read_runtime_env(runtime_env) if runtime_env else {}
    refuse(list(credentials.in_command([python, *bundle.arguments])))
    named = [word.rpartition("=")[2] for word in bundle.arguments]
    included = [Path(each).resolve() for each in extras]
    shipped = shipping.pack(
        scratch, bundle.phases, included, filter(is_reference, named), bundle.results, bundle.bots
    )
    # The job trusts what its submitter does, on whichever node it starts.
    for name, content in {**bundle.files, trust.FILE: trust.for_job()}.items():
        Path(shipped["working_dir"], name).write_bytes(content)
    entry = Path(shipped["working_dir"], ENTRY_FILE)
    shutil.copyfile(PACKAGE_ROOT / "commands" / "job_entry.py", entry)
    variables = {name: os.environ[name] for name in _FORWARDED if name in os.environ}
    variables |= {STOP_WAIT: str(_STOP_SECONDS), trust.FOLDER_VARIABLE: os.curdir}
    variables |= {**bundle.variables, **users.get("env_vars", {})}
    plain = "".join(sign if sign.isascii() and sign.isalnum() else "_" for sign in bundle.name)
    # With `exec`, the job's exit status and its signals are the command's, and not a shell's.
    command = ["exec", python, entry.name, bundle.command, *bundle.arguments]
    return {
        "submission_id": f"{plain[:40]}-{uuid.uuid4().hex[:8]}",
        "entrypoint": shlex.join(command),
        "runtime_env": {**users, **shipped, "env_vars": variables},
    }


def _read_runtime_env(file: str) -> dict[str, Any]:
    """Return the user's runtime environment. Refuse secrets, and the keys that `pack` fills."""
    document = yaml_text.read_file(Path(file))
    if document.problems:
        raise InputError(document.problems[0])
    data = document.data
    if not isinstance(data, dict) or not isinstance(data.get("env_vars") or {}, dict):
        raise InputError(f"{file} must be a mapping of Ray's keys, such as pip and env_vars.")
    if reserved := sorted(data.keys() & {"working_dir", "py_modules"}):
        raise InputError(
            f"{file} sets {reserved[0]}, which submit fills. Ship files with --include."
        )
    given = (data.get("env_vars") or {}).items()
    variables = {str(name): "" if value is None else str(value) for name, value in given}
    refuse(list(credentials.in_runtime_env({**data, "env_vars": variables}, file)))
    return {**data, "env_vars": variables}
