"""The look of every figure, and its rendering as SVG or PDF."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import Container
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import MathTextParser

from harness.reporting import maths
from harness.reporting.blocks import Plot, visible
from harness.reporting.options import PAPER_SIZES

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
    "text.parse_math": True,
    "mathtext.fontset": "dejavusans",
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "marl-harness",
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
}


def colour(index: int) -> str:
    """Return the colour of the series with this index."""
    return _COLOURS[index % COLOUR_COUNT]


def label(text: str, max_length: int = 36) -> str:
    """Return text for Matplotlib, through which all names must pass. A long one keeps its end."""
    return _escaped(_shortened(text, max_length))


def wrapped(text: str, width: int = 36) -> str:
    """Return a `label` in lines of about `width` characters, so that none of it is lost."""
    lines = maths.wrap(_shortened(text, 16 * width), width)
    return _escaped("\n".join(lines))


def _shortened(text: str, max_length: int) -> str:
    text = visible(text)
    is_whole = len(text) <= max_length or maths.has_formula(text)
    return text if is_whole else f"…{text[1 - max_length :]}"


def _escaped(text: str) -> str:
    return maths.as_typed(text, dollar="\\$")


def legend(axes: Axes, handles: Mapping[str, Artist | Container], inside: bool = False) -> None:
    """Add a legend for the handles, which are keyed by name, beside the plot or inside it."""
    texts = [wrapped(name, 44) for name in handles]
    place: dict[str, Any]
    owner: Any = axes
    if inside:
        place = {"loc": "best", "fontsize": 7}
    elif is_narrow(axes):  # There is no room beside it.
        owner = axes.figure
        lines = "\n".join(texts).splitlines()
        fitting = max(1, _NARROW_CHARACTERS // (6 + max(map(len, lines), default=0)))
        place = {"loc": "outside upper center", "fontsize": 7, "ncols": fitting}
        place |= {"columnspacing": 1.0, "handlelength": 1.4}
    else:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(texts) // 13}
    owner.legend(list(handles.values()), texts, handletextpad=0.6, **place)


def keep_in_view(axes: Axes, values: np.ndarray) -> None:
    """Cut the y axis off near these values. The interval of few seeds can be many times as high."""
    if not np.isclose(values.min(), values.max()):
        (low, high), room = axes.get_ylim(), np.ptp(values) / 4
        axes.set_ylim(max(low, values.min() - room), min(high, values.max() + room))


def inches(axes: Axes) -> float:
    """Return the width of a plot's figure."""
    return float(axes.figure.bbox.width / axes.figure.dpi)


def is_narrow(axes: Axes) -> bool:
    """Return whether a plot is about as wide as one column of a page."""
    return inches(axes) < 4.5


def render(plot: Plot, kind: str, size: tuple[float, float] | None = None) -> bytes:
    """Return a plot as a file. `kind` is "svg" or "pdf".

    With a `size` in inches it is for a paper, where the caption takes the place of a title.
    """
    file = io.BytesIO()
    style = _STYLE | ({"font.size": 8} if size else {})
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # About glyphs that only the browser has.
        width, height = size or plot.size
        height = max(height, plot.least_height) if size in PAPER_SIZES.values() else height
        canvas = Figure((width, height), layout="constrained")
        axes = canvas.add_subplot()
        plot.draw(axes)
        x_label, y_label = plot.x_label, plot.y_label
        if size is None:
            axes.set_title(label(plot.title, 90 if plot.is_wide else 38))
        elif not y_label:
            x_label, y_label = (x_label, plot.title) if x_label else (plot.title, "")
        axes.set_xlabel(wrapped(x_label, int(13 * width)))
        axes.set_ylabel(wrapped(y_label, int(11 * height)))
        if plot.note:
            note = wrapped(plot.note, int(20 * width))
            canvas.supxlabel(note, x=0.99, ha="right", size=6, color="#555555")
        canvas.savefig(
            file, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None}
        )
    return file.getvalue()


def formula(text: str, points: float) -> tuple[bytes, float]:
    """Return a formula as SVG in a font of this size, and how far it reaches below its line."""
    file, font = io.BytesIO(), FontProperties(size=points)
    with matplotlib.rc_context(_STYLE | {"svg.fonttype": "path"}):
        width, height, depth, *_ = MathTextParser("path").parse(f"${text}$", 72, font)
        canvas = Figure((max(1, width) / 72, max(1, height) / 72))
        canvas.text(0, depth / max(1, height), f"${text}$", fontproperties=font)
        canvas.savefig(file, format="svg", transparent=True, metadata={"Date": None})
    return file.getvalue(), float(depth)
