"""The `report` command."""

import argparse
from typing import Any

from harness.commands.flags import Parser, counting_from
from harness.console.signals import Interrupts
from harness.errors import InputError
from harness.reporting.options import ReportOptions, parse_size


def main(arguments: list[str], interrupts: Interrupts) -> int:
    """Write the report's page and its files, print its findings, and return the exit status."""
    parser = Parser("report", description="Write one HTML page about one run or many.")
    parser.add_argument(
        "runs", nargs="+", help="a run, a folder of seeds or trials, or a suite", metavar="RUN"
    )
    parser.add_argument(
        "--out", help="default: RUN/report.html, or for several, ./report.html", metavar="FILE"
    )
    parser.add_argument("--figures", choices=["svg", "pdf"], default="svg", help="their format")
    add = parser.add_argument
    several: dict[str, Any] = {"action": "append", "default": []}
    add("--label", help="once for each RUN or setting; may have $maths$", metavar="TEXT", **several)
    add("--metric", help="plot and tabulate only these (repeatable)", metavar="NAME", **several)
    add(
        "--smooth",
        help="a moving average's width",
        type=counting_from(0),
        default=0,
        metavar="ENV_STEPS",
    )
    add("--size", help="of the figures' files", type=_size, metavar="column|page|WxH")
    renaming = "another text for an axis, as in 'env steps=Steps' (repeatable)"
    add("--axis-label", help=renaming, type=_renaming, metavar="OLD=NEW", **several)
    add("--seed-lines", help="draw each seed (default: if there is room)", choices=["show", "hide"])
    over_seeds = "over seeds: the mean with Student's t, or the interquartile mean with a bootstrap"
    add("--statistic", help=over_seeds, choices=["mean", "iqm"], default="mean")
    flags = parser.parse(arguments)
    if not all(label.strip() for label in flags.label):
        raise InputError("--label is empty. Give it a text, or leave it out.")
    # Imported late, so that --help and a mistyped flag are answered at once.
    from harness.reporting import folder
    from harness.reporting.page import build_report
    from harness.store import remote, run_folder, uploads
    from harness.store.storage import StorageError
    from harness.text import printable

    runs = list({run.path: run for run in map(run_folder.open_run, flags.runs)}.values())
    default = runs[0].path / run_folder.REPORT if len(runs) == 1 else run_folder.REPORT
    out = remote.locate(default if flags.out is None else flags.out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"--out names the page, so it must end in .html, as in {out / 'page.html'}."
        )
    options = ReportOptions(
        *(flags.label, flags.metric, flags.smooth, flags.statistic, flags.figures, flags.size),
        axis_labels=dict(flags.axis_label),
        seed_lines=flags.seed_lines and flags.seed_lines == "show",
    )
    report = build_report(runs, options)
    try:
        notes = folder.write(report, out)
    except StorageError as error:
        raise StorageError(f"{error} --out chooses another place.") from None
    uploads.upload(out.parent)
    for line in [*report.lines, *notes, f"Tables and figures: {folder.beside(out)}"]:
        print(printable(remote.shown(line)))
    print(printable(remote.shown(f"Report: {out}")))
    return 0


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = (part.strip() for part in text.partition("="))
    if not (old and new):
        raise argparse.ArgumentTypeError(f"must be like 'env steps=Steps', not {text!r}")
    return old, new


def _size(text: str) -> tuple[float, float]:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
