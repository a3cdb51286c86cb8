"""Rendering any result in any format."""

import json
from collections.abc import Iterable
from html import escape
from pathlib import Path

from d2flops.errors import InputError
from d2flops.render.document import Detail, Document
from d2flops.render.notes import note_text
from d2flops.render.tables import comparison, cost, fit, mismatches, paper, sentences
from d2flops.render.tables.trade_offs import TradeOffs, trade_offs
from d2flops.render.words import folding
from d2flops.render.writers.json import Result, to_dict
from d2flops.results.cost_data import ReportData
from d2flops.results.diagnosis_data import DiagnosisData
from d2flops.results.fit_data import FitData
from d2flops.results.table_data import ComparisonData

_FORMAT_OF_SUFFIX = {
    ".txt": "text",
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".tex": "latex",
    ".html": "html",
    ".htm": "html",
    ".pdf": "pdf",
    ".svg": "svg",
}
#: These give a table's figure of accuracy against cost.
FIGURE_FORMATS = ("pdf", "svg")
_OF_A_DOCUMENT = ("text", "json", "csv", "markdown", "latex", "html")
#: The formats that each kind of result can be written in.
FORMATS: dict[type, tuple[str, ...]] = {
    ReportData: _OF_A_DOCUMENT,
    ComparisonData: _OF_A_DOCUMENT + FIGURE_FORMATS,
    FitData: _OF_A_DOCUMENT,
    DiagnosisData: ("text", "json", "html"),
}


def format_of(path: Path, kind: type) -> str:
    """The format that the file's suffix implies, for a result of this kind."""
    known = {suffix: name for suffix, name in _FORMAT_OF_SUFFIX.items() if name in FORMATS[kind]}
    if (suffix := path.suffix.lower()) not in known:
        raise InputError(
            f"The name {path} implies no format of this result. End it in {', '.join(known)}."
        )
    return known[suffix]


def file_content(result: Result, format: str, detail: Detail | None = None) -> bytes:
    """The result in one of its `FORMATS`."""
    if format in FIGURE_FORMATS:
        from d2flops.render.writers.figure import as_figure

        return as_figure(_trade_offs(result), format)
    return render(result, format, detail).encode("utf-8", errors="replace")


def _trade_offs(result: Result) -> TradeOffs:
    return trade_offs(result if isinstance(result, ComparisonData) else ComparisonData([]))


def render(
    result: Result, format: str, detail: Detail | None = None, width: int | None = None
) -> str:
    """The result in one of the formats that are text, or as HTML for a "notebook".

    `width` is that of the terminal, if the text goes to one. Each writer is imported on use,
    because rich and the plotting libraries take time to load.
    """
    if format == "json":
        return json.dumps(to_dict(result), indent=1) + "\n"
    if isinstance(result, DiagnosisData):
        return _diagnosis(result, format, width)
    if format in ("html", "notebook"):
        from d2flops.render.writers.html import as_fragment, as_page

        with folding():
            document, models = _document(result, detail or Detail())
            return (as_page if format == "html" else as_fragment)(document, models)
    document, _ = _document(result, detail or Detail())
    if format == "text":
        from d2flops.render.writers.text import as_text

        return as_text(document, width)
    from d2flops.render.writers.latex import as_latex
    from d2flops.render.writers.markup import as_csv, as_markdown

    return {"csv": as_csv, "latex": as_latex, "markdown": as_markdown}[format](document)


def _diagnosis(data: DiagnosisData, format: str, width: int | None) -> str:
    if format == "html":
        from d2flops.render.writers.html import diagnosis_page

        with folding():
            return diagnosis_page(data)
    from d2flops.render.writers.diagnosis import diagnosis_text

    text = diagnosis_text(data, width)
    return f"<pre>{escape(text)}</pre>" if format == "notebook" else text


def warnings_of(result: Result) -> list[str]:
    """The warnings that a command repeats on stderr. A diagnosis has its notes in its text."""
    if isinstance(result, ReportData):
        return sentences.warnings(result)
    if isinstance(result, ComparisonData):
        return mismatches.all_warnings(result)
    return list(map(note_text, result.notes)) if isinstance(result, FitData) else []


def figure_warnings(result: Result, formats: Iterable[str]) -> list[str]:
    """What a figure leaves out, if one of the formats is a figure's. It cannot say so itself."""
    return _trade_offs(result).warnings if set(formats) & set(FIGURE_FORMATS) else []


def _document(
    result: ReportData | ComparisonData | FitData, detail: Detail
) -> tuple[Document, ComparisonData]:
    """The document, and the cost reports behind it, of which an HTML page draws charts."""
    if isinstance(result, ReportData):
        return cost.document(result, detail), ComparisonData([result])
    if isinstance(result, FitData):
        return fit.document(result), ComparisonData([])
    if result.layout is None:
        return comparison.document(result.reports), result
    return paper.document(result.reports, result.layout), result
