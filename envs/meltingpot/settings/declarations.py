"""Reads from a level's Lua source which arguments its components take, and within what limits."""

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_CONSTRUCTOR = re.compile(r"^function (\w+):__init__\(.*?^end", re.MULTILINE | re.DOTALL)
_ARGUMENT = re.compile(r"\{\s*['\"](\w+)['\"]\s*,\s*(args\.(?:[^{}]|\{[^{}]*\})*)")
_COMPARISON = re.compile(r"args\.([gl][et])\((-?[\d.]+)\)")
_SIGNS = {"args.positive": "gt", "args.nonNegative": "ge", "args.negative": "lt"}
_WORDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
# A value of each type that a constructor can declare, by a pattern in that declaration.
_EXAMPLES = {
    r"booleanType|default\((true|false)\)": False,
    r"numberType|positive|\.g[et]\(|default\(-?[\d.]+\)": 0.0,
    r"stringType|default\(['\"]": "",
}


@dataclass(frozen=True)
class Declaration:
    """What a component's constructor says of one argument."""

    # A value of its type, or None if that is unknown.
    example: Any = None
    # Pairs such as ("ge", 0.0).
    bounds: tuple[tuple[str, float], ...] = ()
    choices: tuple[str, ...] = ()
    # Lua's settings lose an empty list, so only an argument whose default is one can be empty.
    can_be_empty: bool = True

    def unmet(self, value: Any) -> str | None:
        """Return what the argument must be, if Lua would not take this value for it."""
        if self.choices and value not in self.choices:
            return f"one of {', '.join(self.choices)}"
        is_number = isinstance(value, int | float)
        if is_number and not all(getattr(operator, c)(value, edge) for c, edge in self.bounds):
            return " and ".join(f"{_WORDS[c]} {edge:g}" for c, edge in self.bounds)
        return None


# By the component's name, and then by the argument's.
Declarations = Mapping[str, Mapping[str, Declaration]]


def read_declarations(lua_files: Sequence[Path]) -> Declarations:
    """Return the arguments of each component. Of two with one name, the earlier file's counts."""
    by_file = [_declarations_in(path.read_text(encoding="utf-8")) for path in reversed(lua_files)]
    return {name: arguments for each in by_file for name, arguments in each.items()}


@functools.cache
def _declarations_in(source: str) -> Declarations:
    declared = {}
    for constructor in _CONSTRUCTOR.finditer(source):
        arguments = _ARGUMENT.findall(re.sub(r"--.*", "", constructor[0]))
        declared[constructor[1]] = {name: _parse(text) for name, text in arguments}
    return declared


def _parse(checks: str) -> Declaration:
    example = next((v for pattern, v in _EXAMPLES.items() if re.search(pattern, checks)), None)
    if re.search(r"args\.(any|tableOf)\(", checks):  # The limits within these need not all hold.
        return Declaration()
    bounds = [(comparison, float(edge)) for comparison, edge in _COMPARISON.findall(checks)]
    bounds += [(comparison, 0.0) for sign, comparison in _SIGNS.items() if sign in checks]
    listed = re.search(r"oneOf\(((?:\s*'\w+'\s*,?)+)\s*\)", checks)
    choices = re.findall(r"\w+", listed[1]) if listed else ()
    return Declaration(example, tuple(bounds), tuple(choices), "default({})" in checks)
