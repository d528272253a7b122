"""What the flags of `report` choose about its figures and tables."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

# In inches: one column and both columns of the usual two-column page.
PAPER_SIZES = {"column": (3.25, 2.4), "page": (6.75, 2.6)}
_SMALLEST, _LARGEST = 1.5, 30


@dataclass(frozen=True)
class ReportOptions:
    """The defaults give the report that a run writes for itself."""

    # A name for each folder that is given, or for each setting in them.
    labels: Sequence[str] = ()
    # The only metrics to plot and to put in the tables for a paper.
    metrics: Sequence[str] = ()
    # The width of a moving average over the curves, in env steps.
    smoothing: int = 0
    # Over seeds: "mean" or "iqm".
    statistic: Literal["mean", "iqm"] = "mean"
    # The format of the figures' files, "svg" or "pdf", and their size in inches.
    figures: str = "svg"
    size: tuple[float, float] | None = None
    # Other texts for the figures' axes, by the text that each replaces.
    axis_labels: Mapping[str, str] = field(default_factory=dict)
    # Whether each seed is drawn. By default that is done where there is room.
    seed_lines: bool | None = None


def parse_size(text: str) -> tuple[float, float]:
    """Return a figure's width and height in inches, or raise `ValueError`."""
    text = text.strip().lower()
    if text in PAPER_SIZES:
        return PAPER_SIZES[text]
    if sides := re.fullmatch(r"(\d+\.?\d*) *[x×*] *(\d+\.?\d*) *(?:in)?", text):
        width, height = map(float, sides.groups())
        if min(width, height) >= _SMALLEST and max(width, height) <= _LARGEST:
            return width, height
    raise ValueError(
        f"must be column, page, or inches from {_SMALLEST} to {_LARGEST} such as 3.5x2.5, "
        f"not {text!r}"
    )
