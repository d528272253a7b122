"""Errors whose message alone tells a user what to do."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class EnvSetupError(ValueError):
    """An environment cannot be installed, built or used as it was asked for."""


def suggest(name: object, known: Iterable[object]) -> str:
    """Return a sentence with the known name nearest to `name`, or with a list if none is near."""
    names = sorted(map(str, known))
    typed = str(name).lower()
    by_lower = {other.lower(): other for other in names}
    nearest = difflib.get_close_matches(typed, by_lower, n=1, cutoff=0.7)
    nearest = nearest or [other for other in by_lower if typed and other.startswith(typed)]
    if nearest:
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    if not names:
        return "There are none."
    more = ", ..." if len(names) > 16 else "."
    return f"Choose from: {', '.join(names[:16])}{more}"


def describe_exception(error: BaseException) -> str:
    """Return an exception as one line, with the file and line that raised it."""
    text = f"{type(error).__name__}: {error}".rstrip(": ")
    frames = traceback.extract_tb(error.__traceback__)
    frames = traceback.StackSummary.from_list([f for f in frames if f.filename[0] != "<"])
    if not frames or isinstance(error, SyntaxError):
        return text
    return f"{text} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
