"""Assembly of the sections into a report."""

import base64
import datetime
import functools
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from envs.errors import suggest
from harness.errors import InputError
from harness.reporting import cross_play, drawing, latex, maths, suite, suite_scores
from harness.reporting.arms import Arm, Study, read_study
from harness.reporting.blocks import Cell, Plot, Section, Table, public, shown, visible
from harness.reporting.measurements import RETURN, TRAINING, USUAL_METRICS, Measurements, measure
from harness.reporting.measures import checked_metrics
from harness.reporting.options import ReportOptions
from harness.reporting.reading import Run
from harness.reporting.sections import (
    checkpoint_scores,
    comparing,
    curves,
    line_ups,
    matrices,
    scenarios,
    suites,
    timing,
)
from harness.store.run_folder import SUITE, RunFolder
from harness.text import short_names

_MAX_ROWS = 200
_FORMULA_POINTS = 9.5


@dataclass(frozen=True)
class Report:
    """A report's HTML page, and the sections that it was made from."""

    page: str
    sections: Sequence[Section]
    # What the terminal shows.
    lines: Sequence[str]
    # The tables for a paper, by the name of their file.
    latex: Mapping[str, str]
    options: ReportOptions
    suite_table: suite.SuiteTable | None = None

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Yield (name, content) of each table as CSV or LaTeX, and of each plot."""
        kind, size = self.options.figures, self.options.size
        yield from ((name, text.encode()) for name, text in self.latex.items())
        if self.suite_table:
            yield SUITE, self.suite_table.to_json()
        taken: set[str] = set()
        for section in self.sections:
            for table in section.tables:
                yield f"{table.name}.csv", table.to_csv()
            for plot in section.plots:
                name = re.sub(r"[^a-z0-9_]+", "-", public(plot.name).lower()).strip("-")[:80]
                while name in taken:
                    name += "_"
                taken.add(name)
                yield f"{name}.{kind}", drawing.render(plot, kind, size)


def build_report(given: Sequence[RunFolder], options: ReportOptions | None = None) -> Report:
    """Return the report on the given runs, sweeps and suites, which need not have finished."""
    options = options or ReportOptions()
    marked = {text: maths.marked(text) for text in [*options.labels, *options.axis_labels.values()]}
    labels = [marked[label][0] for label in options.labels]
    study = read_study(given, labels, options.smoothing)
    metrics = checked_metrics(options.metrics, study.arms)
    measured = measure(study.arms, list(dict.fromkeys([*USUAL_METRICS, *metrics])))
    if any(folder.is_suite() for folder in given):
        report = _of_suites(given, labels, study, metrics, measured, options)
    else:
        report = _of_runs(given, study, metrics, measured, options)
    _rename_axes(report.sections, {old: marked[new][0] for old, new in options.axis_labels.items()})
    refused = [
        f"{shown(formula)} stays text, as it is no formula that both LaTeX and the figures can set."
        for _, formulas in marked.values()
        for formula in formulas
    ]
    names = [f"{folder.path.parent.name}/{folder.path.name}" for folder in given]
    title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return replace(report, page=_render(title, report.sections), lines=[*refused, *report.lines])


def _of_runs(
    given: Sequence[RunFolder],
    study: Study,
    metrics: Sequence[str],
    measured: Measurements,
    options: ReportOptions,
) -> Report:
    """Return the report that compares settings, without its page."""
    by_folder, arms, statistic = study.by_folder, study.arms, options.statistic
    drawn = _best(arms, measured, given[0].summary() if len(given) == 1 else {})
    result = comparing.result(study, drawn, measured, statistic)
    if len(drawn) < len(arms):
        result.notes.append(f"Figures show the best {len(drawn)} of the {len(arms)} settings.")
    result.tables.append(curves.as_table(arms, metrics))
    runs = [run for arm in drawn for run in arm.runs]
    everyone = [run for arm in arms for run in arm.runs]
    slowdown = Section("")
    if len(given) == 2:
        slowdown = timing.slowdown(
            by_folder[0], by_folder[1], short_names([folder.path for folder in given])
        )
    elif len(given) == 1 and [len(arm.runs) for arm in arms] == [1, 1]:
        slowdown = timing.slowdown(arms[0].runs, arms[1].runs, [arm.label for arm in arms])
    returns = curves.chosen(drawn, metrics, options) if metrics else curves.returns(drawn, options)
    pairs = cross_play.matrices(given, arms)
    together = cross_play.by_method(pairs, statistic)
    played = matrices.cross_play(pairs, together, arms, options)
    others = [] if metrics else [curves.behaviour, curves.social, curves.learning]
    video = scenarios.video(runs)
    sections = [
        result,
        returns,
        scenarios.evaluation(drawn, measured, statistic),
        checkpoint_scores.against_steps(drawn, measured),
        played,
        line_ups.line_ups(everyone, runs),
        *(section_of(drawn, options) for section_of in others),
        video,
        slowdown,
        timing.where_time_went(drawn),
        comparing.settings(arms),
    ]
    always = (returns, video)  # Their notes say why they are empty.
    sections = [
        s
        for s in sections
        if s.plots or s.tables or s.videos or s.listings or (s.notes and s in always)
    ]
    lines = [line for each in (slowdown, result) for line in _lines(each)]
    lines += [line for t in played.tables if t.name != "cross-play" for line in [*t.lines(), ""]]
    for_paper = latex.tables(arms, measured, together, metrics or USUAL_METRICS, statistic)
    return Report("", sections, lines, dict(for_paper), options)


def _of_suites(
    given: Sequence[RunFolder],
    labels: Sequence[str],
    study: Study,
    metrics: Sequence[str],
    measured: Measurements,
    options: ReportOptions,
) -> Report:
    """Return the report that has a row and a plot for each substrate, without its page."""
    table = suite.table_of(given, study.arms, labels, options.statistic)
    names = suite_scores.names_of(given, labels)
    runs: dict[str, dict[str, list[Run]]] = {}
    firsts: dict[str, Arm] = {}
    for arm in sorted(study.arms, key=lambda arm: arm.runs[0].substrate):
        for run in arm.runs:
            name, own = suite_scores.suite_of(run, names), runs.setdefault(run.substrate, {})
            firsts.setdefault(name, Arm(name, [run]))
            label = f"{name} ({run.standing})" if run.standing else name
            is_like = label not in own or own[label][0] in arm.runs
            own.setdefault(label if is_like else arm.label, []).append(run)
    training = comparing.result(study, [], measured, options.statistic)
    training.tables = [replace(t, is_shown=t.name == "runs") for t in training.tables]
    training.tables.append(curves.as_table(study.arms, metrics))
    runs = {suites.short_name(substrate): own for substrate, own in runs.items()}
    sections = [
        suites.scores(table),
        *(curves.by_substrate(runs, metric, options) for metric in metrics or [RETURN]),
        replace(training, title="Runs"),
        replace(scenarios.evaluation([], measured, options.statistic), notes=[]),
        comparing.settings(list(firsts.values())),
    ]
    sections = [each for each in sections if each.plots or each.tables or each.listings]
    for_paper = {"suite.tex": suites.as_latex(table)} if table.rows else {}
    return Report("", sections, list(suites.lines(table)), for_paper, options, table)


def _lines(section: Section) -> Iterator[str]:
    yield from map(shown, section.notes)
    for table in (table for table in section.tables if table.is_shown and table.name != "runs"):
        yield from [*table.lines(), ""]


def _rename_axes(sections: Sequence[Section], texts: Mapping[str, str]) -> None:
    """Give the plots the user's texts, in place. Refuse to replace one that no plot has."""
    fields = ("title", "x_label", "y_label")
    known = {getattr(plot, key) for each in sections for plot in each.plots for key in fields} - {
        ""
    }
    for old in (old for old in texts if old.lower() not in map(str.lower, known)):
        names = list(map(shown, known))
        raise InputError(f"--axis-label: no figure has the label '{old}'. {suggest(old, names)}")
    new = {old.lower(): text for old, text in texts.items()}
    for section in sections:
        for index, plot in enumerate(section.plots):
            own = {key: getattr(plot, key) for key in fields}
            renamed: dict[str, Any] = {k: new.get(v.lower(), v) for k, v in own.items()}
            section.plots[index] = replace(plot, **renamed)


