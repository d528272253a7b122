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
from harness.store import remote, run_folder, uploads, weights
from harness.store.formats import DamagedError
from harness.store.storage import Storage
from harness.text import printable
from harness.usercode import admitting, session


def main(arguments: list[str], interrupts: Interrupts) -> int:
    """Write a run's policies as ONNX files, print their paths, and return the exit status."""
    parser = Parser("export", description="Write a run's policies as ONNX, one file for each.")
    add = parser.add_argument
    add("run", help="a run, a folder of runs, or results of mlagents-learn", metavar="RUN")
    add("--out", help="where the files go (default: RUN/exports, or ./exports)", metavar="DIR")
    parser.add_weights("--weights", "which of each policy's, or which kept checkpoints")
    add("--policy", help="only this one (repeatable)", action="append")
    add("--observations", help='for a .pt: its sensors, as in "84x84x3, 8"', metavar="SHAPES")
    parser.add_code_flags()
    flags = parser.parse(arguments)
    if flags.out == "":
        raise InputError("--out is empty. Name a folder, or leave it out.")
    place = os.path.expanduser(flags.run)  # noqa: PTH111
    if checkpoints := MlAgentsResults(Path(place)).checkpoints():
        out = remote.locate(flags.out or run_folder.EXPORTS)
        files = {out / n: each for n, each in _of_checkpoints(place, checkpoints, flags).items()}
    elif flags.observations is not None:
        raise InputError(f"--observations is for a checkpoint of ML-Agents, and {place} is none.")
    else:
        with session.opened(flags.trust_code, flags.accept_changes):
            files = _of_runs(place, flags)
    for file, content in files.items():
        Storage(file.parent).write(file.name, content)
    for folder in dict.fromkeys(file.parent for file in files):
        uploads.upload(folder)
    for file in files:
        print(printable(remote.shown(file)))
    return 0


def _of_runs(place: str, flags: argparse.Namespace) -> dict[Path, bytes]:
    """Return each file's content by its path. Each of several runs has a folder of its own."""
    # Imported late, so that --help and a mistyped flag are answered at once.
    from harness.exporting import to_onnx
    from harness.planning import warm_start

    files = {}
    for saved in weights.find(place, flags.weights):
        run, out = saved.run, saved.run.path / run_folder.EXPORTS
        if flags.out:
            out = remote.locate(flags.out) / (saved.run_name if saved.is_of_several else "")
        names = _chosen(flags.policy, run.policy_names(), run.path)
        policies = warm_start.stored_policies(run, names)
        admitting.admit_policies(run, [each.model_dump() for each in policies.values()])
        # In the run's own folder, NAME.onnx is always the latest weights.
        suffix = ".onnx" if saved.which == "latest" else f".{saved.which}.onnx"
        for name in filter(saved.policy_names().__contains__, names):
            try:
                files[out / f"{name}{suffix}"] = to_onnx(policies[name], saved.read(name).arrays)
            except (KeyError, ValueError):
                problem = "its weights are not those of its description"
                raise DamagedError(run.policy(name).storage.root, problem) from None
    if not files:
        missing = flags.policy[0] if flags.policy else "a policy"
        raise InputError(f"{place} did not yet have {missing} at that checkpoint.")
    return files


def _of_checkpoints(
    place: str, checkpoints: Mapping[str, Path], flags: argparse.Namespace
) -> dict[str, bytes]:
    from harness.importing.exporting import export_checkpoint

    if flags.weights != "latest":
        raise InputError("--weights is not for mlagents-learn. Name the .pt file that you want.")
    names = _chosen(flags.policy, checkpoints, place)
    if flags.observations is not None and len(names) > 1:
        raise InputError(f"--observations is for one behaviour. Add --policy, such as {names[0]}.")
    return {f"{n}.onnx": export_checkpoint(checkpoints[n], flags.observations) for n in names}


def _chosen(wanted: list[str] | None, policies: Collection[str], place: object) -> list[str]:
    for name in wanted or ():
        if name not in policies:
            raise InputError(f"{place} has no policy '{name}'. {suggest(name, policies)}")
    return wanted or list(policies)
