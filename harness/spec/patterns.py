"""Matching of names against the shell-style patterns that a spec may use, such as `player_*`."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import TypeVar

Value = TypeVar("Value")


def matches(pattern: str, name: str) -> bool:
    """Return whether a name equals the pattern or matches it. Case counts."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that match the pattern."""
    return [name for name in names if matches(pattern, name)]


def first_match(table: Mapping[str, Value], *names: str) -> Value | None:
    """Return the value of the first key that matches any of the names, or None."""
    found = (value for key, value in table.items() if any(matches(key, name) for name in names))
    return next(found, None)


def is_pattern(text: str) -> bool:
    """Return whether the text has a wildcard."""
    return any(wildcard in text for wildcard in "*?[")
