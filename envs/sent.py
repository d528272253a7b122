"""Where a cluster's node has the builds, bots and demonstrations that were sent to it.

A spec keeps the paths of the machine that sent them, so that the stored run works there too.
"""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

# In a job's working directory. `harness.cluster.parcels` writes it.
LISTING = "shipped-by-marl-harness"
# Part of the path of every folder into which Ray unpacks a job's files. Ray later deletes these.
RAY_UNPACKED = "runtime_resources"


def unpacked(name: str) -> Path | None:
    """Return the file or folder of this name that Ray has put on this process's search path."""
    found = (Path(each, name) for each in sys.path if RAY_UNPACKED in Path(each).parts)
    return next(filter(Path.exists, found), None)


@functools.cache
def listing() -> tuple[Path, dict[str, Any]]:
    """Return the job's working directory on this node and its `LISTING`, which may be empty."""
    file = unpacked(LISTING)
    return (file.parent, json.loads(file.read_bytes())) if file else (Path(), {})


def local(path: str) -> str:
    """Return this node's copy of what a spec names by `path`, or `path` if none was sent."""
    folder, sent = listing()
    return str(folder / sent["places"][path]) if path in sent.get("places", ()) else path


def anchored(path: str, folder: Path) -> str:
    """Return a path made absolute from `folder`. A job's own paths start from its sender's."""
    job, sent = listing()
    if sent and folder.resolve() == job.resolve():
        theirs = os.path.normpath(Path(sent["folder"], path))
        if theirs in sent["places"]:
            return theirs
    return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111 - Path's raises
