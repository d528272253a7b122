"""The parts of a report: sections, and the tables and plots in them."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from matplotlib.axes import Axes

from harness.text import figure, printable

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    """A table, which is shown on the page and written as CSV."""

    # The stem of the CSV file.
    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    # False for one that is only written as CSV.
    is_shown: bool = True

    def to_csv(self) -> bytes:
        """Return the table as CSV in UTF-8."""
        text = io.StringIO()
        csv.writer(text).writerows(
            [list(map(_escape_formula, row)) for row in [self.header, *self.rows]]
        )
        return text.getvalue().encode(errors="backslashreplace")


@dataclass(frozen=True)
class Plot:
    """A figure, as a function that draws it. `name` gives the stem of its file."""

    name: str
    title: str
    draw: Callable[[Axes], None]
    # In inches. A page has room for one wide plot, or for three of the others.
    size: tuple[float, float] = (3.4, 2.4)

    @property
    def is_wide(self) -> bool:
        """Whether the plot takes the page's whole width."""
        return self.size[0] > 4


@dataclass
class Section:
    """Everything under one heading of the page."""

    title: str
    notes: list[str] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    # MP4 files and blocks of text, by caption.
    videos: dict[str, bytes] = field(default_factory=dict)
    listings: dict[str, str] = field(default_factory=dict)


def shown(cell: Cell) -> str:
    """Return a cell as the page and the terminal show it."""
    if isinstance(cell, str):
        return printable(cell)
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else figure(cell)


def _escape_formula(cell: Cell) -> Cell:
    """Return a cell with a quote in front if a spreadsheet would run it as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
