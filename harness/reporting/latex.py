"""The tables for a paper: means over seeds with their intervals, rounded, as LaTeX."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from harness.metrics import uncertainty
from harness.metrics.scores import FOCAL
from harness.reporting import scenarios
from harness.reporting.measures import read_metric, title_of
from harness.reporting.reading import Arm, Run
from harness.spec.blocks.criteria import SOCIAL, SOCIAL_MEASURES
from harness.spec.blocks.reporting import OWN
from harness.text import printable

# By the column's header, then by the setting: the values of its runs.
Columns = Mapping[str, Mapping[str, Sequence[float]]]

_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After a line's end, these would be its options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_HEADER = (
    "% {what}\n"
    "% Each cell is the mean over seeds, with half the width of its 95% interval (Student's t).\n"
    "% It needs \\usepackage{{booktabs}}.\n"
)


def tables(arms: Sequence[Arm], metrics: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each table that has any number in it."""
    shown = metrics or ["return_per_capita", *(SOCIAL + name for name in SOCIAL_MEASURES)]
    training = {
        title_of(name): {arm.label: _known(_final(run, name) for run in arm.runs) for arm in arms}
        for name in shown
    }
    found: dict[str, tuple[Columns, str]] = {}
    found["training"] = (training, "At the end of training, over the last episodes.")
    results = {arm.label: _comparable_results(arm) for arm in arms}
    conditions = {each.conditions for own in results.values() for each in own}
    how = f"Evaluated with {printable('; '.join(sorted(conditions)))}."
    social = [name for name in SOCIAL_MEASURES if SOCIAL + name in shown]
    found["evaluation"] = _own_game(results, social), how
    found["scenarios"] = _scenarios(results), how
    for name, (columns, what) in found.items():
        if filled := {header: own for header, own in columns.items() if any(own.values())}:
            table = _transposed(filled) if name == "scenarios" else _upright(filled)
            yield f"{name}.tex", _HEADER.format(what=what) + _tabular(table)


def escaped(text: str) -> str:
    """Return LaTeX that prints this text as it is."""
    return "".join(_ESCAPES.get(char, char) for char in printable(text))


def rounded(by_setting: Mapping[str, Sequence[float]]) -> dict[str, str]:
    """Return each setting's cell. All have the decimals that give a usual interval two digits."""
    found = {name: uncertainty.mean_and_margin(own) for name, own in by_setting.items() if own}
    margins = [margin for _, margin in found.values() if margin]
    largest = max((abs(mean) for mean, _ in found.values()), default=0)
    scale = statistics.median(margins) if margins else largest / 10
    # Five significant digits are enough, however closely the seeds agree.
    scale = max(scale, largest / 1000)
    decimals = max(0, 1 - math.floor(math.log10(scale))) if scale else 0
    cells = dict.fromkeys(by_setting, "--")
    for name, (mean, margin) in found.items():
        spread = "" if margin is None else f" \\pm {margin:.{decimals}f}"
        cells[name] = f"${mean:z.{decimals}f}{spread}$"
    return cells


def _final(run: Run, name: str) -> float | None:
    """Return a metric's last value. A summary lacks those of the learner."""
    values = (read_metric(name, line) for line in [run.statistics, *reversed(run.lines)])
    return next((value for value in values if value is not None), None)


def _comparable_results(arm: Arm) -> list[scenarios.Results]:
    """Return the results of the arm's evaluated runs, or none if they were not evaluated alike."""
    results = [each for run in arm.runs if (each := scenarios.latest_results(run)).entries]
    return results if len({each.conditions for each in results}) == 1 else []


def _own_game(results: Mapping[str, Sequence[scenarios.Results]], social: Sequence[str]) -> Columns:
    entries = {name: [r.entries.get(OWN, {}) for r in own] for name, own in results.items()}
    columns = {"Return": {n: _known(e.get(FOCAL) for e in own) for n, own in entries.items()}}
    for measure in social:
        columns[title_of(measure)] = {
            name: _known(each.get("social", {}).get(measure) for each in own)
            for name, own in entries.items()
        }
    columns["Scenario score"] = {n: _known(r.score for r in own) for n, own in results.items()}
    return columns


def _scenarios(results: Mapping[str, Sequence[scenarios.Results]]) -> Columns:
    names = {name for own in results.values() for each in own for name in each.entries} - {OWN}
    return {
        scenario: {
            name: _known(each.entries.get(scenario, {}).get(FOCAL) for each in own)
            for name, own in results.items()
        }
        for scenario in sorted(names, key=lambda name: (len(name), name))
    }


def _known(values: Iterator[object]) -> list[float]:
    return [float(value) for value in values if isinstance(value, int | float)]


def _upright(columns: Columns) -> list[list[str]]:
    """Return rows of cells, with a row for each setting."""
    cells = {header: rounded(own) for header, own in columns.items()}
    rows = [["Setting", "Seeds", *map(escaped, columns)]]
    for name in next(iter(columns.values())):
        counts = sorted({len(own[name]) for own in columns.values()} - {0}) or [0]
        seeds = "--".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
        rows.append([escaped(name), seeds, *(own[name] for own in cells.values())])
    return rows


def _transposed(columns: Columns) -> list[list[str]]:
    """Return rows of cells, with a column for each setting."""
    rows = [list(row) for row in zip(*_upright(columns), strict=True)]
    rows[0][0] = "Focal return"
    return rows


def _tabular(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (f"  {' & '.join(row)} \\\\" for row in rows)
    layout = "l" + "r" * (len(rows[0]) - 1)
    lines = [f"\\begin{{tabular}}{{{layout}}}", "  \\toprule", header, "  \\midrule", *body]
    return "\n".join([*lines, "  \\bottomrule", "\\end{tabular}", ""])
