"""Sections of curves against env steps: returns, behaviour, social measures and learning."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker

from harness.metrics import uncertainty
from harness.metrics.episodes import value_of
from harness.metrics.scores import FOCAL
from harness.reporting import drawing
from harness.reporting.blocks import Cell, Plot, Section, Table
from harness.reporting.reading import Arm, Run
from harness.spec.criteria import BEHAVIOUR, ELO, RECENT_EPISODES, SOCIAL, SOCIAL_MEASURES

_WIDE = (9.6, 3.6)
_GRID_POINTS = 100
_MOST_PLOTS = 12
_MOST_SEEDS_DRAWN = 40
_MOST_IN_SMALL_LEGEND = 4

Reader = Callable[[Mapping[str, Any]], float | None]
# By label: the runs, and what to read in their lines.
Lines = Mapping[str, tuple[Sequence[Run], Reader]]


def returns(arms: Sequence[Arm]) -> Section:
    section = Section("Learning curves")
    main = _by_arm(arms, _metric("return_per_capita"))
    if not _has_points(main):
        section.notes.append("No episode has ended yet, so there is no return.")
        return section
    note = f"Each point is a mean over the last {RECENT_EPISODES} episodes of training."
    if any(len(arm.runs) > 1 for arm in arms):
        note += (
            " Thin lines are seeds. A thick one is their interquartile mean, in its 95% interval."
        )
    section.notes.append(note)
    section.plots.append(_plot("return", "Return per capita", main, _WIDE))
    policies = _names(arms, lambda line: line.get("policies", {}))
    if len(policies) > 1 and len(arms) == 1:
        each = {name: (arms[0].runs, _metric("return_per_capita", name)) for name in policies}
        section.plots.append(_plot("return-by-policy", "Return by policy", each, _WIDE))
    elif len(policies) > 1:
        readers = {f"Return of {name}": _metric("return_per_capita", name) for name in policies}
        _add_plots(section, "return", arms, readers)
    readers = {
        f"Evaluation: {name}": functools.partial(_evaluated, name)
        for name in _names(arms, lambda line: line.get("evaluation", {}))
    }
    rated = _names(arms, lambda line: line.get("self_play", {}).get("elo", {}))
    _add_plots(section, "evaluation", arms, readers)
    _add_plots(section, "elo", arms, {f"Elo of {name}": _metric(ELO, name) for name in rated})
    return section


def behaviour(arms: Sequence[Arm]) -> Section:
    section = Section("Behaviour", ["Events per player and episode."])
    events = _names(arms, lambda line: line.get("behaviour", {}))
    _add_plots(section, "behaviour", arms, {name: _metric(BEHAVIOUR + name) for name in events})
    return section


def social(arms: Sequence[Arm]) -> Section:
    note = (
        "Efficiency is everyone's reward per env step. Equality is one minus the Gini coefficient "
        "of returns. Sustainability is how late in the episode rewards come, from 0 to 1. Peace is "
        "the share of the time that players are not zapped out of play."
    )
    section = Section("Social measures", [note])
    readers = {name.capitalize(): _metric(SOCIAL + name) for name in SOCIAL_MEASURES}
    _add_plots(section, "social", arms, readers)
    return section


def learning(arms: Sequence[Arm]) -> Section:
    section = Section("Learning", ["Losses are means over the policies that learned."])
    losses = ("entropy", "value_loss", "explained_variance", "kl", "q")
    readers: dict[str, Reader] = {name: functools.partial(_over_policies, name) for name in losses}
    readers["env_steps_per_second"] = _metric("env_steps_per_second")
    _add_plots(section, "learning", arms, readers)
    return section


def as_table(arms: Sequence[Arm]) -> Table:
    columns = {"return_per_capita": _metric("return_per_capita")}
    for name in _names(arms, lambda line: line.get("policies", {})):
        columns[f"return_per_capita/{name}"] = _metric("return_per_capita", name)
    others = [BEHAVIOUR + name for name in _names(arms, lambda line: line.get("behaviour", {}))]
    columns |= {name: _metric(name) for name in [*others, *(SOCIAL + s for s in SOCIAL_MEASURES)]}
    rows: list[list[Cell]] = [
        [arm.label, run.label, line["env_steps"], *(read(line) for read in columns.values())]
        for arm in arms
        for run in arm.runs
        for line in run.lines
    ]
    return Table("curves", ["setting", "run", "env_steps", *columns], rows, is_shown=False)


def _add_plots(
    section: Section, stem: str, arms: Sequence[Arm], readers: Mapping[str, Reader]
) -> None:
    lines = {title: _by_arm(arms, read) for title, read in readers.items()}
    titles = [title for title in lines if _has_points(lines[title])]
    section.plots += [_plot(f"{stem}-{t}", t, lines[t]) for t in titles[:_MOST_PLOTS]]
    if left_out := titles[_MOST_PLOTS:]:
        section.notes.append(f"Not drawn, for lack of room: {', '.join(left_out)}.")


def _plot(name: str, title: str, lines: Lines, size: tuple[float, float] = Plot.size) -> Plot:
    """Only a wide one shows each seed."""
    return Plot(name, title, functools.partial(_draw, lines, size == _WIDE), size)


def _draw(lines: Lines, is_wide: bool, axes: Any) -> None:
    handles, phase_starts = {}, set()
    for index, (name, (runs, read)) in enumerate(lines.items()):
        style = {"color": drawing.colour(index)}
        dashes = ("-", "--", ":")[index // drawing.MOST_COLOURS % 3]
        if not (curves := [curve for run in runs if len(curve := _curve(run, read))]):
            continue
        phase_starts |= set(runs[0].phase_starts)
        x, y = curves[0].T
        if len(curves) > 1:
            x, values = _on_one_grid(curves)
            y = uncertainty.interquartile_mean(values)
            if len(x):
                axes.fill_between(x, *uncertainty.interval(values), alpha=0.18, lw=0, **style)
            if (is_wide and len(curves) * len(lines) <= _MOST_SEEDS_DRAWN) or not len(x):
                for curve in curves:
                    axes.plot(*curve.T, alpha=0.55, lw=0.6, **style)
        marker = "o" if len(x) < 12 else None
        (handles[name],) = axes.plot(x, y, lw=1.7, ls=dashes, marker=marker, ms=3, **style)
    for start in sorted(phase_starts)[:20]:
        axes.axvline(start, color="#999999", lw=0.8, ls=":")
    axes.set_xlabel("env steps")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(8 if is_wide else 4))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if is_wide and len(lines) > 1:
        drawing.legend(axes, handles)
    elif 1 < len(lines) <= _MOST_IN_SMALL_LEGEND:
        drawing.legend(axes, handles, inside=True)


def _on_one_grid(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Only where every run has been, so that the mean is always of the same runs."""
    start, end = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    count = min(_GRID_POINTS, *map(len, curves)) if start <= end else 0
    grid = np.linspace(start, end, count)
    return grid, np.stack([np.interp(grid, *curve.T) for curve in curves], axis=1)


def _curve(run: Run, read: Reader) -> np.ndarray:
    points = [(line["env_steps"], value) for line in run.lines if (value := read(line)) is not None]
    return np.array(points, float)


def _by_arm(arms: Sequence[Arm], read: Reader) -> Lines:
    return {arm.label: (arm.runs, read) for arm in arms}


def _has_points(lines: Lines) -> bool:
    return any(len(_curve(run, read)) for runs, read in lines.values() for run in runs)


def _names(arms: Sequence[Arm], within: Callable[[Mapping[str, Any]], Iterable[str]]) -> list[str]:
    lines = (line for arm in arms for run in arm.runs for line in run.lines)
    return list(dict.fromkeys(name for line in lines for name in within(line)))


def _metric(name: str, policy: str | None = None) -> Reader:
    return lambda line: value_of(line, name, policy)


def _evaluated(scenario: str, line: Mapping[str, Any]) -> float | None:
    value: float | None = line.get("evaluation", {}).get(scenario, {}).get(FOCAL)
    return value


def _over_policies(name: str, line: Mapping[str, Any]) -> float | None:
    values = [own[name] for own in line.get("policies", {}).values() if own.get(name) is not None]
    return sum(values) / len(values) if values else None
