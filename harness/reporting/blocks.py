"""The parts of a report: sections, and the tables and plots in them."""

import csv
import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from matplotlib.axes import Axes

from harness import redaction
from harness.reporting import maths
from harness.text import columns, figure, printable

Cell = str | int | float | None
# How a spreadsheet's formula begins. A negative number is none.
_FORMULA = re.compile(r"\s*(?!-\d+(\.\d+)?(e-?\d+)?\Z)[=+@-]")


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
    # The columns that the page and the terminal have no room for.
    only_in_csv: Sequence[str] = ()

    def filled(self) -> list[int]:
        """Return the index of each column that is to be shown, and is not empty."""
        return [
            index
            for index, name in enumerate(self.header)
            if name not in self.only_in_csv
            and any(row[index] not in (None, "") for row in self.rows)
        ]

    def lines(self) -> Iterator[str]:
        """Yield the caption and the rows for a terminal."""
        yield from [f"{shown(self.caption)}:"] if self.caption else []
        filled = self.filled()
        yield from columns([[shown(row[i]) for i in filled] for row in [self.header, *self.rows]])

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
    # Small print inside the figure, so that its file says what it shows wherever it goes.
    note: str = ""
    # Without a `y_label`, the title says what is measured, and in a paper labels that axis.
    x_label: str = ""
    y_label: str = ""
    # In inches, for one that needs more than the usual height of a figure in a paper.
    least_height: float = 0.0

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


@functools.lru_cache(maxsize=4096)
def public(text: str) -> str:
    """Return text without credentials and local folders. All that a report shows passes here."""
    return str(redaction.for_sharing(text))


def visible(text: str) -> str:
    """Return text that is public and printable, with its formulas still marked."""
    return printable(public(text))


def shown(cell: Cell) -> str:
    """Return a cell as plain text."""
    if isinstance(cell, str):
        return maths.as_typed(visible(cell))
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else figure(cell)


def _escape_formula(cell: Cell) -> Cell:
    """Return a cell with a quote in front if a spreadsheet would run it as a formula."""
    if not isinstance(cell, str):
        return cell
    text = maths.as_typed(public(cell))
    return f"'{text}" if _FORMULA.match(text) else text
