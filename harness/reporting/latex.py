"""The tables for a paper: statistics over seeds with their intervals, rounded, as LaTeX.

Whatever sets a number apart is a letter beside it, and is spelled out below the table.
"""

import itertools
import math
import re
import statistics
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from harness.metrics import uncertainty
from harness.metrics.uncertainty import MeanEstimate, Statistic
from harness.reporting import cross_play, maths
from harness.reporting.arms import Arm
from harness.reporting.blocks import visible
from harness.reporting.measurements import (
    RETURN,
    SUBSTRATE,
    TRAINING,
    Measurements,
    Pooled,
)
from harness.reporting.measures import title_of
from harness.spec.blocks.criteria import SOCIAL
from harness.spec.blocks.reporting import OWN

_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After a line's end, these would be its options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    **{char: f"\\ensuremath{{{command}}}" for char, command in maths.SYMBOLS.items()},
}
# What pdfLaTeX sets as it stands, in any font encoding.
_NATIVE = "ßæÆœŒøØłŁıȷ–—‘’“”¡¿§¶©°£"  # noqa: RUF001
# The command for each combining mark.
_ACCENTS = {
    unicodedata.lookup(f"COMBINING {name}"): command
    for name, command in {
        **{"GRAVE ACCENT": "`", "ACUTE ACCENT": "'", "CIRCUMFLEX ACCENT": "^", "TILDE": "~"},
        **{"MACRON": "=", "BREVE": "u", "DOT ABOVE": ".", "DIAERESIS": '"', "RING ABOVE": "r"},
        **{"DOUBLE ACUTE ACCENT": "H", "CARON": "v", "CEDILLA": "c", "DOT BELOW": "d"},
    }.items()
}
# The notes below a table are broken into lines about as long as its rows, but no shorter than this.
_LEAST_NOTE_WIDTH = 72


class Letters:
    """Gives each phrase that is marked in one table its letter."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._unused = itertools.chain(
            string.ascii_lowercase, map("n{}".format, itertools.count(1))
        )

    @property
    def notes(self) -> list[tuple[str, str]]:
        """Each letter, with its phrase."""
        return [(letter, phrase) for phrase, letter in self._given.items()]

    def mark(self, phrases: Sequence[str]) -> str:
        """Return the raised letters of these phrases."""
        for phrase in phrases:
            self._given[phrase] = self._given.get(phrase) or next(self._unused)
        letters = ",".join(self._given[phrase] for phrase in phrases)
        return f"\\textsuperscript{{{letters}}}" if phrases else ""


@dataclass
class _Line:
    """A row of a table, or a column of the table of scenarios: one arm, measured in one way."""

    arm: Arm
    cells: dict[str, Pooled] = field(default_factory=dict)

    def phrases(self, header: str) -> list[str]:
        """Return all that must be said about one of its cells."""
        pooled = self.cells[header]
        count, total = len(pooled.members), len(self.arm.runs)
        fewer = [f"{count} of the setting's {total} seeds"] if count < total else []
        return [*self.arm.notes, *pooled.conditions.phrases, *fewer]


def tables(
    arms: Sequence[Arm],
    measured: Measurements,
    together: Sequence[Pooled],
    metrics: Sequence[str],
    statistic: Statistic,
) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each table that has any number. `together` is cross-play."""
    pooled = measured.pooled(statistic)
    final = [p for p in pooled if p.scenario == TRAINING]
    training = [(title_of(name), p) for name in metrics for p in final if p.metric == name]
    own = [p for p in pooled if p.scenario == OWN]
    evaluation = [("Return", p) for p in own if p.metric == RETURN]
    for name in (name for name in metrics if name.startswith(SOCIAL)):
        evaluation += [(title_of(name), p) for p in own if p.metric == name]
    evaluation += [("Scenario score", p) for p in pooled if p.scenario == SUBSTRATE]
    others = [p for p in pooled if p.metric == RETURN and p.scenario not in (TRAINING, OWN)]
    others.sort(key=lambda each: (len(each.scenario), each.scenario))
    method = uncertainty.describe_method(statistic)
    is_left_out = not all(each.is_newest for each in measured.rows)
    left_out = ["Evaluations of earlier weights are left out"] if is_left_out else []
    kinds = [(p.scenario.capitalize(), p) for p in together if p.scenario in cross_play.KINDS]
    partners = [(p.scenario, p) for p in together if p.scenario not in cross_play.KINDS]
    unmet = "A run's return per capita, as a mean over the partners that it did not train with"
    for name, cells, notes in [
        ("training", training, ["At the end of training"]),
        ("evaluation", evaluation, left_out),
        ("scenarios", [(each.scenario, each) for each in others], left_out),
        ("cross-play", kinds, [cross_play.describe_kinds(together)]),
        ("cross-play-partners", partners, [unmet]),
    ]:
        if cells:
            present = {each.arm for _, each in cells}
            absent = [arm.label for arm in arms if arm not in present]
            without = [f"Not measured: {', '.join(absent)}"] if absent else []
            rows, marks = _rows(_lines(arms, cells), list(dict.fromkeys(h for h, _ in cells)))
            if name == "scenarios":
                rows = [list(row) for row in zip(*rows, strict=True)]
                rows[0][0] = "Focal return"
            general = [("", note) for note in [method, *notes, *without]]
            yield f"{name}.tex", tabular(rows, [*general, *marks])


