"""Names in a spec that may be patterns, as in a shell."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import TypeVar

Value = TypeVar("Value")


def matches(pattern: str, name: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if matches(pattern, name)]


def first_match(table: Mapping[str, Value], *names: str) -> Value | None:
    """The value of the first key that matches any of the names."""
    found = (value for key, value in table.items() if any(matches(key, name) for name in names))
    return next(found, None)


def is_pattern(text: str) -> bool:
    return any(sign in text for sign in "*?[")
