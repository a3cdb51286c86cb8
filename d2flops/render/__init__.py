"""Reports as text, JSON, CSV, Markdown, LaTeX and HTML, all over the same rows. No torch here."""

import json
from dataclasses import asdict
from html import escape
from typing import Any

from d2flops.render.document import Detail, Document
from d2flops.render.tables import comparison as comparison_tables
from d2flops.render.tables import cost as cost_tables
from d2flops.render.tables import differences
from d2flops.render.tables import fit as fit_tables
from d2flops.render.tables import paper as paper_table
from d2flops.results import serialization
from d2flops.results.cost_data import ReportData
from d2flops.results.diagnosis_data import DiagnosisData
from d2flops.results.fit_data import FitData
from d2flops.results.table_data import TableLayout


def render_report(
    data: ReportData, format: str, detail: Detail | None = None, columns: int | None = None
) -> str:
    """`columns` is the width of the terminal that text will go to, if it goes to one."""
    if format == "json":
        return _as_json(serialization.report_to_dict(data))
    return _render(cost_tables.document(data, detail or Detail()), [data], format, columns)


def comparison_document(reports: list[ReportData], layout: TableLayout | None) -> Document:
    """With a layout, the comparison is a paper's table."""
    return paper_table.document(reports, layout) if layout else comparison_tables.document(reports)


def comparison_to_dict(reports: list[ReportData], layout: TableLayout | None) -> dict[str, Any]:
    return {
        "schema": serialization.SCHEMA,
        "reports": list(map(serialization.report_to_dict, reports)),
        "differences": differences.to_dicts(reports),
        "warnings": comparison_document(reports, layout).warnings,
        "table": asdict(layout) if layout else None,
    }


def render_comparison(
    reports: list[ReportData], layout: TableLayout | None, format: str, columns: int | None = None
) -> str:
    if format == "json":
        return _as_json(comparison_to_dict(reports, layout))
    return _render(comparison_document(reports, layout), reports, format, columns, layout)


def render_fit(data: FitData, format: str, columns: int | None = None) -> str:
    if format == "json":
        return _as_json(serialization.fit_to_dict(data))
    return _render(fit_tables.document(data), [], format, columns)


def render_diagnosis(data: DiagnosisData, format: str, columns: int | None = None) -> str:
    if format == "json":
        return _as_json(serialization.diagnosis_to_dict(data))
    from d2flops.render.writers.diagnosis import diagnosis_text

    text = diagnosis_text(data, columns)
    return f"<pre>{escape(text)}</pre>" if format == "notebook" else text


def _as_json(content: Any) -> str:
    return json.dumps(content, indent=1) + "\n"


def _render(
    document: Document,
    reports: list[ReportData],
    format: str,
    columns: int | None,
    layout: TableLayout | None = None,
) -> str:
    # Each writer is imported on use: rich, and plotly far more, take time to load.
    if format == "text":
        from d2flops.render.writers.text import as_text

        return as_text(document, columns)
    if format in ("html", "notebook"):
        from d2flops.render.writers.html import as_fragment, as_page

        return as_page(document, reports, layout) if format == "html" else as_fragment(document)
    from d2flops.render.writers.latex import as_latex
    from d2flops.render.writers.markup import as_csv, as_markdown

    return {"csv": as_csv, "latex": as_latex, "markdown": as_markdown}[format](document)
