"""DeepMind's table of baseline results: downloading it, keeping it, and reading it."""

import csv
import http.client
import io
import math
import os
import re
import statistics
import urllib.request
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from envs.cache import cache_root
from envs.meltingpot.names import DOWNLOAD
from harness.errors import InputError
from harness.store.storage import Storage
from harness.text import decode, describe_decode_error

URL = "https://storage.googleapis.com/dm-meltingpot/meltingpot-results-2.3.0.feather"
HINT = f"--baselines {DOWNLOAD} adds normalised scores beside DeepMind's."
_COLUMNS = ("scenario", "mapla", "focal_per_capita_return")

# By scenario: the `lowest` and `highest` return of any single run, and each of the `methods`' mean.
Baselines = dict[str, dict[str, Any]]


def find_baselines(named: str | None) -> Baselines | None:
    """Return the baselines that `--baselines` names: a file, or `download`.

    Without the flag, return those of the last download, or None if there was none.
    """
    cached = cache_root() / URL.rpartition("/")[2]
    if named == DOWNLOAD and not cached.exists():
        url = os.environ.get("HARNESS_BASELINES_URL", URL)
        content = _download(url)
        parse(content, url)
        Storage(cached.parent).write(cached.name, content)
    if named is None and not cached.exists():
        return None
    path = cached if named is None or named == DOWNLOAD else Path(os.path.expanduser(named))  # noqa: PTH111
    return parse(Storage(path.parent).read(path.name), path)


def parse(content: bytes, origin: object) -> Baselines:
    """Return the baselines in a Feather file, as published, or in a CSV with the same columns."""
    runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    remedy = f"It needs the columns {', '.join(_COLUMNS)}, as in {URL}."
    try:
        for row in _rows(content):
            scenario, method, score = (row[column] for column in _COLUMNS)
            if not re.fullmatch(r"[a-z0-9_]+", scenario := str(scenario).strip()):
                raise ValueError(f"{scenario!a} is not the name of a scenario")
            if not math.isfinite(score := float(str(score))):
                raise ValueError(f"{scenario} has a return of {score}")
            runs[scenario][str(method).strip()].append(score)
    except KeyError as missing:
        raise InputError(f"{origin} has no column {missing}. {remedy}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{describe_decode_error(origin, error)} {remedy}") from None
    except (ValueError, OSError, csv.Error) as error:
        raise InputError(f"{origin} is not a table of baselines: {error}. {remedy}") from None
    if not runs:
        raise InputError(f"{origin} has no rows. {remedy}")
    return {
        scenario: {
            "lowest": min(map(min, methods.values())),
            "highest": max(map(max, methods.values())),
            "methods": {name: statistics.fmean(scores) for name, scores in sorted(methods.items())},
        }
        for scenario, methods in runs.items()
    }


def _rows(content: bytes) -> Iterable[Mapping[str, Any]]:
    if content.startswith((b"ARROW1", b"FEA1")):
        from pyarrow import feather

        return list(feather.read_table(io.BytesIO(content)).to_pylist())
    lines = decode(content).strip().splitlines() or [""]
    # A title, or Excel's `sep=` line, may stand above the header.
    is_header = [all(column in line.lower() for column in _COLUMNS) for line in lines]
    lines = lines[is_header.index(True) if any(is_header) else 0 :]
    delimiter = max(",;\t|", key=lines[0].count)
    if delimiter == ";":  # Spreadsheets use it where the decimal sign is a comma.
        lines = [line.replace(",", ".") for line in lines]
    header, *rows = csv.reader(lines, delimiter=delimiter)
    names = [name.strip().lower() for name in header]
    return [dict(zip(names, row, strict=False)) for row in rows if "".join(row).strip()]


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return bytes(response.read())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {url}: {getattr(error, 'reason', error)}. "
            "Fetch it on another machine, and name the file with --baselines."
        ) from None
