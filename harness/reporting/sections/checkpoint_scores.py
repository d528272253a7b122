"""The section on a run's scores against the env steps for which its weights were trained."""

import dataclasses
import functools
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from harness.reporting import conditions, drawing
from harness.reporting.arms import Arm
from harness.reporting.blocks import Cell, Plot, Section, Table
from harness.reporting.conditions import Conditions
from harness.reporting.measurements import RETURN, SUBSTRATE, TRAINING, Measurement, Measurements
from harness.reporting.reading import Run

# One run's measurements that differ only in how far the weights had been trained.
Curve = list[Measurement]
_DASHES = ("-", "--", ":", "-.")


def against_steps(drawn: Sequence[Arm], measured: Measurements) -> Section:
    """Return the section, with a plot for each scenario that was played at two points or more."""
    section = Section("Scores of checkpoints")
    # By name and table, as scores on two scales cannot share an axis.
    plotted: dict[tuple[str, str], list[Curve]] = {}
    rows: list[list[Cell]] = []
    for (_, scenario, how), curve in _curves(measured).items():
        name = "substrate score" if scenario == SUBSTRATE else scenario
        rows += [
            [name, each.run.label, each.env_steps, each.value, each.standard_error, str(how)]
            for each in curve
        ]
        if len(curve) > 1 and curve[0].arm in drawn:
            plotted.setdefault((name, how.table), []).append(curve)
    for name, table in sorted(plotted, key=lambda key: (not key[1], len(key[0]), key[0])):
        curves = plotted[name, table]
        shared = conditions.shared_phrases([_how(curve[0]) for curve in curves])
        note = f"Each line is one run{', '.join(['', *shared])}. Bars are two standard errors"
        draw = functools.partial(_draw, drawn, curves, shared)
        section.plots.append(Plot(f"checkpoints-{name}", name, draw, (3.4, 2.6), note, "env steps"))
    if rows:
        header = ["scenario", "run", "env steps", "score", "standard error", "conditions"]
        caption = "A scenario's score is its focal return per capita"
        section.tables.append(Table("checkpoints", header, rows, caption))
    return section


def _curves(measured: Measurements) -> dict[tuple[Run, str, Conditions], Curve]:
    """Return the curves of the runs of which earlier weights were scored, by env steps."""
    scores = [
        each
        for each in sorted(measured.rows, key=lambda each: each.env_steps)
        if each.scenario == SUBSTRATE or (each.metric == RETURN and each.scenario != TRAINING)
    ]
    runs = {each.run for each in scores if each.conditions.is_outdated}
    curves: dict[tuple[Run, str, Conditions], Curve] = {}
    for each in (each for each in scores if each.run in runs):
        curves.setdefault((each.run, each.scenario, _how(each)), []).append(each)
    return curves


def _how(measurement: Measurement) -> Conditions:
    """Return the conditions without the weights' age. The best weights are no checkpoint's."""
    how = measurement.conditions
    return dataclasses.replace(how, weights="best weights" if how.is_of_best else "")


def _draw(arms: Sequence[Arm], curves: Sequence[Curve], shared: Sequence[str], axes: Axes) -> None:
    """Draw each curve in its arm's colour, with dashes for each other way of evaluating."""
    handles = {}
    ways = list(dict.fromkeys(_how(curve[0]) for curve in curves))
    for curve in curves:
        arm, how = curve[0].arm, _how(curve[0])
        handles[conditions.distinguished(arm.label, how, shared)] = axes.errorbar(
            [each.env_steps for each in curve],
            [each.value for each in curve],
            [2 * (each.standard_error or 0) for each in curve],
            fmt=f"o{_DASHES[ways.index(how) % len(_DASHES)]}",
            ms=3,
            color=drawing.colour(arms.index(arm)),
        )
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if len(arms) > 1 or len(handles) > 1:
        drawing.legend(axes, handles, inside=True)
