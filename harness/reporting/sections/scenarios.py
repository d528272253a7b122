"""Sections on what `evaluate` found: scenario scores and a video."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from harness.metrics import scores, uncertainty
from harness.metrics.scores import FOCAL
from harness.metrics.uncertainty import Statistic
from harness.reporting import conditions, drawing
from harness.reporting.arms import Arm
from harness.reporting.blocks import Plot, Section, Table
from harness.reporting.measurements import (
    RETURN,
    SCORE,
    SUBSTRATE,
    TRAINING,
    BaselineTable,
    Measurement,
    Measurements,
    Pooled,
)
from harness.reporting.reading import Run
from harness.reporting.suite_scores import has_only_idle_bots
from harness.spec.blocks.criteria import SOCIAL_MEASURES
from harness.spec.blocks.reporting import OWN
from harness.store.evaluations import VIDEOS, StoredEvaluation

_MAX_VIDEO_BYTES = 20 * 2**20
_MARKERS = "x+_^v<>sd1"
# One for each way in which an arm was evaluated.
_OUR_MARKERS = "oDsP*X"
# The columns of the table of scenarios.
_COLUMNS = {
    "episodes": "episodes",
    "focal return": FOCAL,
    "standard error": "standard_error",
    "background return": "background_per_capita_return",
    "its standard error": "background_standard_error",
}


def evaluation(drawn: Sequence[Arm], measured: Measurements, statistic: Statistic) -> Section:
    """Return the section on each run's scores in the scenarios, beside DeepMind's baselines."""
    section = Section("Evaluation")
    rows = [m for m in measured.rows if m.scenario != TRAINING and m.metric in (RETURN, SCORE)]
    newest = [each for each in rows if each.is_newest]
    if not newest:
        return section
    section.notes += _notes(newest, measured)
    if len(newest) < len(rows):
        section.notes.append("Evaluations of earlier weights are left out of this section.")
    section.tables += _scenario_tables([m for m in newest if m.scenario != SUBSTRATE])
    tables = list(dict.fromkeys(each.table for each in newest if each.table))
    if tables:
        section.tables.append(_baseline_table(tables))
    pooled = [p for p in measured.pooled(statistic) if p.arm in drawn and p.scenario != SUBSTRATE]
    for name in dict.fromkeys(table.name for table in tables):
        scored = [p for p in pooled if (table := p.members[0].table) and table.name == name]
        baselines = {k: v for t in tables if t.name == name for k, v in t.baselines.items()}
        section.plots += _plot("Normalised score", drawn, scored, baselines, name)
    returns = [p for p in pooled if p.metric == RETURN and p.scenario not in (TRAINING, OWN)]
    source = tables[0].name if tables else ""
    baselines = {k: v for t in tables if t.name == source for k, v in t.baselines.items()}
    section.plots += _plot("Focal return per capita", drawn, returns, baselines, source)
    return section


def _notes(rows: Sequence[Measurement], measured: Measurements) -> list[str]:
    """Return the sentences on what was not played, on the substrate's scores, and on exploiters."""
    played = {(each.run, each.scenario) for each in rows}
    skipped: dict[str, dict[str, None]] = {}
    for run in dict.fromkeys(each.run for each in rows):
        for entry in (entry for stored in run.evaluations for entry in stored.entries):
            if "skipped" in entry and (run, entry["scenario"]) not in played:
                skipped.setdefault(entry["skipped"], {})[entry["scenario"]] = None
    notes = [f"Skipped: {', '.join(names)}. {why}" for why, names in skipped.items()]
    notes += [f"There is no score for the substrate, as {why}." for why in measured.unscored]
    for each in (each for each in rows if each.scenario == SUBSTRATE):
        assert each.table is not None
        score = scores.describe_score(each.entries, each.table.scenarios, each.table.name)
        how = each.conditions.without("table", "exploiter")
        notes.append(f"{each.run.label} ({how}) has a substrate score of {score}")
    returns = [each for each in rows if each.metric == RETURN]
    if len({each.conditions.without("exploiter", "aids", "game") for each in returns}) > 1:
        notes.append("The runs were not all evaluated alike. See the column `players`.")
    exploited: dict[str, dict[str, None]] = {}
    for each in returns:
        if cut := each.entries[0]["cut_short"]:
            notes.append(f"{cut:,} of {each.run.label}'s episodes in {each.scenario} were cut off.")
        if each.conditions.exploiter:
            exploited.setdefault(each.run.label, {})[each.scenario] = None
    return notes + [
        f"{name} is an exploiter in {', '.join(where)}, as it trained beside the bots there. "
        "Compare it with DeepMind's exploiters."
        for name, where in exploited.items()
    ]


