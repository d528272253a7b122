"""Sections on runs that played together: cross-play, and line-ups as Schelling diagrams."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.metrics import scores
from harness.metrics.scores import FOCAL, ScenarioScores
from harness.reporting import drawing
from harness.reporting.blocks import Cell, Plot, Section, Table
from harness.reporting.reading import Run
from harness.spec.blocks.reporting import OWN
from harness.store.evaluations import StoredEvaluation
from harness.text import figure

_BACKGROUND = "background_per_capita_return"
# The columns of the table of line-ups.
_COLUMNS = {
    "players": "players",
    "partner's players": "partner_players",
    "episodes": "episodes",
    "return": FOCAL,
    "standard error": "standard_error",
    "partner's return": _BACKGROUND,
    "its standard error": "background_standard_error",
}


def cross_play(stored: Sequence[StoredEvaluation]) -> Section:
    """Return the section on the newest cross-play matrix among these evaluations."""
    section = Section("Cross-play")
    if not (matrices := [each.data for each in stored if each.data.get("cross_play")]):
        return section
    newest = max(matrices, key=lambda data: data["made"])
    cells = newest["cross_play"]
    names = newest["runs"]
    section.notes.append(
        "The return per capita of the row's policies, when the column's fill the other half of "
        "the slots or the other team. On the diagonal, a run plays with itself."
    )
    side = min(9.6, 3.2 + 0.7 * len(names))
    draw = functools.partial(_draw_matrix, names, cells)
    section.plots.append(Plot("cross-play", "Cross-play", draw, (max(side, 4.6), side * 0.72)))
    keys = ["run", "partner", "episodes", FOCAL, "standard_error", "win_rate"]
    rows = [[cell.get(key) for key in keys] for cell in cells]
    header = ["run", "partner", "episodes", "return per capita", "standard error", "win rate"]
    section.tables.append(Table("cross-play", header, rows))
    return section


def line_ups(runs: Sequence[Run]) -> Section:
    """Return the section with a Schelling diagram for each run and each partner that it played."""
    section = Section("Line-ups")
    rows: list[list[Cell]] = []
    for run in runs:
        for (partner, game), entries in _latest_line_ups(run).items():
            title = f"{run.label} and {partner}{game.removeprefix(OWN)}"
            draw = functools.partial(_draw_schelling, run.label, partner, entries)
            section.plots.append(Plot(f"schelling-{title}", title, draw))
            rows += [[run.label, partner, game, *map(e.get, _COLUMNS.values())] for e in entries]
    if rows:
        section.notes.append(
            "A Schelling diagram shows what one player earns as the run's policy and as the "
            "partner, against how many of the other players are the run's. The bars are two "
            "standard errors each way."
        )
        header = ["run", "partner", "game", *_COLUMNS]
        section.tables.append(Table("line-ups", header, rows, "Returns are per capita"))
    return section


def _latest_line_ups(run: Run) -> dict[tuple[str, str], list[ScenarioScores]]:
    """Return the entries by (partner, game), from the evaluations that played as the latest did."""
    groups: dict[tuple[str, str], list[StoredEvaluation]] = {}
    for each in (each for each in run.evaluations if each.data.get("line_ups")):
        game = scores.row_name(OWN, each.data["settings"])
        groups.setdefault((each.data["runs"][1], game), []).append(each)
    latest = {}
    for key, stored in groups.items():
        same = [each for each in stored if each.has_players_of(stored[-1])]
        found = sorted(
            (e for each in same for e in each.data["line_ups"]), key=lambda e: e["episodes"]
        )
        by_count = {entry["players"]: entry for entry in found}
        latest[key] = [by_count[count] for count in sorted(by_count)]
    return latest


def schelling_curves(entries: Sequence[ScenarioScores]) -> list[list[tuple[int, float, float]]]:
    """Return the run's and the partner's points: (others who are the run's, return, its error)."""
    return [
        [(e["players"] - own, e[key], e[error] or 0) for e in entries if e[key] is not None]
        for own, key, error in [
            (1, FOCAL, "standard_error"),
            (0, _BACKGROUND, "background_standard_error"),
        ]
    ]


def _draw_schelling(run: str, partner: str, entries: Sequence[ScenarioScores], axes: Axes) -> None:
    handles = {}
    names = [run, f"{partner} (partner)"]
    for index, (name, points) in enumerate(zip(names, schelling_curves(entries), strict=True)):
        if points:
            others, returns, errors = np.array(points).T
            colour = drawing.colour(index)
            handles[name] = axes.errorbar(others, returns, 2 * errors, fmt="o-", ms=4, color=colour)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("other players who are the run's")
    axes.set_ylabel("return")
    drawing.legend(axes, handles, inside=True)


def _draw_matrix(names: Sequence[str], cells: Sequence[Mapping[str, Any]], axes: Axes) -> None:
    values = np.full((len(names), len(names)), np.nan)
    for cell in (cell for cell in cells if cell[FOCAL] is not None):
        values[names.index(cell["run"]), names.index(cell["partner"])] = cell[FOCAL]
    known = values[np.isfinite(values)].tolist() or [0.0]
    axes.pcolormesh(values, cmap="Blues", edgecolors="white")
    middle = statistics.fmean([min(known), max(known)])
    for (row, column), value in np.ndenumerate(values):
        if np.isfinite(value) and len(names) <= 12:
            ink = "white" if value > middle else "black"
            axes.text(column + 0.5, row + 0.5, figure(value), ha="center", va="center", color=ink)
    ticks = np.arange(len(names)) + 0.5
    labels = [drawing.label(name, 24) for name in names]
    axes.set_xticks(ticks, labels, rotation=30, ha="right")
    axes.set_yticks(ticks, labels)
    axes.set_xlabel("partner")
    axes.invert_yaxis()
    axes.grid(False)
