"""The look of every figure, and its rendering as SVG or PDF."""

import io
import textwrap
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import Container
from matplotlib.figure import Figure

from harness.reporting.blocks import Plot, shown

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
COLOUR_COUNT = len(_COLOURS)
_NARROW_CHARACTERS = 66
_STYLE: Any = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "text.parse_math": False,  # A name may have a dollar sign.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "marl-harness",
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
}


def colour(index: int) -> str:
    """Return the colour of the series with this index."""
    return _COLOURS[index % COLOUR_COUNT]


def label(text: str, max_length: int = 36) -> str:
    """Return printable text of at most `max_length` characters. Longer text keeps its end."""
    text = shown(text)
    return text if len(text) <= max_length else f"…{text[1 - max_length :]}"


def wrapped(text: str, width: int = 36) -> str:
    """Return printable text in lines of at most `width` characters, so that none of it is lost."""
    return textwrap.fill(label(text, 8 * width), width, break_on_hyphens=False)


def legend(axes: Axes, handles: Mapping[str, Artist | Container], inside: bool = False) -> None:
    """Add a legend for the handles, which are keyed by name, beside the plot or inside it."""
    # Without the space, Matplotlib would leave out a name that begins with an underscore.
    texts = [" " + wrapped(name, 44).replace("\n", "\n ") for name in handles]
    place: dict[str, Any]
    owner: Any = axes
    if inside:
        place = {"loc": "best", "fontsize": 7}
    elif is_narrow(axes):  # There is no room beside it.
        owner = axes.figure
        lines = "\n".join(texts).splitlines()
        fitting = max(1, _NARROW_CHARACTERS // (6 + max(map(len, lines), default=0)))
        place = {"loc": "outside lower center", "fontsize": 7, "ncols": fitting}
        place |= {"columnspacing": 1.0, "handlelength": 1.4}
    else:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(texts) // 13}
    owner.legend(list(handles.values()), texts, handletextpad=0.3, **place)


def is_narrow(axes: Axes) -> bool:
    """Return whether a plot is about as wide as one column of a page."""
    return bool(axes.figure.bbox.width / axes.figure.dpi < 4.5)


def render(plot: Plot, kind: str, size: tuple[float, float] | None = None) -> bytes:
    """Return a plot as a file. `kind` is "svg" or "pdf".

    With a `size` in inches it is for a paper, where the caption takes the place of a title.
    """
    file = io.BytesIO()
    style = _STYLE | ({"font.size": 8} if size else {})
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # About glyphs that only the browser has.
        canvas = Figure(size or plot.size, layout="constrained")
        axes = canvas.add_subplot()
        plot.draw(axes)
        if size is None or (axes.get_xlabel() and axes.get_ylabel()):
            axes.set_title(label(plot.title, 90 if plot.is_wide and not size else 38))
        else:
            (axes.set_ylabel if axes.get_xlabel() else axes.set_xlabel)(label(plot.title, 38))
        if plot.note:
            _add_note(axes, plot.note)
        canvas.savefig(
            file, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None}
        )
    return file.getvalue()


def _add_note(axes: Axes, note: str) -> None:
    """Write small print below the plot, flush with its right edge."""
    inches = axes.figure.bbox.width / axes.figure.dpi
    text = textwrap.fill(shown(note), int(inches * (20 if is_narrow(axes) else 13)))
    below: Any = ("axes fraction", axes.xaxis.label)
    place: dict[str, Any] = {"xytext": (0, -3), "textcoords": "offset points"}
    axes.annotate(text, (1, 0), xycoords=below, ha="right", va="top", size=6, c="#555555", **place)