def _scenario_tables(measurements: Sequence[Measurement]) -> list[Table]:
    """Return a row for each entry, or one for each table of baselines that has normalised it.

    The page has no room for the social measures beside the returns, so they get a second table.
    """
    normalised = {
        (m.run, m.scenario, m.conditions.without("table")) for m in measurements if m.table
    }
    rows: list[list[Any]] = [
        [each.scenario, each.run.label, str(each.conditions.without("table"))]
        + ["only idle" if has_only_idle_bots(each.scenario) else None]
        + list(map(each.entries[0].get, _COLUMNS.values()))
        + ([each.value, each.table.name] if each.table else [None, None])
        + [each.entries[0]["social"].get(measure) for measure in SOCIAL_MEASURES]
        for each in sorted(measurements, key=lambda each: (len(each.scenario), each.scenario))
        if (each.run, each.scenario, each.conditions) not in normalised
    ]
    header = ["scenario", "run", "players", "bots", *_COLUMNS, "normalised", "table"]
    header += SOCIAL_MEASURES
    caption, hidden = "Returns are per capita", list(SOCIAL_MEASURES)
    if len(names := {each.table.name for each in measurements if each.table}) == 1:
        caption += f", and are normalised with the table {names.pop()}"
        hidden.append("table")
    count = len(SOCIAL_MEASURES)
    social = list(dict.fromkeys((*row[:3], *row[-count:]) for row in rows))
    return [
        Table("scenarios", header, rows, caption, only_in_csv=hidden),
        Table("scenarios-social", [*header[:3], *SOCIAL_MEASURES], social, "Social measures"),
    ]


def video(runs: Sequence[Run]) -> Section:
    """Return a section with one video, of the first run that has any.

    There is only one, because a video makes up most of the page's size.
    """
    section = Section("Video")
    for run in runs:
        found = [
            (f"{run.label} in {_game(run, each, entry)}", file)
            for each in run.evaluations
            for entry in reversed([*each.entries, *each.data.get("line_ups", [])])
            if (file := each.video(entry))
        ]
        during = run.last_phase.storage.child(VIDEOS)
        found = found or [
            (f"{run.label} in training, {n}", during.root / n) for n in during.names()
        ]
        if found and found[-1][1].stat().st_size > _MAX_VIDEO_BYTES:
            section.notes.append(f"The video of {run.label} is too large for this page.")
        elif found:
            section.videos[found[-1][0]] = found[-1][1].read_bytes()
            break
    return section


def _game(run: Run, stored: StoredEvaluation, entry: Mapping[str, Any]) -> str:
    name = "its own game" if entry["scenario"] == OWN else entry["scenario"]
    return f"{name} ({conditions.of_evaluation(run, stored, entry)})"


def _baseline_table(tables: Sequence[BaselineTable]) -> Table:
    found = [(t.name, name, t.baselines.get(name)) for t in tables for name in t.scenarios]
    methods = sorted({method for *_, own in found if own for method in own["methods"]})
    rows = [
        [name, table, own["lowest"], own["highest"], *map(own["methods"].get, methods)]
        for table, name, own in found
        if own
    ]
    caption = "DeepMind's baselines: the worst and best single run, and each method's mean"
    return Table("baselines", ["scenario", "table", "lowest", "highest", *methods], rows, caption)


