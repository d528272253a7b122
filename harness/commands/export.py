"""The `export` command."""

import os
import sys

from envs.errors import suggest
from harness.commands.flags import Parser
from harness.errors import InputError
from harness.store import remote, run_folder, stored_code, uploads
from harness.store.formats import DamagedError
from harness.store.storage import Storage


def main(arguments: list[str]) -> int:
    """Write a run's policies as ONNX files, print their paths, and return the exit status."""
    parser = Parser("export", description="Write a run's policies as ONNX, one file for each.")
    parser.add_argument("run", help="a run's folder", metavar="RUN")
    parser.add_argument("--out", help="where the files go (default: RUN/exports)", metavar="DIR")
    parser.add_argument("--weights", choices=["latest", "best"], default="latest")
    parser.add_argument("--policy", help="only this one (repeatable)", action="append")
    flags = parser.parse(arguments)
    # Imported late, so that --help and a mistyped flag are answered at once.
    from harness.exporting import to_onnx
    from harness.planning import warm_start
    from harness.text import printable

    run = warm_start.find_source(os.path.expanduser(flags.run), key=None)  # noqa: PTH111
    stored_code.make_importable(run)
    for change in stored_code.describe_changes(run, run.python_path()):
        print(f"Warning: {printable(change)}", file=sys.stderr)
    policies = warm_start.stored_policies(run)
    for name in flags.policy or ():
        if name not in policies:
            raise InputError(f"{run.path} has no policy '{name}'. {suggest(name, policies)}")
    if flags.out == "":
        raise InputError("--out is empty. Name a folder, or leave it out.")
    files = {}
    for name in flags.policy or policies:
        # In the run's own folder, NAME.onnx is always the latest weights.
        file = f"{name}.best.onnx" if flags.weights == "best" else f"{name}.onnx"
        weights = run.policy(name).read_weights(flags.weights).arrays
        try:
            files[file] = to_onnx(policies[name], weights)
        except (KeyError, ValueError):
            problem = "its weights are not those of its description"
            raise DamagedError(run.policy(name).storage.root, problem) from None
    out = remote.locate(flags.out or run.path / run_folder.EXPORTS)
    for file, content in files.items():
        Storage(out).write(file, content)
    uploads.upload(out)
    for file in files:
        print(printable(remote.shown(out / file)))
    return 0
