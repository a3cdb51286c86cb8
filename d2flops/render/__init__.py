"""Reports as text, JSON, CSV, Markdown, LaTeX and HTML, all over the same rows. No torch here."""

import json
from typing import Any

from d2flops.render import comparison, report
from d2flops.render.document import Document
from d2flops.results import serialization
from d2flops.results.data import ReportData


def render_report(data: ReportData, format: str, depth: int = 1, columns: int | None = None) -> str:
    """`columns` is the width of the terminal that text will go to, if it goes to one."""
    if format == "json":
        return as_json(serialization.to_dict(data))
    return _render(report.document(data, depth), [data], format, columns)


def render_comparison(reports: list[ReportData], format: str, columns: int | None = None) -> str:
    if format == "json":
        return as_json(comparison.to_dict(reports))
    return _render(comparison.document(reports), reports, format, columns)


def as_json(content: Any) -> str:
    return json.dumps(content, indent=1) + "\n"


def _render(document: Document, reports: list[ReportData], format: str, columns: int | None) -> str:
    # Each writer is imported on use: rich, and plotly far more, take time to load.
    if format == "text":
        from d2flops.render.text import as_text

        return as_text(document, columns)
    if format in ("html", "notebook"):
        from d2flops.render.html import as_fragment, as_page

        return as_page(document, reports) if format == "html" else as_fragment(document)
    from d2flops.render.markup import as_csv, as_latex, as_markdown

    return {"csv": as_csv, "latex": as_latex, "markdown": as_markdown}[format](document)
