"""A document as CSV or Markdown. Users' text stays text in both."""

import csv
import io
import re
from typing import Any

from d2flops.render.document import Document, one_line

_NUMBER = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?%?")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$&#]|(?<![^\W_])_|_(?![^\W_])")


def _csv_value(value: Any) -> Any:
    """Guard text that a spreadsheet would run as a formula. A signed number is no formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def as_csv(document: Document) -> str:
    keys = list(sorted(document.csv_rows, key=len)[-1])  # a quoted row has fewer
    lines: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in document.csv_rows)]
    writer = csv.writer(output := io.StringIO(), lineterminator="\n")
    writer.writerows(map(_csv_value, line) for line in lines)
    return output.getvalue()


def _markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", one_line(text)).replace("<", "&lt;")


def as_markdown(document: Document) -> str:
    lines = [f"### {_markdown(document.title)}", "", _markdown(document.subtitle), ""]
    for table in document.tables:
        rows = [
            [_markdown(column) for column in table.columns],
            [":---" if n in table.text_columns else "---:" for n in range(len(table.columns))],
        ]
        for row in table.rows:
            rows.append(["&emsp;" * cell.indent + _markdown(cell.text) for cell in row])
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
        lines += [_markdown(table.note), ""] if table.note else []
    lines += [f"- **Note:** {_markdown(warning)}" for warning in document.warnings]
    lines += [f"- {_markdown(name)}: {_markdown(text)}" for name, text in document.footer]
    return "\n".join(lines) + "\n"
