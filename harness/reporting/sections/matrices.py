"""The section on cross-play: self-play against cross-play for each setting, and the matrices."""

import functools
import itertools
import re
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Polygon

from harness.metrics import scores, uncertainty
from harness.metrics.scores import FOCAL
from harness.reporting import conditions, drawing
from harness.reporting.arms import Arm
from harness.reporting.blocks import Cell, Plot, Section, Table
from harness.reporting.cross_play import KINDS, Matrix, Player, describe_kinds
from harness.reporting.measurements import Pooled
from harness.reporting.options import ReportOptions

_RETURN = "Return per capita"
_MARK = "#d55e00"


def cross_play(
    matrices: Sequence[Matrix],
    pooled: Sequence[Pooled],
    arms: Sequence[Arm],
    options: ReportOptions,
) -> Section:
    """Return the section. `pooled` are the settings' means with each kind of partners."""
    section = Section("Cross-play")
    if not matrices:
        return section
    if any(each.scenario in KINDS for each in pooled):
        section.notes.append(f"{describe_kinds(pooled)}.")
        section.plots.append(_methods_plot(pooled, arms, options))
        section.tables.append(_methods_table(pooled, arms))
    section.notes.append(
        "A matrix has the return per capita of the row's policies, when the column's fill the "
        "other half of the slots or the other team. On the diagonal, a run plays with itself."
    )
    rows: list[list[Cell]] = []
    for number, matrix in enumerate(matrices, 1):
        title = "Cross-play" if number == 1 else f"Cross-play {number}"
        side = min(9.6, 4 + 0.45 * len(matrix.players))
        note = f"Played with {matrix.conditions}"
        if any(itertools.starmap(Player.trained_with, matrix.cells)):
            note += ". An orange corner marks training partners"
        draw = functools.partial(_draw_matrix, matrix)
        section.plots.append(
            Plot(title, title, draw, (side, 0.75 * side), note, "partner", "player", 2.8)
        )
        has_winners = scores.has_winners(matrix.cells.values())
        rows += [
            [
                *(cell["run"], cell["partner"], player.group, partner.group),
                "yes" if player.trained_with(partner) else None,
                *(cell["episodes"], cell[FOCAL], cell["standard_error"]),
                cell.get("win_rate") if has_winners else None,
                *(str(matrix.conditions), number if len(matrices) > 1 else None),
            ]
            for (player, partner), cell in matrix.cells.items()
        ]
    header = ["run", "partner", "setting", "partner's setting", "training partners", "episodes"]
    header += ["return per capita", "standard error", "win rate", "conditions", "matrix"]
    section.tables.append(Table("cross-play", header, rows, "Each pair", only_in_csv=header[2:4]))
    return section


def _methods_table(pooled: Sequence[Pooled], arms: Sequence[Arm]) -> Table:
    statistic = pooled[0].estimate["statistic"]
    rows: list[list[Cell]] = [
        [p.arm.label, p.scenario, e["runs"], e["value"], e["low"], e["high"], str(p.conditions)]
        for p in sorted(pooled, key=lambda each: (arms.index(each.arm), each.conditions))
        for e in [p.estimate]
    ]
    header = ["setting", "partners", "runs", uncertainty.NAMES[statistic][0], "95% low", "95% high"]
    caption = f"Cross-play by setting. {uncertainty.describe_method(statistic)}"
    return Table("cross-play-methods", [*header, "conditions"], rows, caption)


def _methods_plot(pooled: Sequence[Pooled], arms: Sequence[Arm], options: ReportOptions) -> Plot:
    drawn = [each for each in pooled if each.scenario in KINDS]
    drawn = [each for each in drawn if not each.conditions.is_outdated] or drawn
    shared = conditions.shared_phrases([each.conditions for each in drawn])
    series: dict[str, list[Pooled]] = {}
    for each in sorted(drawn, key=lambda each: arms.index(each.arm)):
        label = conditions.distinguished(each.arm.label, each.conditions, shared)
        series.setdefault(label, []).append(each)
    notes = [f"Played with {', '.join(shared)}"] if shared else []
    if any(len(each.members) > 1 for each in drawn):
        notes.append(uncertainty.describe_method(options.statistic))
    draw = functools.partial(_draw_methods, series, arms, options.seed_lines is not False)
    title, note = "Self-play against cross-play", ". ".join(notes)
    return Plot("cross-play-methods", title, draw, (9.6, 3.2), note, y_label=_RETURN)


