"""What a page is made of."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.text import figure, printable

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    # Its file's.
    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    # False for one that is only written as CSV.
    is_shown: bool = True

    def to_csv(self) -> bytes:
        text = io.StringIO()
        csv.writer(text).writerows([list(map(_as_text, row)) for row in [self.header, *self.rows]])
        return text.getvalue().encode(errors="backslashreplace")


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    # Draws on Matplotlib's axes.
    draw: Callable[[Any], None]
    # In inches. A page has room for one wide plot, or for three of the others.
    size: tuple[float, float] = (3.4, 2.4)

    @property
    def is_wide(self) -> bool:
        return self.size[0] > 4


@dataclass
class Section:
    title: str
    notes: list[str] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    # By caption.
    videos: dict[str, bytes] = field(default_factory=dict)
    listings: dict[str, str] = field(default_factory=dict)


def shown(cell: Cell) -> str:
    if isinstance(cell, str):
        return printable(cell)
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else figure(cell)


def _as_text(cell: Cell) -> Cell:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
