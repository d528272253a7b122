"""YAML to plain data and back, with line numbers, size limits and no surprises.

PyYAML's own loader lets a repeated key win silently, reads `1e6` as text and `no` as false, and
expands aliases without bound. So we use its parser and build the values ourselves.
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from harness.errors import InputError
from harness.text import decode, describe_decode_error

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000
# What we write has every default and no aliases, so it can be much larger than its source.
_STORED_MARK = "format_version:"
_STORED_FACTOR = 200
# The keys and list indices that lead to a value, such as ("stop", "target", 0).
KeyPath = tuple[str | int, ...]

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,30}(?:_[0-9]{1,30}){0,9})")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?")
_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
    **{".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan},
}
# Remedies for what often comes along when a spec is pasted from a web page.
_PASTE_REMEDIES = {
    "\t": "Use spaces, not tabs.",
    "\xa0": "Replace the non-breaking spaces there with plain ones.",
    "```": "Remove the ``` lines around it.",
}
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Document:
    """A YAML file's data, and the line of each value in it."""

    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    # A sentence on each key that is set twice. The data has its last value.
    repeats: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        """Faults that leave the rest readable, to be reported together with the spec's own."""
        return [f"{repeat} Keep one." for repeat in self.repeats]


def dotted(path: KeyPath) -> str:
    """Return a path as a user writes it, such as `stop.target.0`."""
    return ".".join(map(str, path))


def read_file(path: Path) -> Document:
    """Read and parse a YAML file. Raise `InputError` with the cause if that fails."""
    return parse(read_text(path), str(path))


def read_text(path: Path, what: str = "a spec") -> str:
    """Return a small file's text. Raise `InputError` with the cause if it cannot be read."""
    try:
        with path.open("rb") as file:
            is_stored = file.peek().startswith(_STORED_MARK.encode())
            limit = MAX_BYTES * (_STORED_FACTOR if is_stored else 1)
            raw = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > limit:
        raise InputError(f"{path} is larger than {limit // 1024} KB, the limit for {what}.")
    try:
        return decode(raw)
    except UnicodeDecodeError as error:
        raise InputError(describe_decode_error(path, error)) from None


def parse(text: str, origin: str) -> Document:
    """Parse YAML text. `origin` names the file or flag in error messages."""
    try:
        return _Builder(text, origin).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        nearby = "".join(text.split("\n")[max(0, line - 1) : line + 1])
        remedies = [remedy for mark, remedy in _PASTE_REMEDIES.items() if mark in nearby]
        remedy = remedies[0] if remedies else "Check its indentation, brackets and quotes."
        raise InputError(
            f"{origin}:{line + 1}: not valid YAML: {error.problem}. {remedy}"
        ) from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{origin} holds control characters. Save it as plain text.") from None


def dump(data: Any) -> str:
    """Return YAML that `parse` reads as the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _plain_scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text, text)


class _Dumper(yaml.SafeDumper):
    """A dumper that writes no aliases, and quotes text that `parse` would read as another type."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = isinstance(_plain_scalar(data), str) and data.isprintable()
        is_map = data.endswith("\n") and data.replace("\n", "").isprintable() and data.strip()
        style = None if plain else "|" if is_map else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(str, _Dumper.represent_str)


class _Builder:
    """A builder of plain data from the parser's events, which enforces the size limits."""

    def __init__(self, text: str, origin: str) -> None:
        self._events = yaml.parse(text, _Parser)
        self._origin = origin
        self._anchors: dict[str, Any] = {}
        self._is_stored = text.startswith(_STORED_MARK)
        self._values = 0
        # The length of all the text that aliases have repeated.
        self._repeated = 0
        self._line = 1
        self._document = Document()

    def document(self) -> Document:
        """Read all the events, and return the file's one document."""
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                data = self._value(next(self._events), ())
                if data is not None and self._document.data is not None:
                    raise self._error("a second document follows '---'. Keep one spec to a file.")
                if data is not None:
                    self._document.data = data
        return self._document

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._origin}:{self._line}: {problem}")

    def _note_line(self, event: Any) -> None:
        self._line = event.start_mark.line + 1

    def _count(self, depth: int, is_repeated: bool = False) -> None:
        is_free = self._is_stored and not is_repeated
        self._values += 0 if is_free else 1
        # A stored spec's phases lie two levels down, and a shorthand is written out.
        if depth > MAX_DEPTH + (4 if is_free else 0):
            raise self._error(f"a spec may nest at most {MAX_DEPTH} levels, aliases included.")
        if self._values > MAX_VALUES:
            raise self._error(f"a spec may hold at most {MAX_VALUES:,} values, aliases included.")

    def _value(self, event: Any, path: KeyPath) -> Any:
        self._note_line(event)
        self._document.lines.setdefault(path, self._line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    f"*{event.anchor} needs a complete &{event.anchor} above it. "
                    "Put text that starts with * in quotes."
                )
            return self._copy(self._anchors[event.anchor], len(path))
        self._count(len(path))
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._error(f"specs take no YAML tags. Remove {event.tag}.")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(member := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(member, (*path, len(value))))
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, path: KeyPath) -> dict[Any, Any]:
        stated: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            self._note_line(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error("a key must be a plain name.")
            text = event.value
            key = int(text) if not event.style and _INTEGER.fullmatch(text) else text
            if key in stated:
                first = self._document.lines[(*path, key)]
                problem = f"{dotted((*path, key))}: already set on line {first}."
                self._document.repeats.append(str(self._error(problem)))
            self._document.lines.setdefault((*path, key), self._line)
            value = self._value(next(self._events), (*path, key))
            if key != "<<" or event.style:
                stated[key] = value
                continue
            sources = value if isinstance(value, list) else [value]
            for source in sources:
                if not isinstance(source, dict):
                    raise self._error("'<<' merges mappings only.")
                merged = {**source, **merged}
        return {**merged, **stated}

    def _copy(self, value: Any, depth: int) -> Any:
        self._count(depth, is_repeated=True)
        texts = value if isinstance(value, dict) else [value]
        self._repeated += sum(len(each) for each in texts if isinstance(each, str))
        if self._repeated > MAX_BYTES:
            raise self._error(f"aliases may repeat at most {MAX_BYTES // 1024} KB of text.")
        if isinstance(value, dict):
            return {key: self._copy(member, depth + 1) for key, member in value.items()}
        if isinstance(value, list):
            return [self._copy(member, depth + 1) for member in value]
        return value
