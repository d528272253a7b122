"""Sections of curves against env steps: returns, behaviour, social measures and learning."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from harness.metrics import uncertainty
from harness.metrics.episodes import value_of
from harness.reporting import conditions, drawing
from harness.reporting.arms import Arm
from harness.reporting.blocks import Cell, Plot, Section, Table
from harness.reporting.measures import EVALUATION, learning_metrics, read_metric, title_of
from harness.reporting.options import ReportOptions
from harness.reporting.reading import POINTS, Run
from harness.spec.blocks.criteria import BEHAVIOUR, ELO, RECENT_EPISODES, SOCIAL, SOCIAL_MEASURES

_WIDE = (9.6, 3.6)
_SELDOM_WANTED = ("policy_loss", "clipped", "replay_size", "temperature", "reward_factor")
_MAX_PLOTS = 12
_MAX_SEEDS_DRAWN = 40
_MAX_IN_SMALL_LEGEND = 4

# Reads one value from a line of metrics.jsonl.
Reader = Callable[[Mapping[str, Any]], float | None]
# The curves of one plot, by label: the runs to average, and the value to read.
Series = Mapping[str, tuple[Sequence[Run], Reader]]


def chosen(arms: Sequence[Arm], metrics: Sequence[str], options: ReportOptions) -> Section:
    """Return the section with a wide plot of each of these metrics."""
    section = Section("Learning curves", [_method(arms, options)])
    for name in metrics:
        section.plots.append(_plot(name, title_of(name), _series(arms, name), options, _WIDE))
    return section


def returns(arms: Sequence[Arm], options: ReportOptions) -> Section:
    """Return the section on returns in training, periodic evaluations and Elo ratings."""
    section = Section("Learning curves")
    main = _by_arm(arms, _metric("return_per_capita"))
    if not _has_points(main):
        section.notes.append("No episode has ended yet, so there is no return.")
        return section
    section.notes.append(_method(arms, options))
    section.plots.append(_plot("return", "Return per capita", main, options, _WIDE))
    policies = _names(arms, lambda line: line.get("policies", {}))
    readers = {name: _metric("return_per_capita", name) for name in policies}
    if len(policies) > 1 and len(arms) == 1:
        by_policy = {name: (arms[0].runs, read) for name, read in readers.items()}
        plot = _plot("return-by-policy", "Return by policy", by_policy, options, _WIDE)
        section.plots.append(plot)
    elif len(policies) > 1:
        series = {f"Return of {name}": _by_arm(arms, read) for name, read in readers.items()}
        _add_plots(section, "return", series, options)
    played = _names(arms, lambda line: line.get("evaluation", {}))
    series = {f"Evaluation: {name}": _series(arms, EVALUATION + name) for name in played}
    _add_plots(section, "evaluation", series, options)
    rated = _names(arms, lambda line: line.get("self_play", {}).get("elo", {}))
    series = {f"Elo of {name}": _by_arm(arms, _metric(ELO, name)) for name in rated}
    _add_plots(section, "elo", series, options)
    return section


def by_substrate(
    runs: Mapping[str, Mapping[str, Sequence[Run]]], metric: str, options: ReportOptions
) -> Section:
    """Return the section with a small plot for each substrate, from its runs by their label."""
    title, read = title_of(metric), functools.partial(read_metric, metric)
    section = Section(f"{title} in training")
    for substrate, own in runs.items():
        if _has_points(series := {label: (each, read) for label, each in own.items()}):
            plot = _plot(f"{metric}-{substrate}", substrate, series, options)
            section.plots.append(dataclasses.replace(plot, y_label=title))
    return section


def behaviour(arms: Sequence[Arm], options: ReportOptions) -> Section:
    """Return the section with a curve for each kind of event."""
    section = Section("Behaviour", ["Events per player and episode."])
    events = _names(arms, lambda line: line.get("behaviour", {}))
    series = {name: _series(arms, BEHAVIOUR + name) for name in events}
    _add_plots(section, "behaviour", series, options)
    return section


def social(arms: Sequence[Arm], options: ReportOptions) -> Section:
    """Return the section with a curve for each social measure."""
    note = (
        "Efficiency is everyone's reward per env step. Equality is one minus the Gini coefficient "
        "of returns. Sustainability is how late in the episode rewards come, from 0 to 1. Peace is "
        "the share of the time that players are not zapped out of play."
    )
    section = Section("Social measures", [note])
    series = {name.capitalize(): _series(arms, SOCIAL + name) for name in SOCIAL_MEASURES}
    _add_plots(section, "social", series, options)
    return section


def learning(arms: Sequence[Arm], options: ReportOptions) -> Section:
    """Return the section on losses and speed."""
    section = Section("Learning", ["Losses are means over the policies that learned."])
    names = [name for name in learning_metrics(arms) if name not in _SELDOM_WANTED]
    series = {name: _series(arms, name) for name in [*names, "env_steps_per_second"]}
    _add_plots(section, "learning", series, options)
    return section


def as_table(arms: Sequence[Arm], metrics: Sequence[str] = ()) -> Table:
    """Return the points of the curves of returns, behaviour and social measures, for a CSV file."""
    columns = {"return_per_capita": _metric("return_per_capita")}
    for name in _names(arms, lambda line: line.get("policies", {})):
        columns[f"return_per_capita/{name}"] = _metric("return_per_capita", name)
    others = [BEHAVIOUR + name for name in _names(arms, lambda line: line.get("behaviour", {}))]
    columns |= {name: _metric(name) for name in [*others, *(SOCIAL + s for s in SOCIAL_MEASURES)]}
    columns |= {name: functools.partial(read_metric, name) for name in metrics}
    rows: list[list[Cell]] = [
        [arm.label, run.label, line["env_steps"], *(read(line) for read in columns.values())]
        for arm in arms
        for run in arm.runs
        for line in run.lines
    ]
    return Table("curves", ["setting", "run", "env_steps", *columns], rows, is_shown=False)


def _method(arms: Sequence[Arm], options: ReportOptions) -> str:
    """Return the sentences that say what the curves' points and lines are."""
    note = (
        f"Each point is a mean over the last {RECENT_EPISODES} episodes, or as many as had ended."
    )
    if width := arms[0].runs[0].smoothing:
        note += f" The curves are then averaged over {width:,} env steps around each point."
    if any(len(arm.runs) > 1 for arm in arms):
        name, method = uncertainty.NAMES[options.statistic]
        note += f" A thick line is the seeds' {name}, in its 95% interval ({method})."
        note += "" if options.seed_lines is False else " Thin lines are seeds."
    return note


