"""The section on a run's scores against the env steps for which its weights were trained."""

import functools
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from harness.metrics import scores
from harness.metrics.scores import FOCAL, ScenarioScores
from harness.reporting import drawing
from harness.reporting.blocks import Cell, Plot, Section, Table
from harness.reporting.reading import Arm, Run

SUBSTRATE = "substrate score"
# By env steps: a score and its standard error.
Curve = dict[int, tuple[float, float | None]]


def curves_of(run: Run) -> dict[str, Curve]:
    """Return a run's curve for the substrate's score and each scenario, if a checkpoint was scored.

    The latest weights count as a checkpoint. Greedy and sampled play are not mixed.
    """
    stored = [each for each in run.evaluations if each.entries and each.data["weights"] != "best"]
    if not (checkpoints := [each for each in stored if each.is_of_checkpoint]):
        return {}
    curves: dict[str, Curve] = {}
    alike = [each for each in stored if each.data["greedy"] == checkpoints[-1].data["greedy"]]
    # Where there are several results for one point, the one with the most episodes comes last.
    for each in sorted(alike, key=lambda each: max(e["episodes"] for e in each.entries)):
        env_steps = max(each.data["env_steps"].values(), default=0)
        entries: Sequence[ScenarioScores] = each.entries
        is_changed = any(map(scores.changes_game, each.data["settings"]))
        if (score := each.data["substrate_score"]) is not None and not is_changed:
            error = scores.substrate_error(entries, each.data["substrate_scenarios"])
            curves.setdefault(SUBSTRATE, {})[env_steps] = score, error
        for entry in (entry for entry in entries if entry[FOCAL] is not None):
            point = entry[FOCAL], entry["standard_error"]
            curves.setdefault(entry["scenario"], {})[env_steps] = point
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def against_steps(arms: Sequence[Arm]) -> Section:
    """Return the section, with a plot for each scenario that was played at two points or more."""
    section = Section("Scores of checkpoints")
    # By scenario, and then by the arm's index and label: each run's curve.
    plotted: dict[str, dict[tuple[int, str], list[Curve]]] = {}
    rows: list[list[Cell]] = []
    for index, arm in enumerate(arms):
        for run in arm.runs:
            for name, curve in curves_of(run).items():
                rows += [[name, run.label, at, *point] for at, point in curve.items()]
                if len(curve) > 1:
                    plotted.setdefault(name, {}).setdefault((index, arm.label), []).append(curve)
    for name in sorted(plotted, key=lambda name: (name != SUBSTRATE, len(name), name)):
        draw = functools.partial(_draw, plotted[name], len(arms) > 1)
        section.plots.append(Plot(f"checkpoints-{name}", name, draw))
    if rows:
        header = ["scenario", "run", "env steps", "score", "standard error"]
        caption = "A scenario's score is its focal return per capita"
        section.tables.append(Table("checkpoints", header, rows, caption))
    return section


def _draw(arms: Mapping[tuple[int, str], Sequence[Curve]], with_legend: bool, axes: Axes) -> None:
    """Draw each run's curve in its arm's colour, with bars of two standard errors each way."""
    handles = {}
    for (index, label), curves in arms.items():
        for curve in curves:
            values = [value for value, _ in curve.values()]
            margins = [2 * (error or 0) for _, error in curve.values()]
            colour = drawing.colour(index)
            handles[label] = axes.errorbar(
                list(curve), values, margins, fmt="o-", ms=3, color=colour
            )
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("env steps")
    if with_legend:
        drawing.legend(axes, handles, inside=True)
