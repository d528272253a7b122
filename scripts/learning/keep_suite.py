"""Keeps each substrate's policy of a trained suite, in a folder that is small enough for git.

That folder is a suite too, which can be evaluated, played beside and started from. It has the first
seed of each substrate, whatever its score. Matrices are stored in half precision if all then fits,
and otherwise as bytes.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import InputError, redaction
from harness.runs.setup.folder import ADDITIVE_COUNTERS
from harness.spec import yaml_text
from harness.store import formats, policies, run_folder
from harness.store.evaluations import EVALUATIONS
from harness.store.run_folder import METRICS, SPEC, SUMMARY, TRIALS, RunFolder

OUT = Path(__file__).resolve().parents[2] / "results/reference/suite"
_CURVE = ("env_steps", "agent_steps", "seconds", "return_per_capita")
_POINTS = 50


def first_seeds(suite: RunFolder) -> list[dict[str, Any]]:
    """Return the summary's row for each substrate's first seed. All must have finished."""
    every = suite.summary().get("runs", []) if suite.is_suite() else []
    rows = list({row["trial"]: row for row in reversed(every)}.values())[::-1]
    if not rows:
        raise InputError(f"{suite.path} is not a suite. Name a folder that --exp suite has made.")
    statuses = {
        r["folder"]: RunFolder(suite.path / r["folder"]).summary().get("status") for r in rows
    }
    if late := [name for name, status in statuses.items() if status != "finished"]:
        raise InputError(f"{', '.join(late)} did not finish. Resume the suite with those first.")
    return rows


def _substrates(rows: Sequence[dict[str, Any]]) -> list[str]:
    return [row["settings"]["env.substrate"] for row in rows]


def keep_outline(
    source: RunFolder, target: RunFolder, dtype: str, substrates: Sequence[str] = ()
) -> None:
    """Copy a folder's spec, its summary and a thin curve, without anything private."""
    spec = source.spec_data()
    # In a suite, these keys name only what its last command trained.
    for phase in spec.get("phases", [spec]) if substrates else ():
        phase |= {"substrates": substrates}
        phase.pop("seeds", None)
    target.storage.write(SPEC, yaml_text.dump(redaction.for_sharing(spec)).encode())
    # With the same summary, a report would take the two for one run.
    target.write_json(SUMMARY, redaction.for_sharing(source.summary()) | {"kept_as": dtype})
    if lines := list(source.records(METRICS, limit=_POINTS)):
        points = [{key: line[key] for key in _CURVE} for line in lines]
        target.storage.write(METRICS, formats.encode_lines(points))


def keep(suite: RunFolder, out: Path, dtype: str, earlier: RunFolder | None = None) -> int:
    """Write the small copy of a suite with its matrices in `dtype`, and return its bytes.

    It also gets the runs of an `earlier` copy, as they are, for the substrates that `suite` lacks.
    """
    own, copy = first_seeds(suite), RunFolder(out)
    rows = list(own)
    if earlier is not None:
        new, left_out = _substrates(own), shutil.ignore_patterns(EVALUATIONS)
        for row in first_seeds(earlier):
            if row["settings"]["env.substrate"] not in new:
                shutil.copytree(earlier.path / row["folder"], out / row["folder"], ignore=left_out)
                rows.append(row)
    rows = [row | {"trial": trial} for trial, row in enumerate(rows)]
    keep_outline(suite, copy, dtype, _substrates(rows))
    totals = {key: sum(row[key] for row in rows) for key in ADDITIVE_COUNTERS}
    copy.write_json(SUMMARY, copy.summary() | totals | {"runs": redaction.for_sharing(rows)})
    copy.write_json(TRIALS, {"trials": [row["settings"] for row in rows]})
    for run in (RunFolder(suite.path / row["folder"]) for row in own):
        for part in [run, *run.phases()]:
            target = RunFolder(out / part.path.relative_to(suite.path))
            keep_outline(part, target, dtype)
        for name in part.policy_names():  # Those of the last phase.
            policy, kept = part.policy(name), target.policy(name)
            kept.write_description(policy.read_description())
            kept.write_weights("latest", policies.packed(policy.read_weights("latest"), dtype))
    return sum(file.stat().st_size for file in out.rglob("*") if file.is_file())


def keep_within(
    suite: RunFolder, out: Path, megabytes: float, earlier: RunFolder | None = None
) -> str:
    """Write the most exact copy that fits, and return a sentence on it. Nothing is overwritten."""
    if out.exists():
        raise InputError(f"{out} exists. Remove it, or name another folder with --out.")
    for dtype in ("float16", "int8"):
        with tempfile.TemporaryDirectory() as scratch:
            if (size := keep(suite, Path(scratch, "suite"), dtype, earlier) / 1e6) <= megabytes:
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
    parser.add_argument("--rest", help="an earlier copy, to take the other substrates from")
    flags = parser.parse_args()
    try:
        earlier = run_folder.open_run(flags.rest) if flags.rest else None
        print(keep_within(run_folder.open_run(flags.suite), flags.out, flags.megabytes, earlier))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    print("Rounded weights play other episodes, so publish what `evaluate` gives for that folder.")


if __name__ == "__main__":
    main()
