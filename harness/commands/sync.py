"""The `sync` command."""

import itertools
import subprocess
import sys
from pathlib import Path

from harness.commands.flags import Parser
from harness.console.signals import Interrupts
from harness.errors import InputError


def main(arguments: list[str], interrupts: Interrupts) -> int:
    """Run `wandb sync` on the records of each run under a folder, and return the exit status."""
    parser = Parser("sync", description="Upload what W&B recorded for a run, its seeds or a sweep.")
    parser.add_argument("run", type=Path, help="a local folder")
    parser.add_argument(
        "--include-online", action="store_true", help="also runs that were online, but cut short"
    )
    flags = parser.parse(arguments)
    pattern = "*run-*" if flags.include_online else "offline-run-*"
    records = sorted(flags.run.glob(f"**/wandb/{pattern}"))
    if not records:
        raise InputError(f"{flags.run} has no records for W&B. Name a run that had --wandb.")
    command = [sys.executable, "-m", "wandb", "sync"]
    if flags.include_online:
        command.append("--include-online")
    # One call for each run keeps its attempts in order, and the line short enough for Windows.
    by_run = itertools.groupby(records, lambda record: record.parent)
    statuses = [subprocess.call([*command, *attempts]) for _, attempts in by_run]
    return int(any(statuses))