def _add_plots(
    section: Section, stem: str, series: Mapping[str, Series], options: ReportOptions
) -> None:
    """Add a small plot for each title's series that has points, as far as there is room."""
    titles = [title for title in series if _has_points(series[title])]
    for title in titles[:_MAX_PLOTS]:
        # These need not have the series of the main plot, whose legend the small ones rely on.
        needs_legend = stem == "evaluation" and len(series[title]) > _MAX_IN_SMALL_LEGEND
        size = _WIDE if needs_legend else Plot.size
        section.plots.append(_plot(f"{stem}-{title}", title, series[title], options, size))
    if left_out := titles[_MAX_PLOTS:]:
        section.notes.append(f"Not drawn, for lack of room: {', '.join(left_out)}.")


def _plot(
    name: str,
    title: str,
    series: Series,
    options: ReportOptions,
    size: tuple[float, float] = Plot.size,
) -> Plot:
    """Return a plot of the series. By default, only a wide plot shows each seed."""
    is_pooled = any(len(runs) > 1 for runs, _ in series.values())
    notes = [uncertainty.describe_method(options.statistic)] if is_pooled else []
    # A plot of one series has no legend, but its label may say what is unusual about it.
    notes += [label for label in series if len(series) == 1 and label.endswith(")")]
    draw = functools.partial(_draw, series, options, size == _WIDE)
    return Plot(name, title, draw, size, ". ".join(notes), "env steps")


