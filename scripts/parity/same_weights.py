"""Checks that the working tree trains exactly as another revision does, on this machine.

    python scripts/parity/same_weights.py HEAD
    python scripts/parity/same_weights.py 85c2338 --only 'sac*' --only dqn
    python scripts/parity/same_weights.py 85c2338 --exp clean_up --set stop.env_steps=10k

It trains the working tree's golden runs (tests/golden/cases.py) with the code of each tree. With
--exp it runs `python -m harness.train` in each instead, through Ray. It then compares, bit for bit,
the last checkpoint's arrays and state.json, episodes.jsonl and metrics.jsonl, all without their
times. The exit status is 1 if any differ. The revision's runs are cached in the temporary folder.
"""

import argparse
import fnmatch
import getpass
import hashlib
import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(tempfile.gettempdir()) / f"same-weights-{getpass.getuser()}"
# Variables with these prefixes choose the kernels that do the arithmetic.
KERNEL_VARIABLES = ("ATEN_", "MKL_", "ONEDNN_", "OPENBLAS_", "NPY_", "OMP_")
LINES_SHOWN = 8


def unpack(revision: str, scratch: Path) -> Path:
    """Return a folder with the revision's code. A folder that holds a tree is used as it is."""
    if (Path(revision) / "harness").is_dir():
        return Path(revision).resolve()
    command = ["git", "-C", str(ROOT), "archive", revision, "envs", "experiments", "harness"]
    archive = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        sys.exit(f"{revision} is neither a revision nor a folder with harness/ in it.")
    (tree := scratch / "tree").mkdir()
    subprocess.run(["tar", "-x", "-C", str(tree)], input=archive.stdout, check=True)
    return tree


def cache_of(tree: Path) -> Path:
    """Return the folder for the tree's runs, named after all else that their numbers depend on."""
    files = [
        file for part in ("envs", "experiments", "harness") for file in tree.glob(f"{part}/**/*")
    ]
    files = sorted(file for file in files if file.is_file() and file.suffix != ".pyc")
    files += [ROOT / "tests/golden/cases.py", ROOT / "tests/frozen_games.py"]
    machine = [
        platform.node(),
        os.cpu_count(),
        [importlib.metadata.version(name) for name in ("numpy", "onnxruntime", "ray", "torch")],
        sorted(item for item in os.environ.items() if item[0].startswith(KERNEL_VARIABLES)),
    ]
    return CACHE / digest([json.dumps(machine).encode(), *(file.read_bytes() for file in files)])


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def keep(run: Path, place: Path) -> None:
    """Move a finished run to its place, unless another call of this script was quicker."""
    try:
        run.rename(place)
    except OSError:
        if not place.is_dir():
            raise


def import_from(folder: Path, name: str) -> Any:
    """Import a module from this folder, whichever tree is installed."""
    sys.path.insert(0, str(folder))
    module = importlib.import_module(name)
    if not Path(str(module.__file__)).is_relative_to(folder):
        sys.exit(f"{name} was imported from {module.__file__}, not from {folder}.")
    return module


def train_cases(tree: Path, out: Path, patterns: Sequence[str]) -> None:
    """Train the matching cases that `out` lacks, in this process, and print each one's name."""
    import_from(tree, "envs")
    import_from(tree, "harness")
    import_from(ROOT, "tests.frozen_games")
    cases = import_from(ROOT, "tests.golden.cases")
    for pattern in patterns:
        if not fnmatch.filter(cases.CASES, pattern):
            sys.exit(f"No case matches {pattern}. The cases are: {', '.join(cases.CASES)}.")
    for name, spec in cases.CASES.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        if not (out / name).exists():
            with tempfile.TemporaryDirectory(dir=out) as results:
                try:
                    keep(cases.train(spec, results), out / name)
                except Exception:
                    print(f"{name} failed in {tree}:\n{traceback.format_exc()}", file=sys.stderr)
        print(f"case {name}", flush=True)


