"""Keeps each substrate's policy of a trained suite, in a folder that is small enough for git.

That folder is a suite too, which can be evaluated, played beside and started from. It has the first
seed of each substrate, whatever its score. Matrices are stored in half precision if all then fits,
and otherwise as bytes.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from harness import InputError, redaction
from harness.spec import yaml_text
from harness.store import formats, policies, run_folder
from harness.store.run_folder import METRICS, SPEC, SUMMARY, TRIALS, RunFolder

OUT = Path(__file__).resolve().parents[2] / "results/reference/suite"
_CURVE = ("env_steps", "agent_steps", "seconds", "return_per_capita")
_POINTS = 50


def first_seeds(suite: RunFolder) -> list[RunFolder]:
    """Return the first seed of each substrate. Refuse a suite of which any has not finished."""
    rows = suite.summary().get("runs", []) if suite.is_suite() else []
    firsts = list({row["trial"]: row["folder"] for row in reversed(rows)}.values())
    runs = [RunFolder(suite.path / name) for name in sorted(firsts)]
    if not runs:
        raise InputError(f"{suite.path} is not a suite. Name a folder that --exp suite has made.")
    if late := [run.path.name for run in runs if run.summary().get("status") != "finished"]:
        raise InputError(f"{', '.join(late)} did not finish. Resume the suite first.")
    return runs


def keep_outline(source: RunFolder, target: RunFolder, dtype: str) -> None:
    """Copy a folder's spec, its summary and a thin curve, without anything private."""
    target.storage.write(SPEC, yaml_text.dump(redaction.for_sharing(source.spec_data())).encode())
    # With the same summary, a report would take the two for one run.
    target.write_json(SUMMARY, redaction.for_sharing(source.summary()) | {"kept_as": dtype})
    if lines := list(source.records(METRICS, limit=_POINTS)):
        points = [{key: line[key] for key in _CURVE} for line in lines]
        target.storage.write(METRICS, formats.encode_lines(points))


def keep(suite: RunFolder, out: Path, dtype: str) -> int:
    """Write the small copy of a suite with its matrices in `dtype`, and return its bytes."""
    runs, copy = first_seeds(suite), RunFolder(out)
    keep_outline(suite, copy, dtype)
    summary, names = copy.summary(), [run.path.name for run in runs]
    rows = [row for row in summary["runs"] if row["folder"] in names]
    copy.write_json(SUMMARY, summary | {"runs": rows})
    copy.storage.write(TRIALS, suite.storage.read(TRIALS))
    for run in runs:
        for part in [run, *run.phases()]:
            target = RunFolder(out / part.path.relative_to(suite.path))
            keep_outline(part, target, dtype)
        for name in part.policy_names():  # Those of the last phase.
            policy, kept = part.policy(name), target.policy(name)
            kept.write_description(policy.read_description())
            kept.write_weights("latest", policies.packed(policy.read_weights("latest"), dtype))
    return sum(file.stat().st_size for file in out.rglob("*") if file.is_file())


def keep_within(suite: RunFolder, out: Path, megabytes: float) -> str:
    """Write the most exact copy that fits, and return a sentence on it. Nothing is overwritten."""
    if out.exists():
        raise InputError(f"{out} exists. Remove it, or name another folder with --out.")
    for dtype in ("float16", "int8"):
        with tempfile.TemporaryDirectory() as scratch:
            if (size := keep(suite, Path(scratch, "suite"), dtype) / 1e6) <= megabytes:
                shutil.copytree(Path(scratch, "suite"), out)
                return f"{out} has {size:.2f} MB, with matrices in {dtype}."
    raise InputError(
        f"Even in {dtype} the policies take {size:.2f} MB. Train a smaller network, or raise "
        "--megabytes."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", help="the folder of a suite that has finished")
    parser.add_argument("--out", type=Path, default=OUT, help="default: %(default)s")
    parser.add_argument("--megabytes", type=float, default=25, help="for all (default: 25)")
    flags = parser.parse_args()
    try:
        print(keep_within(run_folder.open_run(flags.suite), flags.out, flags.megabytes))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    print("Rounded weights play other episodes, so publish what `evaluate` gives for that folder.")


if __name__ == "__main__":
    main()
