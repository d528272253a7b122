"""Labels with maths and with awkward text, in the figures, on the page and through pdfLaTeX."""

import random
import re
import subprocess

import pytest

from harness.reporting import drawing, latex, maths
from harness.reporting.blocks import Plot, shown
from tests.harness.reporting.test_likeness import plots, report_on
from tests.support.servers import program
from tests.support.stored_runs import STORED

SEEDS = STORED / "format-1-seeds"
AWKWARD = "50% <a_b> & #1 ~^{\\} [x] β≥Ω é ñ x² “q” -- 中"


def compiled(folder, *parts):
    """Run pdfLaTeX on these parts of a document, and return its log."""
    body = "\n\n".join(parts)
    document = r"\documentclass{article}\usepackage{booktabs,amssymb}\begin{document}"
    (folder / "paper.tex").write_text(f"{document}\n{body}\n\\end{{document}}", encoding="utf-8")
    command = [program("pdflatex"), "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    log = (folder / "paper.log").read_text(errors="replace")
    assert done.returncode == 0, log[-1500:]
    assert "Missing character" not in log
    return log


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (r"$\beta=0.5$", r"$\beta=0.5$"),
        (r"50% & $x_{1}$_", r"50\% \& $x_{1}$\_"),
        ("$β<1$, β", r"$\beta <1$, \ensuremath{\beta}"),
        (r"$r_\text{own}$", r"$r_\textrm{own}$"),
        ("$5 or $10", r"\$5 or \$10"),
        ("$5-$10", r"\$5-\$10"),
        (r"\$x\$ <", r"\$x\$ \textless{}"),
        (r"$\input{x}$", r"\$\textbackslash{}input\{x\}\$"),
        ("$x^a^b$", r"\$x\textasciicircum{}a\textasciicircum{}b\$"),
        ("f'' a,,b ---", "f'{}' a,{},b -{}-{}-"),
        ("é x²", r"\'{e} x\textsuperscript{2}"),
    ],
)
def test_only_a_labels_formulas_are_set_as_maths(label, expected):
    assert latex.escaped(maths.marked(label)[0]) == expected


def test_no_other_text_is_maths():
    assert latex.escaped("$x$") == r"\$x\$"
    assert drawing.label("$x$") == r"\$x\$"
    assert "\\input" not in latex.escaped(maths.marked("$x$")[0].replace("x", r"\input{x}"))


def test_a_formula_is_never_broken_or_cut():
    label = maths.marked(r"a long name with $\alpha + \beta = 1$ in it")[0]
    assert r"$\alpha + \beta = 1$" in drawing.wrapped(label, 8).splitlines()
    assert drawing.label(label, 8) == shown(label) == r"a long name with $\alpha + \beta = 1$ in it"


def test_a_figure_sets_maths_and_keeps_the_rest():
    title = maths.marked(r"$\beta$ costs $ <5%")[0]
    svg = drawing.render(Plot("plot", title, lambda axes: None, note="$a$"), "svg").decode()
    text = re.sub(r"<!--.*?-->|<[^>]*>|\s", "", svg)
    assert "costs$&lt;5%" in text
    assert ("β" in text, "beta" in text, "$a$" in text) == (True, False, True)


def test_the_page_shows_a_formula_and_says_which_it_cannot(unrendered_figures):
    report = report_on(SEEDS, labels=[r"<b> $\beta$ $\bta$"])
    assert re.search(r'&lt;b&gt; <img alt="\$\\beta\$" [^>]*svg\+xml', report.page)
    assert report.lines[0].startswith(r"$\bta$ stays text")
    files = dict(report.files())
    assert rb"<b> $\beta$ $\bta$" in files["result.csv"]


def test_axis_labels_and_the_seeds_lines_can_be_changed(cli, tmp_path, unrendered_figures):
    def lines(**options):
        axes = drawing.Figure().add_subplot()
        plots(report_on(SEEDS, **options))["return"].draw(axes)
        return len(axes.lines)

    assert (lines(), lines(seed_lines=False)) == (3, 1)
    renamed = {"Env steps": "$t$", "return per capita": "Apples"}
    plot = plots(report_on(SEEDS, axis_labels=renamed))["return"]
    assert (drawing.label(plot.x_label), plot.title) == ("$t$", "Apples")
    flags = ["--out", tmp_path / "page.html", "--seed-lines", "hide", "--axis-label"]
    assert cli("report", SEEDS, *flags, "env steps=x=1")[0] == 0
    status, _, err = cli("report", SEEDS, *flags, "env step=Steps")
    assert (status, "env steps" in err) == (2, True)


def test_every_table_compiles_with_any_label(tmp_path, unrendered_figures):
    report = report_on(SEEDS, labels=[rf"$\beta_1=\frac{{1}}{{2}}$ {AWKWARD} $"])
    assert len(report.latex) == 5
    compiled(tmp_path, *report.latex.values())


def test_drawn_formulas_and_every_kind_of_character_compile(tmp_path):
    rng = random.Random(0)
    parts = [*"x1 _^{}'=<(]%", "β", "≠", "{ab}", r"\,", r"\%", r"\text{a b}", r"\mathbb{R}"]
    parts += [rf"\{name}" for name in ("hat", "sqrt", "frac", "log", "mathrm", "mathcal", "pm")]
    labels = [f"${''.join(rng.choices(parts, k=rng.randint(1, 5)))}$" for _ in range(500)]
    marked = [maths.marked(label)[0] for label in labels]
    assert sum(map(maths.has_formula, marked)) > 80
    symbols = maths.marked(f"${''.join(maths.SYMBOLS)}$")[0]
    assert maths.has_formula(symbols)
    codes = [*range(0x500), *range(0x1E00, 0x2300), 0x4E2D, 0x1F600, 0xD800]
    characters = [f"{chr(code)}a" for code in codes]
    compiled(tmp_path, *map(latex.escaped, [*marked, symbols, *characters]))
