"""The `export` command."""

import argparse
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from envs.errors import suggest
from harness.commands.flags import Parser
from harness.console.signals import Interrupts
from harness.errors import InputError
from harness.importing.results import MlAgentsResults
from harness.store import remote, run_folder, uploads
from harness.store.formats import DamagedError
from harness.store.storage import Storage
from harness.text import printable
from harness.usercode import admitting, session


def main(arguments: list[str], interrupts: Interrupts) -> int:
    """Write a run's policies as ONNX files, print their paths, and return the exit status."""
    parser = Parser("export", description="Write a run's policies as ONNX, one file for each.")
    add = parser.add_argument
    add("run", help="a run's folder, or the results or a .pt of mlagents-learn", metavar="RUN")
    add("--out", help="where the files go (default: RUN/exports, or ./exports)", metavar="DIR")
    add("--weights", choices=["latest", "best"], default="latest")
    add("--policy", help="only this one (repeatable)", action="append")
    add("--observations", help='for a .pt: its sensors, as in "84x84x3, 8"', metavar="SHAPES")
    parser.add_code_flags()
    flags = parser.parse(arguments)
    if flags.out == "":
        raise InputError("--out is empty. Name a folder, or leave it out.")
    place = os.path.expanduser(flags.run)  # noqa: PTH111
    if checkpoints := MlAgentsResults(Path(place)).checkpoints():
        files, folder = _of_checkpoints(place, checkpoints, flags), Path()
    elif flags.observations is not None:
        raise InputError(f"--observations is for a checkpoint of ML-Agents, and {place} is none.")
    else:
        with session.opened(flags.trust_code, flags.accept_changes):
            files, folder = _of_run(place, flags)
    out = remote.locate(flags.out or folder / run_folder.EXPORTS)
    for file, content in files.items():
        Storage(out).write(file, content)
    uploads.upload(out)
    for file in files:
        print(printable(remote.shown(out / file)))
    return 0


def _of_run(place: str, flags: argparse.Namespace) -> tuple[dict[str, bytes], Path]:
    """Return each file's content by its name, and the run's folder."""
    # Imported late, so that --help and a mistyped flag are answered at once.
    from harness.exporting import to_onnx
    from harness.planning import warm_start

    run = warm_start.find_source(place, key=None)
    policies = warm_start.stored_policies(run)
    names = _chosen(flags.policy, policies, run.path)
    admitting.admit_policies(run, [policies[name].model_dump() for name in names])
    files = {}
    for name in names:
        # In the run's own folder, NAME.onnx is always the latest weights.
        file = f"{name}.best.onnx" if flags.weights == "best" else f"{name}.onnx"
        weights = run.policy(name).read_weights(flags.weights).arrays
        try:
            files[file] = to_onnx(policies[name], weights)
        except (KeyError, ValueError):
            problem = "its weights are not those of its description"
            raise DamagedError(run.policy(name).storage.root, problem) from None
    return files, run.path


def _of_checkpoints(
    place: str, checkpoints: Mapping[str, Path], flags: argparse.Namespace
) -> dict[str, bytes]:
    from harness.importing.exporting import export_checkpoint

    if flags.weights == "best":
        raise InputError("mlagents-learn keeps no best weights. Name the .pt file that you want.")
    names = _chosen(flags.policy, checkpoints, place)
    if flags.observations is not None and len(names) > 1:
        raise InputError(f"--observations is for one behaviour. Add --policy, such as {names[0]}.")
    return {f"{n}.onnx": export_checkpoint(checkpoints[n], flags.observations) for n in names}


def _chosen(wanted: list[str] | None, policies: Collection[str], place: object) -> list[str]:
    for name in wanted or ():
        if name not in policies:
            raise InputError(f"{place} has no policy '{name}'. {suggest(name, policies)}")
    return wanted or list(policies)
