"""The document of a paper's table: a row for each model, in the columns that the user chose.

It is made to be published, so it shows no absolute path.
"""

from typing import Any

from d2flops.render.document import Cell, Document, Table
from d2flops.render.method import method_text
from d2flops.render.paths import distinct_names, without_folders
from d2flops.render.tables import captions, gpu, mismatches, sentences
from d2flops.render.tables.paper_columns import PaperRow, column_of, figure_of, rows_of
from d2flops.render.terms import cost_terms
from d2flops.results.columns import GPU_TIME
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import FIRST_COLUMN, ComparisonData, TableLayout


def document(reports: list[ReportData], layout: TableLayout) -> Document:
    comparison, rows = ComparisonData(reports, layout), rows_of(reports, layout)
    names = mismatches.report_names(comparison)
    title = without_folders(layout.caption) if layout.swept_key else layout.caption
    title = title or "The cost of each model"
    method, note = captions.method_and_note(reports, names, layout)
    table = _table(rows, layout)
    table.note = without_folders(note)
    csv_rows = [_csv_row(row, layout) for row in rows]
    if first := next((row for row in csv_rows if not row["method.quoted"]), None):
        shared = map(without_folders, mismatches.shared_warnings(comparison))
        first["method.warnings"] = " ".join([*shared, first["method.warnings"]]).strip()
    return Document(
        title,
        method,
        [table],
        list(map(without_folders, mismatches.all_warnings(comparison))),
        _methods(comparison, names),
        csv_rows,
        caption=f"{title}{'' if title.endswith(('.', '?', '!')) else '.'} {method}",
        latex_label=layout.latex_label,
        terms=cost_terms(reports),
    )


def _table(rows: list[PaperRow], layout: TableLayout) -> Table:
    columns = [column_of(name, rows, layout) for name in layout.columns]
    labels = distinct_names(layout.swept_values) or [row.name for row in rows]
    first = layout.headings.get(FIRST_COLUMN) or layout.swept_key or "Model"
    names = [Cell(label, cite=row.cite) for label, row in zip(labels, rows, strict=True)]
    cells = zip(names, *(column.cells for column in columns), strict=True)
    headings = [first, *(column.heading for column in columns)]
    return Table("Table", headings, list(map(list, cells)))


def _methods(comparison: ComparisonData, names: list[str]) -> list[tuple[str, str]]:
    """What all the counted rows have in common, and then the rest of each one's method."""
    methods = list(map(sentences.method_in_brief, comparison.reports))
    common = [item for first in methods[:1] for item in first if all(item in m for m in methods)]
    rests = [[item for item in method if item not in common] for method in methods]
    stated = [(mismatches.all_rows(comparison), common), *zip(names, rests, strict=True)]
    return [(name, without_folders("; ".join(items))) for name, items in stated if items]


def _csv_row(row: PaperRow, layout: TableLayout) -> dict[str, Any]:
    """One line of CSV. The method's keys have a prefix, which keeps them apart from the user's."""
    data, counted = row.source, layout.counted_columns()
    own = row.values | {name: figure_of(row, name, layout) for name in counted}
    line: dict[str, Any] = {"label": row.name, **{name: own.get(name) for name in layout.columns}}
    if not isinstance(data, ReportData):
        return line | {"label": data.label, "method.quoted": True}
    text = method_text(data.method)
    method = {
        "model": text.get("source", sentences.model_name(data)),
        **{key: text.get(key) for key in ("overrides", "data", "weights")},
        **{key: getattr(data, key) for key in ("mode", "training", "num_samples", "batch_size")},
        "precision": data.precision,
        "lower_bound": data.is_lower_bound(),
        "warnings": " ".join(sentences.warnings(data)),
    }
    if any(column == GPU_TIME for column, _ in counted.values()):
        method["gpu_time"] = gpu.caption_text(data)
    for key, value in method.items():
        line[f"method.{key}"] = without_folders(value) if isinstance(value, str) else value
    return line | {"method.quoted": False}
