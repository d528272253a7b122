"""The section on line-ups, as Schelling diagrams."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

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
                axes = "other players who are the run's", "return"
                section.plots.append(
                    Plot(f"schelling-{title}", title, draw, (3.4, 2.7), note, *axes)
                )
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
            by_count[entry["players"]] = max(entry, earlier, key=lambda e: conditions.size_of([e]))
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
    drawing.legend(axes, handles, inside=True)
