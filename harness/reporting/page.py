"""Assembly of the sections into a report."""

import base64
import datetime
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from harness.reporting import (
    checkpoint_scores,
    comparing,
    curves,
    drawing,
    latex,
    line_ups,
    scenarios,
    timing,
)
from harness.reporting.arms import Arm, read_study
from harness.reporting.blocks import Plot, Section, Table, public, shown
from harness.reporting.measurements import RETURN, TRAINING, USUAL_METRICS, Measurements, measure
from harness.reporting.measures import checked_metrics
from harness.reporting.options import ReportOptions
from harness.store.evaluations import evaluations_of
from harness.store.run_folder import RunFolder
from harness.text import columns, short_names

_MAX_ROWS = 200


@dataclass(frozen=True)
class Report:
    """A report's HTML page, and the sections that it was made from."""

    page: str
    sections: Sequence[Section]
    # The sections that the terminal shows too.
    headlines: Sequence[Section]
    # The tables for a paper, by the name of their file.
    latex: Mapping[str, str]
    options: ReportOptions

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Yield (name, content) of each table as CSV or LaTeX, and of each plot."""
        kind, size = self.options.figures, self.options.size
        yield from ((name, text.encode()) for name, text in self.latex.items())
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

    def lines(self) -> Iterator[str]:
        """Yield the lines for the terminal."""
        for section in self.headlines:
            yield from map(shown, section.notes)
            for table in (table for table in section.tables if table.name != "runs"):
                rows = [[shown(r[i]) for i in table.filled()] for r in [table.header, *table.rows]]
                yield from [*([f"{table.caption}:"] if table.caption else []), *columns(rows), ""]


def build_report(given: Sequence[RunFolder], options: ReportOptions | None = None) -> Report:
    """Return the report on the given runs and sweeps, which need not have finished."""
    options = options or ReportOptions()
    study = read_study(given, options.labels, options.smoothing)
    by_folder, arms, statistic = study.by_folder, study.arms, options.statistic
    metrics = checked_metrics(options.metrics, arms)
    measured = measure(arms, list(dict.fromkeys([*USUAL_METRICS, *metrics])))
    drawn = _best(arms, measured, given[0].summary() if len(given) == 1 else {})
    result = comparing.result(study, drawn, measured, statistic)
    if len(drawn) < len(arms):
        result.notes.append(f"Figures show the best {len(drawn)} of the {len(arms)} settings.")
    result.tables.append(curves.as_table(arms, metrics))
    runs = [run for arm in drawn for run in arm.runs]
    everyone = [run for arm in arms for run in arm.runs]
    stored = [each for folder in given for each in evaluations_of(folder.path)]
    stored += [each for run in everyone for each in run.evaluations]
    slowdown = Section("")
    if len(given) == 2:
        slowdown = timing.slowdown(
            by_folder[0], by_folder[1], short_names([folder.path for folder in given])
        )
    elif len(given) == 1 and [len(arm.runs) for arm in arms] == [1, 1]:
        slowdown = timing.slowdown(arms[0].runs, arms[1].runs, [arm.label for arm in arms])
    returns = (
        curves.chosen(drawn, metrics, statistic) if metrics else curves.returns(drawn, statistic)
    )
    others = [] if metrics else [curves.behaviour, curves.social, curves.learning]
    video = scenarios.video(runs)
    sections = [
        result,
        returns,
        scenarios.evaluation(drawn, measured, statistic),
        checkpoint_scores.against_steps(drawn, measured),
        line_ups.cross_play(stored, everyone),
        line_ups.line_ups(everyone, runs),
        *(section_of(drawn, statistic) for section_of in others),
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
    names = [f"{folder.path.parent.name}/{folder.path.name}" for folder in given]
    title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    headline = Section("", result.notes, tables=[t for t in result.tables if t.is_shown])
    for_paper = dict(latex.tables(arms, measured, metrics or USUAL_METRICS, statistic))
    return Report(_render(title, sections), sections, [slowdown, headline], for_paper, options)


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
    template = templates.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    made = f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC"
    page = template.render(title=shown(title), sections=sections, made=made, most=_MAX_ROWS)
    return page.encode(errors="backslashreplace").decode()


def _filled(table: Table) -> list[tuple[int, bool]]:
    """Return (index, whether it holds numbers) for each column that is not empty."""
    return [(i, not any(isinstance(row[i], str) for row in table.rows)) for i in table.filled()]


def _svg(plot: Plot) -> str:
    return _base64(drawing.render(plot, "svg"))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
