"""Fixtures for the tests of reports."""

import pytest
from matplotlib.figure import Figure

from harness.reporting import drawing


@pytest.fixture
def unrendered_figures(monkeypatch):
    """Run each plot's drawing code, but skip its layout and rendering, which take seconds."""

    def draw_only(plot, kind, size=None):
        axes.set_autoscaley_on(True)
        plot.draw(axes)
        return b""

    axes = Figure().add_subplot()
    monkeypatch.setattr(drawing, "render", draw_only)
