"""Writes a report's page, and keeps the folder of files beside it equal to that page."""

import contextlib
import dataclasses
import hashlib
import itertools
import re
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.reporting.options import ReportOptions
from harness.reporting.page import Report, build_report
from harness.store import formats, remote
from harness.store.run_folder import RunFolder
from harness.store.storage import Storage, writing
from harness.text import counted

# Lists the files that the report wrote, with their checksums, and the flags that it had.
CONTENTS = "contents.json"
# The names that reports give to files, for a folder that has no such list.
_OUR_NAMES = re.compile(
    r"(training|evaluation|scenarios|cross-play(-partners)?)\.tex|suite\.(tex|json|csv|svg|pdf)"
    r"|(scenarios-social|suite-table|unscored)\.csv|cross-play-methods\.(csv|svg|pdf)"
    r"|(result|probability-of-improvement|runs|estimates|measurements|curves|scenarios|baselines"
    r"|checkpoints|cross-play|line-ups|slowdown|versions|time|settings)\.csv"
    r"|((return|evaluation|elo|behaviour|social|learning|scenarios|checkpoints|schelling|custom)-.+"
    r"|return|cross-play|time|elo|length|entropy|kl|q|explained_variance|env_steps_per_second"
    r"|\w+_loss|\w+_reward|total_return|(shaped_)?return_per_capita)\.(svg|pdf)"
)


def beside(page: Path) -> Path:
    """Return the folder for a page's tables and figures."""
    return page.with_name(f"{page.stem}-files")


def write(report: Report, page: Path) -> list[str]:
    """Write the page and its files, and return a sentence if any file had to be moved aside.

    An earlier report's file is deleted only if it is still as that report wrote it. One that was
    edited, or that may be the user's own, is moved. Files with other names are left alone.
    """
    files = dict(report.files())
    folder = Storage(remote.fetch(beside(page), without=()))
    listed = _contents(folder).get("files", {})
    doubtful = []
    for name in (name for name in folder.names() if (folder.root / name).is_file()):
        may_be_ours = not listed and (name == CONTENTS or _OUR_NAMES.fullmatch(name))
        if name in listed or name in files or may_be_ours:
            content = folder.read(name)
            if listed.get(name) == _checksum(content):
                folder.remove(name)
            elif files.get(name) != content:
                doubtful.append(name)
    notes = [_move_aside(folder, doubtful)] if doubtful else []
    checksums = {name: _checksum(content) for name, content in files.items()}
    contents = {"options": dataclasses.asdict(report.options), "files": checksums}
    # In this order, a command that is cut off leaves files missing, but none that are stale.
    Storage(page.parent).write(page.name, report.page.encode())
    folder.write(CONTENTS, formats.encode_json(contents))
    for name, content in files.items():
        folder.write(name, content)
    return notes


def refresh(run: RunFolder, page: Path) -> list[str]:
    """Write a run's own page. If it has a folder of files, write both with the last flags."""
    folder = Storage(remote.fetch(beside(page), without=()))
    if not folder.exists():
        Storage(page.parent).write(page.name, build_report([run]).page.encode())
        return []
    try:
        report = build_report([run], ReportOptions(**_contents(folder).get("options", {})))
    except (InputError, TypeError):  # The labels or the metrics no longer fit the runs.
        report = build_report([run])
    return write(report, page)


def _contents(folder: Storage) -> dict[str, Any]:
    with contextlib.suppress(InputError):
        contents = formats.decode_json(folder.read(CONTENTS), CONTENTS)
        if isinstance(contents.get("files"), dict):
            return contents
    return {}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _move_aside(folder: Storage, names: list[str]) -> str:
    """Move files to a new folder `<name>.old-N`, and return a sentence that says so."""
    candidates = (folder.root.with_name(f"{folder.root.name}.old-{n}") for n in itertools.count(1))
    aside = next(each for each in candidates if not remote.fetch(each, without=()).exists())
    with writing(aside):
        aside.mkdir()
    for name in names:
        folder.rename(name, f"../{aside.name}/{name}")
    return f"{counted(len(names), 'file')} of {folder.root.name} may be yours, and went to {aside}."