def golden_runs(tree: Path, out: Path, patterns: Sequence[str]) -> list[str]:
    """Train the matching cases in a process that has the tree's code, and return their names."""
    command = [sys.executable, "-B", __file__, str(tree), "--train-into", str(out)]
    command += [f"--only={pattern}" for pattern in patterns]
    child = subprocess.run(command, cwd=out, stdout=subprocess.PIPE, text=True, check=False)
    if child.returncode:
        sys.exit(f"The golden runs could not be trained with {tree}.")
    return [line[5:] for line in child.stdout.splitlines() if line.startswith("case ")]


def experiment_run(tree: Path, place: Path, flags: Sequence[str]) -> None:
    """Run the tree's `train` command, and move the run to `place` if it finishes."""
    with tempfile.TemporaryDirectory(dir=place.parent) as results:
        command = [sys.executable, "-B", "-m", "harness.train", *flags]
        command += ["--results-dir", results, "--run-id", "run", "--set=report=false"]
        environment = {**os.environ, "PYTHONPATH": str(tree)}
        child = subprocess.run(
            command, cwd=tree, env=environment, capture_output=True, text=True, check=False
        )
        if child.returncode:
            print(f"train failed in {tree}:\n{child.stdout}{child.stderr}", file=sys.stderr)
        else:
            keep(next(Path(results).glob("*/run")), place)


def run_pairs(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Path, Path]]:
    """Train in both trees. Yield each run's name, and its folder in the revision and here."""
    tree = unpack(options.revision, scratch)
    theirs, ours = scratch / "theirs" if options.no_cache else cache_of(tree), scratch / "ours"
    for folder in (theirs, ours):
        folder.mkdir(parents=True, exist_ok=True)
    for experiment in options.exp:
        is_file = Path(experiment).is_file()
        flags = ["--exp", str(Path(experiment).resolve()) if is_file else experiment]
        flags += [f"--set={setting}" for setting in options.set]
        key = digest([*map(str.encode, flags), Path(experiment).read_bytes() if is_file else b""])
        for code, out in ((ROOT, ours), (tree, theirs)):
            if not (out / key).exists():
                experiment_run(code, out / key, flags)
        yield experiment, theirs / key, ours / key
    if not options.exp:
        names = golden_runs(ROOT, ours, options.only or ["*"])
        if missing := [name for name in names if not (theirs / name).exists()]:
            golden_runs(tree, theirs, missing)
        yield from ((name, theirs / name, ours / name) for name in names)


def compare(theirs: Path, ours: Path) -> list[str]:
    """Return what differs between two run folders, with the arrays first."""
    if not (theirs.exists() and ours.exists()):
        return [f"it failed in the {'revision' if ours.exists() else 'working tree'}"]
    outcome = import_from(ROOT, "tests.golden.outcome")
    return list(outcome.differences(outcome.read_outcome(theirs), outcome.read_outcome(ours)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    parser.add_argument("revision", help="a git revision, or a folder that holds a tree")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--only", metavar="NAME", help="golden runs, or patterns", **several)
    which.add_argument("--exp", metavar="NAME", help="experiments to train instead", **several)
    parser.add_argument("--set", metavar="KEY=VALUE", help="settings for --exp", **several)
    parser.add_argument("--no-cache", action="store_true", help="train the revision again")
    parser.add_argument("--train-into", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.set and not options.exp:
        parser.error("--set needs --exp")
    return options


def main() -> int:
    options = parse_arguments()
    if options.train_into:
        train_cases(Path(options.revision), options.train_into, options.only)
        return 0
    count, different = 0, []
    with tempfile.TemporaryDirectory() as scratch:
        for name, theirs, ours in run_pairs(options, Path(scratch)):
            lines = compare(theirs, ours)
            count += 1
            if lines:
                different.append(name)
                print(f"{name}: {len(lines)} differences")
                print(*(f"  {line}" for line in lines[:LINES_SHOWN]), sep="\n")
    if different:
        print(f"{len(different)} of {count} runs differ: {', '.join(different)}")
    else:
        print(f"{count} of {count} runs are the same as in {options.revision}, bit for bit.")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
