"""Text for people: decoding their files, and formatting figures and names for them."""

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def decode(content: bytes) -> str:
    """Return a user's file as text, without its byte order mark. Raise `UnicodeDecodeError`.

    The first bytes tell UTF-8, UTF-16 and UTF-32 apart, by the rule that JSON and YAML share.
    A legacy code page could only be guessed, so it is an error.
    """
    return content.decode(json.detect_encoding(content))


def describe_decode_error(origin: object, error: UnicodeDecodeError) -> str:
    """Return a message with the file, the line, the cause and the remedy."""
    before = error.object[: error.start].decode(error.encoding, errors="replace")
    line = len(re.split(r"\r\n?|\n", before))
    return f"{origin}:{line}: this is not UTF-8 text. Save the file as UTF-8."


def figure(value: float | None) -> str:
    """Return a number with three significant digits, or from 100 up with one decimal."""
    if value is None:
        return "none yet"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"


def with_error(value: float | None, error: float | None) -> str:
    """Return a value with its error, as in "12.3 ± 0.45", or "" if there is no value."""
    if value is None:
        return ""
    return figure(value) if error is None else f"{figure(value)} ± {figure(float(f'{error:.2g}'))}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 run" and "1,200 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """Return the text with its control characters escaped.

    A name from a spec or a game then cannot move the cursor or forge a line.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's rows as lines, with the columns aligned."""
    rows = [list(map(printable, cells)) for cells in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


def short_names(folders: Sequence[Path]) -> list[str]:
    """Return a name for each folder: the fewest trailing parts that tell the folders apart."""
    for length in range(1, max(len(folder.parts) for folder in folders) + 1):
        names = ["/".join(folder.parts[-length:]) for folder in folders]
        if len(set(names)) == len(set(folders)):
            break
    return names


def shell_command(words: Sequence[str]) -> str:
    """Return a command for this system's shell: a POSIX one, or both cmd and PowerShell."""
    if sys.platform != "win32":
        return shlex.join(words)
    # PowerShell takes a line that begins with a quote for text, so the quotes go around folders.
    program = "\\".join(map(_windows_word, words[0].split("\\")))
    return " ".join([program, *(_windows_word(word) or '""' for word in words[1:])])


def _windows_word(word: str) -> str:
    if re.fullmatch(r"[\w+=:./\\-]*", word):
        return word
    return subprocess.list2cmdline([f" {word}"]).replace('" ', '"', 1)  # The space forces quotes.