def _draw_methods(
    series: dict[str, list[Pooled]], arms: Sequence[Arm], with_seeds: bool, axes: Axes
) -> None:
    """Draw a bar for each series and kind of partners, with its interval and its seeds."""
    kinds = [k for k in KINDS if any(p.scenario == k for own in series.values() for p in own)]
    owners = [own[0].arm for own in series.values()]
    width = 0.8 / max(2, len(series))
    handles = {}
    for index, (label, own) in enumerate(series.items()):
        style: dict[str, Any] = {"color": drawing.colour(arms.index(owners[index])), "ec": "white"}
        style["hatch"] = (None, "///", "...", "xx")[owners[:index].count(owners[index]) % 4]
        for each in own:
            x = kinds.index(each.scenario) + (index - (len(series) - 1) / 2) * width
            handles[label] = axes.bar(x, each.estimate["value"], width, **style)
            if each.estimate["low"] is not None:
                axes.plot([x, x], [each.estimate["low"], each.estimate["high"]], c="black", lw=1)
            if with_seeds and len(values := [member.value for member in each.members]) > 1:
                places = x + np.linspace(-0.3, 0.3, len(values)) * width
                axes.plot(places, values, "o", ms=2.5, mfc="white", mec="black", mew=0.5)
    seen = [member.value for own in series.values() for each in own for member in each.members]
    drawing.keep_in_view(axes, np.array([0, *seen]))
    axes.set_xticks(range(len(kinds)), [kind.replace(" ", "\n") for kind in kinds])
    axes.set_xlim(-0.5, len(kinds) - 0.5)
    axes.grid(False, axis="x")
    drawing.legend(axes, handles)


def _draw_matrix(matrix: Matrix, axes: Axes) -> None:
    players = matrix.players
    values = np.full((len(players), len(players)), np.nan)
    for (player, partner), cell in matrix.cells.items():
        row, column = players.index(player), players.index(partner)
        values[row, column] = np.nan if cell[FOCAL] is None else cell[FOCAL]
        if player.trained_with(partner):
            corner = np.array([(1, 0), (0.7, 0), (1, 0.3)]) + np.array([column, row])
            axes.add_patch(Polygon(corner, color=_MARK, lw=0, zorder=2))
    mesh = axes.pcolormesh(values, cmap="Blues")
    # A number needs about a third of an inch, in the two thirds of the figure that the names leave.
    if len(players) > 2 * drawing.inches(axes):
        axes.figure.colorbar(mesh, ax=axes, label=_RETURN.lower()).outline.set_visible(False)
    else:
        known = values[np.isfinite(values)].tolist() or [0.0]
        middle = statistics.fmean([min(known), max(known)])
        for (row, column), value in np.ndenumerate(values):
            text = f"{value:z.0f}" if abs(value) >= 100 else f"{value:z.3g}"
            if np.isfinite(value):
                ink = "white" if value > middle else "black"
                axes.text(
                    column + 0.5,
                    row + 0.5,
                    text,
                    ha="center",
                    va="center",
                    color=ink,
                    size=_size(axes),
                )
    _name_players(players, axes)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.grid(False)


def _name_players(players: Sequence[Player], axes: Axes) -> None:
    """Name each setting once on both axes, with its seeds' numbers nearer to the matrix."""
    names, middles, widths, seeds, start = [], [], [], {}, 0
    for name, members in itertools.groupby(players, lambda each: each.group):
        runs = [each.run for each in members]
        for place, run in enumerate(runs if len(runs) > 1 else (), start):
            seeds[place + 0.5] = drawing.label(str(run and run.summary.get("seed")))
        if start:
            axes.axhline(start, color="white", lw=2)
            axes.axvline(start, color="white", lw=2)
        names.append(name)
        middles.append(start + len(runs) / 2)
        widths.append(len(runs))
        start += len(runs)
    seeds = seeds if len(players) <= 6 * drawing.inches(axes) else {}
    # The characters that fit below each setting's columns. A formula is shorter than its source.
    rooms = [max(4, int(13 * drawing.inches(axes) * width / start)) for width in widths]
    below = list(map(drawing.wrapped, names, rooms))
    words = (re.sub(r"\\[a-zA-Z]+", "x", name).split() for name in names)
    if all(len(word) <= room for own, room in zip(words, rooms, strict=True) for word in own):
        axes.set_xticks(middles, below)
    else:
        tilt: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(middles, [drawing.label(name, 24) for name in names], **tilt)
    axes.set_yticks(middles, [drawing.wrapped(name, 16) for name in names])
    for axis in (axes.xaxis, axes.yaxis):
        axis.remove_overlapping_locs = False
        axis.set_ticks(list(seeds), list(seeds.values()), minor=True)
    axes.tick_params(which="major", length=0, pad=11 if seeds else 3, labelsize=_size(axes))
    axes.tick_params(which="minor", length=0, pad=2, labelsize=6, labelcolor="#555555")


def _size(axes: Axes) -> float:
    """Return the size of the font in a matrix."""
    return 6.5 if drawing.is_narrow(axes) else 8
