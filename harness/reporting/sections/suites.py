"""The section on a suite's scores, and the same table as LaTeX."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from harness.metrics import uncertainty
from harness.reporting import drawing, latex
from harness.reporting.blocks import Cell, Plot, Section, Table, shown
from harness.reporting.suite import (
    ALL,
    FIRST_SEED,
    TUNED,
    WITHOUT_IDLE,
    Row,
    SuiteTable,
    joint_notes,
)
from harness.text import counted

_METHODS = {"acb": "ACB", "opre": "OPRE", "vmpo": "V-MPO", "prosocial": "prosocial"}
_SHORTER = {
    "_in_the_matrix": "",
    "collaborative_": "",
    "_metabolic": "",
    "cycles_with_": "cycles, ",
}
_SHORTER |= {"plentiful_distractors": "plentiful"}
_THEIRS = ("single method", "best for each", "exploiter")
# The rows of one substrate or mean, by suite.
Line = Mapping[str, Row]


def scores(table: SuiteTable) -> Section:
    """Return the section with the table, its figure, and the substrates that have no score."""
    section = Section("Suite")
    if table.rows:
        section.notes += [f"{each}." for each in _explanation(table)]
        section.plots.append(_plot(table))
        section.tables.append(_wide(table))
        rows: list[list[Any]] = [
            ["; ".join(value) if isinstance(value, list) else value for value in row.values()]
            for row in table.rows
        ]
        section.tables.append(Table("suite", list(table.rows[0]), rows, is_shown=False))
    if apart := _apart(table):
        header = ["suite", "cause", "substrates", "remedy"]
        listed = [[s, cause, ", ".join(names), how] for (s, cause, how), names in apart.items()]
        hidden = header[: len({row[0] for row in listed} | set(table.suites)) == 1]
        section.tables.append(Table("unscored", header, listed, "No score", only_in_csv=hidden))
    return section


def lines(table: SuiteTable) -> Iterator[str]:
    """Yield the table and its notes for a terminal."""
    if table.rows:
        yield from _wide(table).lines()
        yield from (shown(f"{each}.") for each in _explanation(table))
    for (suite, cause, remedy), names in _apart(table).items():
        yield f"No score for {shown(suite)} ({cause}): {', '.join(names)}. {remedy}"


def as_latex(table: SuiteTable) -> str:
    """Return the table for a paper, with whatever sets a number apart in the notes below it."""
    suites, everywhere, letters = table.suites, _everywhere(table), latex.Letters()
    header = ["Substrate", "Seeds", *(h for s in suites for h in (latex.escaped(s), "Uncapped"))]
    rows: list[list[str]] = [[*header, *(each.capitalize() for each in _THEIRS)]]
    for line in _lines(table):
        first = next(iter(line.values()))
        if first["mean_over"] == ALL:
            rows.append([])
        cells = [latex.escaped(_name(first, short=True)), _seeds(list(line.values()))]
        for row in map(line.get, suites):
            own = [note for note in (row["notes"] if row else ()) if note not in everywhere]
            numbers = [_score(row, table, r" \pm "), f"{row['uncapped_score']:z.2f}"] if row else []
            cells += [f"${each}${letters.mark(own)}" for each in numbers] or ["--", "--"]
        theirs = [f"${each}$" if each else "--" for each in _their_scores(first)]
        if first["mean_over"] and first["single_method"] != table.rows[0]["single_method"]:
            theirs[0] += letters.mark([f"Here that is {_method(first['single_method'])}"])
        rows.append(cells + theirs)
    notes = _explanation(table, names_scenarios=False)
    for (suite, cause, _), names in _apart(table).items():
        notes.append(f"No score for {suite} ({cause}): {', '.join(map(short_name, names))}")
    return latex.tabular(rows, [*(("", note) for note in notes), *letters.notes])


def short_name(substrate: str) -> str:
    """Return a substrate's name for a figure or a paper, as in "stag hunt: arena"."""
    for long, short in _SHORTER.items():
        substrate = substrate.replace(long, short)
    return substrate.replace("__", ": ").replace("_", " ")


