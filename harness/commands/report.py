"""The `report` command."""

from harness.commands.flags import Parser
from harness.errors import InputError


def main(arguments: list[str]) -> int:
    """Write the report's page and its files, print its findings, and return the exit status."""
    parser = Parser("report", description="Write one HTML page about one run or many.")
    parser.add_argument(
        "runs", nargs="+", help="a run, or a folder of seeds or trials", metavar="RUN"
    )
    parser.add_argument(
        "--out", help="default: RUN/report.html, or for several, ./report.html", metavar="FILE"
    )
    parser.add_argument("--figures", choices=["svg", "pdf"], default="svg", help="their format")
    flags = parser.parse(arguments)
    # Imported late, so that --help and a mistyped flag are answered at once.
    from harness.reporting import build_report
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
    report = build_report(runs)
    beside = Storage(out.with_name(f"{out.stem}-files"))
    Storage(out.parent).write(out.name, report.page.encode())
    for name, content in report.files(flags.figures):
        beside.write(name, content)
    uploads.upload(out.parent)
    for line in report.lines():
        print(line)
    print(printable(remote.shown(f"Tables and figures: {beside.root}")))
    print(printable(remote.shown(f"Report: {out}")))
    return 0