def escaped(text: str) -> str:
    """Return LaTeX that prints this text as it is, and sets the formulas that are marked in it."""
    parts = []
    for part, is_formula in maths.pieces(unicodedata.normalize("NFC", visible(text))):
        if is_formula:
            parts.append("$" + part.replace("\\text{", "\\textrm{") + "$")
        else:  # Two hyphens would become a dash, and two commas or apostrophes a quotation mark.
            parts.append(re.sub(r"([-,'])(?=\1)", r"\1{}", "".join(map(_character, part))))
    return "".join(parts)


def _character(char: str) -> str:
    if char in _ESCAPES or char.isascii() or char in _NATIVE:
        return _ESCAPES.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    if (plain := unicodedata.normalize("NFKC", char)) != char:
        text = "".join(map(_character, plain))
        form = unicodedata.decomposition(char).partition(">")[0].lstrip("<")
        return f"\\text{form}script{{{text}}}" if form in ("super", "sub") else text
    # pdfLaTeX has no font for it, and would stop. XeLaTeX and LuaLaTeX can have one.
    return f"\\ifdefined\\Umathchar {char}\\else{{[}}U+{ord(char):04X}{{]}}\\fi{{}}"


def rounded(estimates: Sequence[MeanEstimate]) -> list[str]:
    """Return a column's cells. All have the decimals that give a usual interval two digits."""
    margins = [m for e in estimates if e["low"] is not None and (m := (e["high"] - e["low"]) / 2)]
    largest = max((abs(each["value"]) for each in estimates), default=0)
    scale = statistics.median(margins) if margins else largest / 10
    # Five significant digits are enough, however closely the seeds agree.
    scale = max(scale, largest / 1000)
    form = f"z.{max(0, 1 - math.floor(math.log10(scale))) if scale else 0}f"

    def cell(found: MeanEstimate) -> str:
        value, low, high = found["value"], found["low"], found["high"]
        if low is None:
            return f"${value:{form}}$"
        if found["statistic"] == uncertainty.MEAN:
            return f"${value:{form}} \\pm {(high - low) / 2:{form}}$"
        return f"${value:{form}}\\ [{low:{form}}, {high:{form}}]$"

    return list(map(cell, estimates))


def _lines(arms: Sequence[Arm], cells: Iterable[tuple[str, Pooled]]) -> list[_Line]:
    """Arrange cells in lines. A line has one arm's weights, played in one way."""
    lines: dict[tuple[int, str, str], list[_Line]] = {}
    for header, pooled in cells:
        how = pooled.conditions
        own = lines.setdefault((arms.index(pooled.arm), how.weights, how.actions), [])
        if (line := next((each for each in own if header not in each.cells), None)) is None:
            own.append(line := _Line(pooled.arm))
        line.cells[header] = pooled
    return [line for key in sorted(lines, key=lambda key: key[0]) for line in lines[key]]


def _rows(
    lines: Sequence[_Line], headers: Sequence[str]
) -> tuple[list[list[str]], list[tuple[str, str]]]:
    """Return the rows of a table with a row for each line, and its notes as (letter, text).

    A phrase is marked once, at the widest place that it holds for: the table, a column, a row or
    a cell.
    """
    said = {(i, h): line.phrases(h) for i, line in enumerate(lines) for h in line.cells}
    letters = Letters()

    def take(places: Sequence[tuple[int, str]]) -> list[str]:
        """Remove the phrases that all these cells have, and return them."""
        shared = [p for p in said[places[0]] if all(p in said[each] for each in places)]
        for each in places:
            said[each] = [phrase for phrase in said[each] if phrase not in shared]
        return shared

    def mark(places: Sequence[tuple[int, str]]) -> str:
        return letters.mark(take(places))

    everywhere = take(list(said))
    rows = [["Setting", "Seeds"]]
    for index, line in enumerate(lines):
        counts = sorted({len(each.members) for each in line.cells.values()})
        seeds = "--".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
        rows.append([escaped(line.arm.label) + mark([(index, h) for h in line.cells]), seeds])
    for header in headers:
        filled = [index for index, line in enumerate(lines) if header in line.cells]
        rows[0].append(escaped(header) + mark([(index, header) for index in filled]))
        texts = rounded([lines[index].cells[header].estimate for index in filled])
        cells = {i: text + mark([(i, header)]) for i, text in zip(filled, texts, strict=True)}
        for index, row in enumerate(rows[1:]):
            row.append(cells.get(index, "--"))
    notes = [("", f"Throughout: {'; '.join(everywhere)}")] if everywhere else []
    return rows, notes + letters.notes


def tabular(rows: Sequence[Sequence[str]], notes: Sequence[tuple[str, str]]) -> str:
    """Return a table with its notes inside it, which go where it goes. An empty row is a rule."""
    header, *body = (f"  {' & '.join(row)} \\\\" if row else "  \\midrule" for row in rows)
    count = len(rows[0])
    width = max(_LEAST_NOTE_WIDTH, 14 * count)
    below = []
    for letter, text in notes:
        for number, part in enumerate(maths.wrap(f"{visible(text)}.", width, break_words=False)):
            lead = "\\quad " if number else f"\\textsuperscript{{{letter}}}" if letter else ""
            below.append(
                f"  \\multicolumn{{{count}}}{{l}}{{\\footnotesize {lead}{escaped(part)}}} \\\\"
            )
    packages = "booktabs" + ",amssymb" * ("\\mathbb" in "".join([header, *body, *below]))
    top = [f"% It needs \\usepackage{{{packages}}}.", f"\\begin{{tabular}}{{l{'r' * (count - 1)}}}"]
    lines = [*top, "  \\toprule", header, "  \\midrule", *body, "  \\bottomrule", *below]
    return "\n".join([*lines, "\\end{tabular}", ""])