def _draw(series: Series, options: ReportOptions, is_wide: bool, axes: Axes) -> None:
    handles = {}
    phase_starts: set[int] = set()
    drawn: list[np.ndarray] = []
    for index, (name, (runs, read)) in enumerate(series.items()):
        style: dict[str, Any] = {"color": drawing.colour(index)}
        dashes = ("-", "--", ":")[index // drawing.COLOUR_COUNT % 3]
        if not (curves := [curve for run in runs if len(curve := _curve(run, read))]):
            continue
        phase_starts |= set(runs[0].phase_starts)
        drawn += curves
        x, y = curves[0].T
        if len(curves) > 1:
            x, values = _on_one_grid(curves)
            y, ends = uncertainty.summarise(values, options.statistic) if len(x) else (x, None)
            if ends:
                axes.fill_between(x, *ends, alpha=0.18, lw=0, **style)
            has_room = is_wide and len(curves) * len(series) <= _MAX_SEEDS_DRAWN
            if (has_room if options.seed_lines is None else options.seed_lines) or not len(x):
                for curve in curves:
                    axes.plot(*curve.T, alpha=0.55, lw=0.6, **style)
        marker = "o" if len(x) < 12 else None
        (handles[name],) = axes.plot(x, y, lw=1.7, ls=dashes, marker=marker, ms=3, **style)
    for start in sorted(phase_starts)[:20]:
        axes.axvline(start, color="#999999", lw=0.8, ls=":")
    if drawn:
        drawing.keep_in_view(axes, np.concatenate(drawn)[:, 1])
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4 if drawing.is_narrow(axes) else 8))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if is_wide and len(series) > 1:
        drawing.legend(axes, handles)
    elif 1 < len(series) <= _MAX_IN_SMALL_LEGEND:
        drawing.legend(axes, handles, inside=True)


def _on_one_grid(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return env steps as [points], and the curves' values there as [points, curves].

    The grid covers only the range that all curves share, so a mean is always of the same runs.
    """
    start = max(curve[0, 0] for curve in curves)
    end = min(curve[-1, 0] for curve in curves)
    count = min(POINTS, *map(len, curves)) if start <= end else 0
    grid = np.linspace(start, end, count)
    return grid, np.stack([np.interp(grid, *curve.T) for curve in curves], axis=1)


def _curve(run: Run, read: Reader) -> np.ndarray:
    """Return (env steps, value) pairs as [points, 2]."""
    points = [(line["env_steps"], value) for line in run.lines if (value := read(line)) is not None]
    curve = np.array(points, float)
    if run.smoothing and len(curve):
        x, y = curve.T
        is_near = np.abs(x - x[:, None]) <= run.smoothing / 2
        curve[:, 1] = is_near @ y / is_near.sum(1)
    return curve


def _series(arms: Sequence[Arm], metric: str) -> Series:
    """Return a metric's series. Seeds that were not evaluated alike in training get one each."""
    read = functools.partial(read_metric, metric)
    if not metric.startswith(EVALUATION):
        return _by_arm(arms, read)
    series: dict[str, tuple[list[Run], Reader]] = {}
    for arm in arms:
        for run in (run for run in arm.runs if len(_curve(run, read))):
            how = conditions.of_periodic(run, metric.removeprefix(EVALUATION))
            unusual = ", ".join(phrase for phrase in how.phrases if phrase != "sampled")
            label = f"{arm.label} ({unusual})" if unusual else arm.label
            series.setdefault(label, ([], read))[0].append(run)
    return series


def _by_arm(arms: Sequence[Arm], read: Reader) -> Series:
    return {arm.label: (arm.runs, read) for arm in arms}


def _has_points(series: Series) -> bool:
    return any(len(_curve(run, read)) for runs, read in series.values() for run in runs)


def _names(arms: Sequence[Arm], within: Callable[[Mapping[str, Any]], Iterable[str]]) -> list[str]:
    """Return every name that `within` finds in a line of any run, in order of appearance."""
    lines = (line for arm in arms for run in arm.runs for line in run.lines)
    return list(dict.fromkeys(name for line in lines for name in within(line)))


def _metric(name: str, policy: str | None = None) -> Reader:
    return lambda line: value_of(line, name, policy)
