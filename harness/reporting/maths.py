"""Formulas in the user's labels. No other text is ever set as maths, whatever it holds.

`marked` gives a label's formulas delimiters of our own, so that they are still known once the label
is part of a sentence. A formula may hold only what both LaTeX and Matplotlib set alike.
"""

# ruff: noqa: RUF001

import functools
import re
import textwrap
import unicodedata

# A marked formula has no space either, so that no line is broken inside it.
_OPEN, _CLOSE, _SPACE = "⦃⦄⸱"
_MARKED = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]+){_CLOSE}")
# As in Pandoc, so that "$5 or $10" is text.
_IN_DOLLARS = re.compile(r"\\\$|\$(?!\s)([^$]+)(?<![\s\\])\$(?!\d)")

_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδζηθικλμνξπρστυχψω"
}
_NAMED = """
    εvarepsilon ϵepsilon φvarphi ϕphi ϑvartheta ςvarsigma µmu ΦPhi ±pm ∓mp ×times ÷div ·cdot ∘circ
    ∗ast ⋆star †dagger ‡ddagger ≤leq ≥geq ≠neq ≈approx ≡equiv ∼sim ∝propto ≪ll ≫gg ∈in ⊂subset ∪cup
    ∩cap ∅emptyset ∞infty ∂partial ∇nabla ∑sum ∏prod ℓell ⊕oplus ⊗otimes ¬neg ∧wedge ∨vee ⊤top ⊥perp
    →rightarrow ←leftarrow ↔leftrightarrow ⇒Rightarrow ↑uparrow ↓downarrow ⟨langle ⟩rangle …ldots
"""
# What stands for each character in a formula.
SYMBOLS = {
    **{letter: f"\\{name}" for letter, name in _GREEK.items()},
    **{letter.upper(): f"\\{_GREEK[letter].capitalize()}" for letter in "γδθλξπσυψω"},
    **{word[0]: f"\\{word[1:]}" for word in _NAMED.split()},
    **{a: f"\\mathrm{{{b}}}" for a, b in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)},
    "−": "-",
}
_FONTS = "mathrm|mathbf|mathit|mathsf|mathtt|mathcal|mathbb"
_ACCENTS = "hat|bar|tilde|vec|dot|overline|sqrt"
_OTHERS = "frac|log|ln|exp|max|min|arg|sin|cos|tanh|le|ge|ne|to|mid|prime"
_PLAIN = "|".join(each[1:] for each in SYMBOLS.values() if each[1:].isalpha())
_GRAMMAR = re.compile(
    rf"(\\({_PLAIN}|{_FONTS}|{_ACCENTS}|{_OTHERS})(?![A-Za-z])"
    r"|\\text\{[A-Za-z0-9 .,-]+\}|\\[,;%{}_ ]|[-+*/=<>|()\[\].,:;!'^_{} A-Za-z0-9])+"
)
# Without braces, LaTeX takes only this as an index or an argument. No prime may follow an index.
_ATOM = rf"[-+* {{A-Za-z0-9]|\\(?!neq|ldots)({_PLAIN}|prime)(?![A-Za-z])"
_ONLY_MATPLOTLIB = re.compile(
    rf"(?<!\\)[_^] *(?!{_ATOM}|\\({_FONTS}|text))|\\({_ACCENTS}|{_FONTS}) *(?!{_ATOM}|\[\d\]\{{)"
    r"|\^ *(\w|\\\w+|(\\\w+)?\{[^{}]*\}) *'|'( +|_.+)['^]"
)


def marked(label: str) -> tuple[str, list[str]]:
    r"""Return a label with its formulas marked, and those that cannot be set and so stay text.

    `\$` stands for a dollar sign.
    """
    refused = []

    def mark(found: re.Match[str]) -> str:
        if found[1] is None:
            return "$"
        formula = "".join(f"{SYMBOLS[c]} " if c in SYMBOLS else c for c in found[1])
        if _is_formula(formula):
            return f"{_OPEN}{formula.replace(' ', _SPACE)}{_CLOSE}"
        refused.append(found[0])
        return found[0]

    return _IN_DOLLARS.sub(mark, label), refused


def pieces(text: str) -> list[tuple[str, bool]]:
    """Return the parts of a text, each with whether it is a formula. Those have no delimiters."""
    found = []
    for index, part in enumerate(_MARKED.split(text)):
        if index % 2 and _is_formula(formula := part.replace(_SPACE, " ")):
            found.append((formula, True))
        elif part:
            found.append((f"{_OPEN}{part}{_CLOSE}" if index % 2 else part, False))
    return found


def has_formula(text: str) -> bool:
    """Return whether a text has a marked formula."""
    return any(is_formula for _, is_formula in pieces(text))


def wrap(text: str, width: int, break_words: bool = True) -> list[str]:
    """Return a text's lines. No formula is broken."""
    break_words &= not has_formula(text)
    return textwrap.wrap(text, max(1, width), break_long_words=break_words, break_on_hyphens=False)


def as_typed(text: str, dollar: str = "$") -> str:
    """Return a text with its formulas between dollar signs, and `dollar` for any other one."""
    return "".join(
        f"${part}$" if is_formula else part.replace("$", dollar)
        for part, is_formula in pieces(text)
    )


@functools.cache
def _is_formula(text: str) -> bool:
    from matplotlib.mathtext import MathTextParser

    if not _GRAMMAR.fullmatch(text) or _ONLY_MATPLOTLIB.search(text):
        return False
    try:
        MathTextParser("path").parse(f"${text}$")
    except (ValueError, RecursionError):
        return False
    return True