def _plot(
    title: str,
    arms: Sequence[Arm],
    pooled: Sequence[Pooled],
    baselines: Mapping[str, Any],
    table: str,
) -> list[Plot]:
    """Return the plot of these scores, if there are any. Unlike ones get series of their own."""
    if not pooled:
        return []
    shared = conditions.shared_phrases([each.conditions for each in pooled])
    series: dict[str, list[Pooled]] = {}
    for each in pooled:
        label = conditions.distinguished(each.arm.label, each.conditions, shared)
        if len(each.members) < len(each.arm.runs):
            label += f", {len(each.members)} of {len(each.arm.runs)} seeds"
        series.setdefault(label, []).append(each)
    counts = {len(each.members) for each in pooled}
    how = [phrase for phrase in shared if phrase != pooled[0].conditions.table]
    notes = [f"Played with {', '.join(how)}"] if how else []
    notes += [f"* Baselines from the table {table}"] if table else []
    if max(counts) > 1:
        notes.append(uncertainty.describe_method(pooled[0].estimate["statistic"]))
    if 1 in counts:
        notes.append("A single run has a bar of two standard errors each way")
    names = sorted({each.scenario for each in pooled}, key=lambda name: (len(name), name))
    draw = functools.partial(_draw_scores, names, arms, series, baselines)
    if substrate := _substrate_of(names):
        x_label, height, least = f"scenario of {substrate}", 3.6, 3.0 if baselines else 0
    else:
        x_label, least = "", 1.6 + 0.25 * len(names)
        height = max(3.0 if baselines else 2.0, 1.3 + len(names) * (0.25 + 0.08 * len(series)))
    note = ". ".join(notes)
    return [Plot(f"scenarios-{title}", title, draw, (9.6, height), note, x_label, "", least)]


def _substrate_of(scenarios: Sequence[str]) -> str | None:
    """Return the substrate that all these are numbered scenarios of, if there is one."""
    substrate = scenarios[0].rpartition("_")[0]
    is_one = all(name.removeprefix(f"{substrate}_").isdecimal() for name in scenarios)
    return substrate if is_one and not substrate.startswith(OWN) else None


def _draw_scores(
    names: Sequence[str],
    arms: Sequence[Arm],
    series: Mapping[str, Sequence[Pooled]],
    baselines: Mapping[str, Any],
    axes: Axes,
) -> None:
    """Draw each series' score in each scenario, and the baselines' means.

    One substrate's scenarios go from left to right by their numbers. Others go down by their names.
    """
    is_numbered = _substrate_of(names) is not None
    size = 3.5 if drawing.is_narrow(axes) else 6

    def plot(place: Any, value: Any, *form: str, **style: Any) -> Any:
        return axes.plot(*((place, value) if is_numbered else (value, place)), *form, **style)[0]

    handles: dict[str, Any] = {}
    owners = [own[0].arm for own in series.values()]
    for index, (label, own) in enumerate(series.items()):
        shift = (index - (len(series) - 1) / 2) * 0.6 / len(series)
        marker = _OUR_MARKERS[owners[:index].count(owners[index]) % len(_OUR_MARKERS)]
        style: dict[str, Any] = {"color": drawing.colour(arms.index(owners[index])), "zorder": 3}
        for each in own:
            place, value = names.index(each.scenario) + shift, each.estimate["value"]
            margin = 2 * (each.members[0].standard_error or 0)
            ends = [each.estimate["low"], each.estimate["high"]]
            ends = [value - margin, value + margin] if len(each.members) == 1 else ends
            if None not in ends:
                plot([place] * 2, ends, lw=size / 3, **style)
            handles[label] = plot(place, value, marker, ms=size, **style)
    is_normalised = next(iter(series.values()))[0].metric == SCORE
    known = {place: baselines[name] for place, name in enumerate(names) if baselines.get(name)}
    for index, method in enumerate(sorted({m for own in known.values() for m in own["methods"]})):
        style = {"color": "#555555", "mfc": "none", "ms": size + 0.5, "mew": 0.7}
        for place, baseline in known.items():
            if (mean := baseline["methods"].get(method)) is not None:
                value = scores.normalise(mean, baseline) if is_normalised else mean
                handles[f"{method}*"] = plot(place, value, _MARKERS[index % len(_MARKERS)], **style)
    if is_numbered:
        numbers = [name.rpartition("_")[2] for name in names]
        axes.set_xticks(range(len(names)), numbers, size=6 if len(names) > 12 else None)
        axes.set_xlim(-0.5, len(names) - 0.5)
    else:
        room = int(6 * drawing.inches(axes))
        axes.set_yticks(range(len(names)), [drawing.wrapped(name, room) for name in names])
        axes.set_ylim(len(names) - 0.5, -0.5)
    drawing.legend(axes, handles)
