"""DeepMind's table of baseline results: downloading it, keeping it, and reading it."""

import contextlib
import csv
import http.client
import io
import itertools
import math
import os
import re
import statistics
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from envs.cache import cache_root
from envs.meltingpot.names import DOWNLOAD
from harness.errors import InputError
from harness.metrics.scores import EXPLOITER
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


def table_name(named: str | None) -> str:
    """Return the name under which scores cite the table that `find_baselines` reads."""
    return Path(URL if named is None or named == DOWNLOAD else named).name


def parse(content: bytes, origin: object) -> Baselines:
    """Return the baselines in a Feather file, as published, or in a CSV with the same columns."""
    runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    remedy = f"It needs the columns {', '.join(_COLUMNS)}, as in {URL}."
    try:
        for place, row in _rows(content):
            scenario, method, score = _checked(place, [row[column] for column in _COLUMNS])
            runs[scenario][method].append(score)
    except KeyError as missing:
        raise InputError(f"{origin} has no column {missing}. {remedy}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{describe_decode_error(origin, error)} {remedy}") from None
    except (ValueError, OSError, csv.Error) as error:
        raise InputError(f"{origin} is not a table of baselines: {error}. {remedy}") from None
    if not runs:
        raise InputError(f"{origin} has no rows. {remedy}")
    return {scenario: _baseline(_with_best_exploiter(runs[scenario])) for scenario in runs}


def _checked(place: str, cells: list[Any]) -> tuple[str, str, float]:
    """Return a row's scenario, method and return. Raise `ValueError` with the row's place."""
    scenario, method, text = ("" if cell is None else str(cell).strip() for cell in cells)
    if not re.fullmatch(r"[a-z0-9_]+", scenario):
        raise ValueError(f"in {place}, {scenario!a} is not the name of a scenario")
    if not method:
        raise ValueError(f"in {place}, {scenario} has no method")
    with contextlib.suppress(ValueError):
        if math.isfinite(score := float(text)):
            return scenario, method.lower(), score
    raise ValueError(f"in {place}, the return {text!a} of {scenario} is not a finite number")


def _with_best_exploiter(methods: Mapping[str, list[float]]) -> dict[str, list[float]]:
    """Return a scenario's runs with only the exploiter that has the best run, as DeepMind does."""
    exploiters = sorted(name for name in methods if name.partition("_")[0] == EXPLOITER)
    kept = {name: scores for name, scores in methods.items() if name not in exploiters}
    if exploiters:
        kept[EXPLOITER] = max((methods[name] for name in exploiters), key=max)
    return kept


def _baseline(methods: Mapping[str, list[float]]) -> dict[str, Any]:
    return {
        "lowest": min(map(min, methods.values())),
        "highest": max(map(max, methods.values())),
        "methods": {name: statistics.fmean(scores) for name, scores in sorted(methods.items())},
    }


def _rows(content: bytes) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each row's place in the file, such as "line 3", and its cells by column."""
    if content.startswith((b"ARROW1", b"FEA1")):
        from pyarrow import feather

        for number, row in enumerate(feather.read_table(io.BytesIO(content)).to_pylist(), 1):
            yield f"row {number}", row
        return
    lines = re.split(r"\r\n?|\n", decode(content))
    # A title, or Excel's `sep=` line, may stand above the header.
    is_header = [all(column in line.lower() for column in _COLUMNS) for line in lines]
    above = is_header.index(True) if any(is_header) else 0
    lines = lines[above:]
    delimiter = max(",;\t|", key=lines[0].count)
    if delimiter == ";":  # Spreadsheets use it where the decimal sign is a comma.
        lines = [line.replace(",", ".") for line in lines]
    reader = csv.reader(lines, delimiter=delimiter)
    names = [name.strip().lower() for name in next(reader)]
    for cells in reader:
        if "".join(cells).strip():
            place = f"line {above + reader.line_num}"
            if "".join(cells[len(names) :]).strip():
                raise ValueError(f"{place} has more cells than the header")
            yield place, dict(itertools.zip_longest(names, cells))


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return bytes(response.read())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {url}: {getattr(error, 'reason', error)}. "
            "Fetch it on another machine, and name the file with --baselines."
        ) from None
