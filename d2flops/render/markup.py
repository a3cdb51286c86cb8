"""A document as CSV, Markdown or LaTeX. Users' text stays text in each."""

import csv
import io
import re
from typing import Any

from d2flops.render.document import Document, one_line

_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$&#]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after \\ it would start an optional argument
        "*": "{*}",
        "×": r"$\times$",
        "≥": r"$\geq$",
    }
)


def _csv_value(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = one_line(value)  # a spreadsheet would run a cell that starts like a formula
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(document: Document) -> str:
    writer = csv.DictWriter(output := io.StringIO(), list(document.records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({k: _csv_value(v) for k, v in record.items()} for record in document.records)
    return output.getvalue()


def _markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", one_line(text)).replace("<", "&lt;")


def as_markdown(document: Document) -> str:
    lines = [f"### {_markdown(document.title)}", "", _markdown(document.subtitle), ""]
    for table in document.tables:
        rows = [
            [_markdown(column) for column in table.columns],
            [":---"] + ["---:"] * (len(table.columns) - 1),
            *(
                ["&emsp;" * cell.indent + _markdown(cell.text) for cell in row]
                for row in table.rows
            ),
        ]
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    lines += [f"- **Note:** {_markdown(warning)}" for warning in document.warnings]
    lines += [f"- {_markdown(name)}: {_markdown(text)}" for name, text in document.facts]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    return one_line(text).translate(_LATEX)


def as_latex(document: Document) -> str:
    remarks = [
        document.title,
        document.subtitle,
        *document.warnings,
        *map(": ".join, document.facts),
    ]
    lines = [r"% Needs \usepackage{booktabs}.", *(f"% {_latex(remark)}" for remark in remarks)]
    for table in document.tables:
        rows = [
            [_latex(column) for column in table.columns],
            *([r"\quad " * cell.indent + _latex(cell.text) for cell in row] for row in table.rows),
        ]
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        layout = "l" + "r" * (len(table.columns) - 1)
        lines += ["", rf"\begin{{tabular}}{{{layout}}}", r"\toprule", header, r"\midrule"]
        lines += [*body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
