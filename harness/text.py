"""Figures and users' text, as the terminal and the report show them."""

from collections.abc import Sequence
from pathlib import Path


def figure(value: float | None) -> str:
    if value is None:
        return "none yet"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"


def with_error(value: float | None, error: float | None) -> str:
    if value is None:
        return ""
    return figure(value) if error is None else f"{figure(value)} ± {figure(float(f'{error:.2g}'))}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 run" and "1,200 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """Names from specs and games cannot move the cursor or forge a line."""
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as aligned lines."""
    rows = [list(map(printable, cells)) for cells in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


def short_names(folders: Sequence[Path]) -> list[str]:
    """As few of their last parts as tell them apart."""
    for length in range(1, max(len(folder.parts) for folder in folders) + 1):
        names = ["/".join(folder.parts[-length:]) for folder in folders]
        if len(set(names)) == len(set(folders)):
            break
    return names