def _lines(table: SuiteTable) -> list[Line]:
    found: dict[tuple[str | None, str | None], dict[str, Row]] = {}
    for row in table.rows:
        found.setdefault((row["substrate"], row["mean_over"]), {})[row["suite"]] = row
    return list(found.values())


def _name(row: Row, short: bool = False) -> str:
    if name := row["substrate"]:
        marks = "*" * (name in TUNED) + "†" * bool(row["idle_scenarios"])
        return f"{short_name(name) if short else name} {marks}".rstrip()
    count = row["substrates"]
    titles = {ALL: f"Mean of {count}", WITHOUT_IDLE: "Mean without idle scenarios"}
    titles[FIRST_SEED] = f"Mean of {count}, first seed"
    return titles.get(str(row["mean_over"]), f"Mean of the {count} {row['mean_over']}")


def _method(name: str | None) -> str:
    return " ".join(_METHODS.get(word, word) for word in reversed((name or "none").split("_")))


def _score(row: Row, table: SuiteTable, plus_minus: str = " ± ") -> str:
    value, low, high = row["score"], row["low"], row["high"]
    if low is None or high is None:
        return f"{value:z.2f}"
    if table.statistic == uncertainty.MEAN:
        return f"{value:z.2f}{plus_minus}{(high - low) / 2:.2f}"
    return f"{value:z.2f} [{low:z.2f}, {high:z.2f}]"


def _their_scores(row: Row) -> list[str]:
    values = row["single_method_score"], row["best_method_score"], row["exploiter_score"]
    return ["" if value is None else f"{value:z.2f}" for value in values]


def _seeds(rows: Sequence[Row]) -> str:
    fewest, most = min(row["seeds"] for row in rows), max(row["most_seeds"] for row in rows)
    return str(most) if fewest == most else f"{fewest} to {most}"


def _everywhere(table: SuiteTable) -> list[str]:
    """Return the phrases that hold for every row."""
    return [n for n in table.rows[0]["notes"] if all(n in row["notes"] for row in table.rows)]


def _explanation(table: SuiteTable, names_scenarios: bool = True) -> list[str]:
    """Return the sentences that say how to read the table, without their full stops."""
    rows = [row for row in table.rows if row["substrate"]]
    env_steps = [row["env_steps"] for row in rows]
    budget = " to ".join(f"{each:,}" for each in sorted({min(env_steps), max(env_steps)}))
    notes = [
        f"Scores are normalised with DeepMind's table {table.baselines}, and each scenario is "
        "capped at 1 unless it says uncapped",
        f"DeepMind's: the best single method ({_method(rows[0]['single_method'])}), the best "
        "method for each substrate, and the exploiters, which alone trained beside the bots",
        f"Episodes for each scenario: at least {min(row['episodes'] for row in rows):,}. "
        f"A run had {budget} env steps, and at most "
        f"{max(row['agent_steps'] for row in rows):,} agent steps",
    ]
    if any(row["seeds"] > 1 for row in rows):
        notes.append(uncertainty.describe_method(table.statistic))
    if everywhere := _everywhere(table):
        notes.append(f"Throughout: {'; '.join(everywhere)}")
    if any(row["substrate"] in TUNED for row in rows):
        notes.append("* One of the ten substrates for tuning")
    if idle := list(dict.fromkeys(name for row in rows for name in row["idle_scenarios"])):
        which = ", ".join(idle) if names_scenarios else f"{counted(len(idle), 'scenario')} in all"
        notes.append(f"† Has scenarios with only idle bots: {which}")
    return notes + table.notes


