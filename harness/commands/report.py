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
        "runs", nargs="+", help="a run, or a folder of seeds or trials", metavar="RUN"
    )
    parser.add_argument(
        "--out", help="default: RUN/report.html, or for several, ./report.html", metavar="FILE"
    )
    parser.add_argument("--figures", choices=["svg", "pdf"], default="svg", help="their format")
    add = parser.add_argument
    several: dict[str, Any] = {"action": "append", "default": []}
    add("--label", help="once for each RUN, or for each setting", metavar="TEXT", **several)
    add("--metric", help="plot and tabulate only these (repeatable)", metavar="NAME", **several)
    add(
        "--smooth",
        help="a moving average's width",
        type=counting_from(0),
        default=0,
        metavar="ENV_STEPS",
    )
    add("--size", help="of the figures' files", type=_size, metavar="column|page|WxH")
    flags = parser.parse(arguments)
    if not all(label.strip() for label in flags.label):
        raise InputError("--label is empty. Give it a text, or leave it out.")
    # Imported late, so that --help and a mistyped flag are answered at once.
    from harness.reporting.page import build_report
    from harness.store import remote, run_folder, uploads
    from harness.store.storage import Storage
    from harness.text import printable

    runs = list({run.path: run for run in map(run_folder.open_run, flags.runs)}.values())
    default = runs[0].path / run_folder.REPORT if len(runs) == 1 else run_folder.REPORT
    out = remote.locate(default if flags.out is None else flags.out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"--out names the page, so it must end in .html, as in {out / 'page.html'}."
        )
    report = build_report(runs, ReportOptions(flags.label, flags.metric, flags.smooth))
    beside = Storage(out.with_name(f"{out.stem}-files"))
    Storage(out.parent).write(out.name, report.page.encode())
    for name, content in report.files(flags.figures, flags.size):
        beside.write(name, content)
    uploads.upload(out.parent)
    for line in report.lines():
        print(line)
    print(printable(remote.shown(f"Tables and figures: {beside.root}")))
    print(printable(remote.shown(f"Report: {out}")))
    return 0


def _size(text: str) -> tuple[float, float]:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
