"""A document as CSV or Markdown. Users' text stays text in both."""

import csv
import io
import re
from typing import Any

from d2flops.render.document import Document, one_line

_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$&#]|(?<![^\W_])_|_(?![^\W_])")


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
            [":---" if at in table.text_columns else "---:" for at in range(len(table.columns))],
            *(
                ["&emsp;" * cell.indent + _markdown(cell.text) for cell in row]
                for row in table.rows
            ),
        ]
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    lines += [f"- **Note:** {_markdown(warning)}" for warning in document.warnings]
    lines += [f"- {_markdown(name)}: {_markdown(text)}" for name, text in document.facts]
    return "\n".join(lines) + "\n"