def _apart(table: SuiteTable) -> dict[tuple[str, str, str], list[str]]:
    """Return the substrates without a score, by suite, cause and remedy."""
    found: dict[tuple[str, str, str], list[str]] = {}
    for each in table.unscored:
        found.setdefault((each["suite"], each["cause"], each["remedy"]), []).append(
            each["substrate"]
        )
    return found


def _wide(table: SuiteTable) -> Table:
    """Return the table as people read it, with a row for each substrate and mean."""
    suites, everywhere = table.suites, _everywhere(table)
    rows: list[list[Cell]] = []
    for line in _lines(table):
        first = next(iter(line.values()))
        cells: list[Cell] = [_name(first), first["scenarios"], _seeds(list(line.values()))]
        for row in map(line.get, suites):
            cells += [_score(row, table), f"{row['uncapped_score']:z.2f}"] if row else ["", ""]
        single, best, exploiter = _their_scores(first)
        single += f" {_method(first['single_method'])}" if single else ""
        best += f" {_method(first['best_method'])}" if first["best_method"] else ""
        notes = [
            f"{suite}: {note}" if suites[1:] else note
            for suite, row in line.items()
            for note in row["notes"]
            if note not in everywhere
        ]
        rows.append([*cells, single, best, exploiter, "; ".join(notes)])
    ours = [name for suite in suites for name in (suite, "uncapped")]
    return Table("suite-table", ["substrate", "scenarios", "seeds", *ours, *_THEIRS, "notes"], rows)


def _plot(table: SuiteTable) -> Plot:
    drawn = _lines(table)
    note = f"Each scenario is capped at 1. DeepMind's are from the table {table.baselines}"
    marks = "".join(_name(row) for row in table.rows)
    note += ". * For tuning" * ("*" in marks) + ". † Has idle scenarios" * ("†" in marks)
    if played := joint_notes([row["notes"] for row in table.rows if row["substrate"]]):
        note += f". Conditions: {'; '.join(played)}"
    note += "".join(f". {each}" for each in table.notes)
    draw = functools.partial(_draw, drawn, table.suites)
    size = (9.6, 1.8 + 0.2 * len(drawn))
    return Plot("suite", "Normalised score", draw, size, note, least_height=1.5 + 0.13 * len(drawn))


def _draw(drawn: Sequence[Line], suites: Sequence[str], axes: Axes) -> None:
    """Draw DeepMind's best as bars, and each suite's scores as points with their intervals."""
    handles: dict[str, Any] = {}
    firsts = [next(iter(line.values())) for line in drawn]
    for index, suite in enumerate(suites):
        shift = (index - (len(suites) - 1) / 2) * 0.6 / len(suites)
        style: dict[str, Any] = {"color": drawing.colour(index), "zorder": 3}
        for y, row in enumerate(line.get(suite) for line in drawn):
            if row:
                (handles[suite],) = axes.plot(row["score"], y + shift, "o", ms=3.5, **style)
            if row and row["low"] is not None and row["high"] is not None:
                axes.plot([row["low"], row["high"]], [y + shift] * 2, lw=1, **style)
    places = range(len(drawn))
    best = [row["best_method_score"] or 0 for row in firsts]
    handles["DeepMind's best for each"] = axes.barh(places, best, 0.7, color="#d4d4d4")
    single = [row["single_method_score"] or 0 for row in firsts]
    (handles["DeepMind's single method"],) = axes.plot(single, places, "|", c="#333333", ms=6)
    names = [_name(row, short=True) for row in firsts]
    narrow = drawing.is_narrow(axes)
    axes.set_yticks(places, [drawing.label(name, 60) for name in names], size=6 if narrow else 8)
    if (count := sum(bool(row["substrate"]) for row in firsts)) < len(drawn):
        axes.axhline(count - 0.5, color="black", lw=0.6)
    lowest = min(0, *(row["score"] for line in drawn for row in line.values()))
    axes.set_xlim(lowest - 0.04, 1.04)
    axes.set_ylim(len(drawn) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    drawing.legend(axes, handles)
