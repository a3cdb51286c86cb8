"""A document as LaTeX that pdflatex compiles with booktabs alone. Users' text stays text."""

import re
import unicodedata
from collections.abc import Iterable

from d2flops.render.document import Cell, Document, Table, one_line

_GREEK = dict(
    zip(
        "αβγδεϵζηθϑικλμνξπϖρϱσςτυφϕχψωΓΔΘΛΞΠΣΥΦΨΩ",
        """alpha beta gamma delta varepsilon epsilon zeta eta theta vartheta iota kappa lambda mu nu
        xi pi varpi rho varrho sigma varsigma tau upsilon varphi phi chi psi omega Gamma Delta Theta
        Lambda Xi Pi Sigma Upsilon Phi Psi Omega""".split(),
        strict=True,
    )
)
_SYMBOLS = dict(
    zip(
        "×±≥≤≈≠→←↑↓↔·∗⋆★∞∼✓✔✗✘ℓ∆∅⊕⊗•",
        """times pm geq leq approx neq rightarrow leftarrow uparrow downarrow leftrightarrow
        cdot ast star star infty sim surd surd times times ell Delta emptyset oplus otimes
        bullet""".split(),
        strict=True,
    )
)
_SPELLINGS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"$\\{name}$" for character, name in (_GREEK | _SYMBOLS).items()},
    # TeX has no commands for the Greek letters that look like Latin ones.
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),
    # LaTeX reads these from UTF-8 in any font encoding.
    **{character: character for character in "ßæÆøØœŒłŁıİ‘’“”§"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    "[": "{[}",  # after \\ it would start an optional argument
    "*": "{*}",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "‐": "-",
    "−": "$-$",
    "⁄": "/",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "°": r"$^\circ$",
}
# LaTeX's accent command for each combining character.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)
_SCRIPTS = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}


def _character(character: str) -> str:
    """LaTeX for one character. One that has no spelling here is decomposed, as "é" can be."""
    if character in _SPELLINGS or character.isascii():
        return _SPELLINGS.get(character, character)
    if (plainer := unicodedata.normalize("NFKD", character)) == character:
        return f"{{[}}U+{ord(character):04X}]"  # pdflatex has no font for it
    base, accents = plainer[0], plainer[1:]
    if accents and all(map(unicodedata.combining, accents)):
        text = _character(base)
        for accent in accents:
            if accent in _ACCENTS and base.isascii():
                text = f"\\{_ACCENTS[accent]}{{{text}}}"
        return text
    text = "".join(map(_character, plainer))
    script = _SCRIPTS.get(unicodedata.decomposition(character).partition(" ")[0])
    return f"{script}{{{text}}}" if script else text


def _latex(text: str) -> str:
    spelled = "".join(map(_character, unicodedata.normalize("NFC", one_line(text))))
    return re.sub("-(?=-)", "-{}", spelled)  # two hyphens would make a dash


def _in_two_lines(heading: str) -> tuple[str, str]:
    """Break a heading that ends in a unit, since those are what makes a paper's table wide."""
    words = heading.split(" ") if heading.endswith(")") else [heading]
    splits = [(" ".join(words[:n]), " ".join(words[n:])) for n in range(1, len(words))]
    return min(splits, key=lambda lines: max(map(len, lines)), default=(heading, ""))


def _tabular(table: Table, is_narrow: bool) -> list[str]:
    broken = zip(*map(_in_two_lines, table.columns), strict=True)
    headings = broken if is_narrow else [table.columns]
    header = [_row(map(_latex, line)) for line in headings if any(line)]
    body = [_row(map(_cell, row)) for row in table.rows]
    layout = "".join("l" if n in table.text_columns else "r" for n in range(len(table.columns)))
    layout = f"@{{}}{layout}@{{}}" if is_narrow else layout
    start = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", *header, r"\midrule"]
    return [*start, *body, r"\bottomrule", r"\end{tabular}%" if is_narrow else r"\end{tabular}"]


def _cell(cell: Cell) -> str:
    citation = rf"~\cite{{{cell.cite}}}" if cell.cite else ""
    return r"\quad " * cell.indent + _latex(cell.text) + citation


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _float(document: Document, table: Table) -> list[str]:
    note = _latex(table.note)
    return [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(document.caption)}}}",
        *([rf"\label{{{document.latex_label}}}"] if document.latex_label else []),
        r"\smallskip\small\setlength{\tabcolsep}{4pt}",
        r"\providecommand{\resizebox}[3]{#3}% With graphicx, a wide table shrinks to fit.",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *_tabular(table, is_narrow=True),
        "}",
        *([rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {note}}}"] if note else []),
        r"\end{table}",
    ]


def as_latex(document: Document) -> str:
    comments = [] if document.caption else [document.title, document.subtitle]
    comments += [*document.warnings, *map(": ".join, document.footer)]
    lines = [r"% Needs \usepackage{booktabs}.", *(f"% {_latex(comment)}" for comment in comments)]
    for table in document.tables:
        lines.append("")
        if document.caption:
            lines += _float(document, table)
        else:
            lines += [f"% {_latex(table.note)}"] if table.note else []
            lines += _tabular(table, is_narrow=False)
    return "\n".join(lines) + "\n"
