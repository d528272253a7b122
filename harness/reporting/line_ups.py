"""Sections on runs that played together: cross-play, and line-ups as Schelling diagrams."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.metrics import scores
from harness.metrics.scores import FOCAL, ScenarioScores
from harness.reporting import conditions, drawing
from harness.reporting.blocks import Cell, Plot, Section, Table
from harness.reporting.conditions import Conditions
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


def cross_play(stored: Sequence[StoredEvaluation], runs: Sequence[Run]) -> Section:
    """Return the section with a matrix for each set of weights and each way of playing them."""
    section = Section("Cross-play")
    fullest: dict[Any, StoredEvaluation] = {}
    matrices = [each for each in stored if each.data.get("cross_play")]
    for each in sorted(matrices, key=lambda e: (*_size(e.data["cross_play"]), e.data["made"])):
        who = frozenset(conditions.identity_of(side, each) for side in each.sides)
        fullest[who, conditions.of_cross_play(each, runs).without("cut")] = each
    keys = ["run", "partner", "episodes", FOCAL, "standard_error", "win_rate"]
    rows: list[list[Cell]] = []
    for number, each in enumerate(sorted(fullest.values(), key=lambda e: e.data["made"])[::-1], 1):
        names, cells = each.data["runs"], each.data["cross_play"]
        how = str(conditions.of_cross_play(each, runs))
        title = "Cross-play" if number == 1 else f"Cross-play {number}"
        side = min(9.6, 3.2 + 0.7 * len(names))
        draw = functools.partial(_draw_matrix, names, cells)
        size = (max(side, 4.6), side * 0.72 + 0.3)
        section.plots.append(Plot(title, title, draw, size, f"Played with {how}"))
        matrix = number if len(fullest) > 1 else None
        rows += [[*map(cell.get, keys), how, matrix] for cell in cells]
    if rows:
        section.notes.append(
            "The return per capita of the row's policies, when the column's fill the other half of "
            "the slots or the other team. On the diagonal, a run plays with itself."
        )
        header = ["run", "partner", "episodes", "return per capita", "standard error", "win rate"]
        section.tables.append(Table("cross-play", [*header, "conditions", "matrix"], rows))
    return section


def line_ups(runs: Sequence[Run], drawn: Sequence[Run]) -> Section:
    """Return the section with a Schelling diagram for each run, partner and way of playing."""
    section = Section("Line-ups")
    rows: list[list[Cell]] = []
    names = conditions.partner_names([each for run in runs for each in run.evaluations])
    for run in runs:
        for (partner, game, how), entries in _diagrams(run, names).items():
            title = f"{run.label} and {partner}{game.removeprefix(OWN)}"
            draw = functools.partial(_draw_schelling, run.label, partner, entries)
            note = f"{title}. Played with {how}"
            if run in drawn:
                section.plots.append(Plot(f"schelling-{title}", title, draw, (3.4, 2.7), note))
            rows += [
                [run.label, partner, game, *map(each.get, _COLUMNS.values()), str(how)]
                for each in entries
            ]
    if rows:
        section.notes.append(
            "A Schelling diagram shows what one player earns as the run's policy and as the "
            "partner, against how many of the other players are the run's. The bars are two "
            "standard errors each way."
        )
        header = ["run", "partner", "game", *_COLUMNS, "conditions"]
        section.tables.append(Table("line-ups", header, rows, "Returns are per capita"))
    return section


def _size(entries: Sequence[ScenarioScores]) -> tuple[int, int]:
    """Return the number of episodes that ran to their end, and the number of all."""
    episodes = sum(each["episodes"] for each in entries)
    return episodes - sum(each["cut_short"] for each in entries), episodes


def _diagrams(
    run: Run, names: Mapping[Path, str]
) -> dict[tuple[str, str, Conditions], list[ScenarioScores]]:
    """Return a run's line-ups by (partner, game, conditions): the fullest for each number."""
    found: dict[tuple[str, str, Conditions], dict[int, ScenarioScores]] = {}
    for each in (each for each in run.evaluations if each.folder in names):
        entries = each.data["line_ups"]
        how = conditions.of_evaluation(run, each, max(entries, key=lambda e: e["cut_short"]))
        game = scores.row_name(OWN, each.data["game_changes"])
        by_count = found.setdefault((names[each.folder], game, how), {})
        for entry in entries:
            earlier = by_count.get(entry["players"], entry)
            by_count[entry["players"]] = max(entry, earlier, key=lambda e: _size([e]))
    return {key: [own[count] for count in sorted(own)] for key, own in found.items()}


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