def _best(arms: Sequence[Arm], measured: Measurements, summary: Mapping[str, Any]) -> list[Arm]:
    """Return the best arms, as many as there are colours. A sweep ranks by its metric and goal."""
    if len(arms) <= drawing.COLOUR_COUNT:
        return list(arms)
    scores = {row["folder"]: row["score"] for row in summary.get("runs", [])}
    sign = -1 if summary.get("goal") == "min" else 1

    finals = {m.run: m.value for m in measured.rows if (m.scenario, m.metric) == (TRAINING, RETURN)}

    def rank(arm: Arm) -> tuple[bool, float]:
        values = [scores.get(r.folder.path.name) if scores else finals.get(r) for r in arm.runs]
        known = [score for score in values if score is not None]
        return not arm.runs[0].standing, sign * statistics.fmean(known) if known else -float("inf")

    return sorted(arms, key=rank, reverse=True)[: drawing.COLOUR_COUNT]


def _render(title: str, sections: Sequence[Section]) -> str:
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters |= {"shown": shown, "base64": _base64, "svg": _svg, "filled": _filled}
    templates.filters |= {"rich": _rich, "cell": functools.partial(_rich, may_break=True)}
    template = templates.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    made = f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC"
    page = template.render(title=shown(title), sections=sections, made=made, most=_MAX_ROWS)
    return page.encode(errors="backslashreplace").decode()


def _rich(cell: Cell, may_break: bool = False) -> Markup:
    """Return HTML with each formula as an image. With `may_break`, a long name can take lines."""
    if not isinstance(cell, str):
        return escape(shown(cell))
    parts = []
    for text, is_formula in maths.pieces(visible(cell)):
        words = (
            re.split(r"(?<=[_/.])(?=[A-Za-z])", text) if may_break and len(text) > 16 else [text]
        )
        parts.append(_formula(text) if is_formula else Markup("<wbr>").join(words))
    return Markup().join(parts)


@functools.cache
def _formula(text: str) -> Markup:
    svg, depth = drawing.formula(text, _FORMULA_POINTS)
    image = Markup(
        '<img alt="${}$" style="vertical-align: -{}pt" src="data:image/svg+xml;base64,{}">'
    )
    return image.format(text, round(depth, 1), _base64(svg))


def _filled(table: Table) -> list[tuple[int, bool]]:
    """Return (index, whether it holds numbers) for each column that is not empty."""
    return [(i, not any(isinstance(row[i], str) for row in table.rows)) for i in table.filled()]


def _svg(plot: Plot) -> str:
    return _base64(drawing.render(plot, "svg"))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
