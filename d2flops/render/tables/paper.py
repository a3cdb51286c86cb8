"""The document of a paper's table: a row for each report, in the columns that the user chose."""

import math
from typing import Any

from d2flops.render.document import AT_LEAST, Cell, Document, Table, unit_for
from d2flops.render.method import method_text
from d2flops.render.tables import gpu, mismatches, sentences
from d2flops.render.tables.captions import caption
from d2flops.results.columns import GPU_TIME, Column, Metric
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import ComparisonData, TableLayout, Value

_MISSING = Cell("–")
_LEAST_DECIMALS = 2


def document(reports: list[ReportData], layout: TableLayout) -> Document:
    comparison, counted = ComparisonData(reports, layout), layout.counted_columns()
    names = mismatches.report_names(comparison)
    columns = [(layout.swept_key or "Model", list(map(Cell, layout.swept_values or names)))]
    for name in layout.columns:
        if name in counted:
            columns.append(_counted_cells(reports, *counted[name]))
        else:
            columns.append((name, [_users_cell(values.get(name)) for values in layout.values]))
    headings, cells = zip(*columns, strict=True)
    rows = [
        _csv_row(data, name, layout, values)
        for data, name, values in zip(reports, names, layout.values, strict=True)
    ]
    shared = mismatches.shared_warnings(comparison)
    rows[0]["method.warnings"] = " ".join([*shared, rows[0]["method.warnings"]]).strip()
    title, method = layout.caption, caption(reports, names, layout)
    first_sentence = title if title.endswith((".", "?", "!")) else f"{title}."
    return Document(
        title or "Table",
        method,
        [Table("Table", list(headings), list(map(list, zip(*cells, strict=True))))],
        mismatches.all_warnings(comparison),
        _methods(reports, names),
        rows,
        caption=f"{first_sentence} {method}" if title else method,
        latex_label=layout.latex_label,
    )


def _methods(reports: list[ReportData], names: list[str]) -> list[tuple[str, str]]:
    """What all rows have in common, and then the rest of each one's method."""
    methods = list(map(sentences.method_in_brief, reports))
    common = [item for item in methods[0] if all(item in method for method in methods)]
    rests = [[item for item in method if item not in common] for method in methods]
    stated = [("Every row", common), *zip(names, rests, strict=True)]
    return [(name, "; ".join(items)) for name, items in stated if items]


def heading_of(column: Column, part: str = "") -> str:
    """Such as "Parameters", or "Neck parameters" and "Neck MACs" for a part."""
    heading = column.paper_heading or column.heading
    if not part:
        return heading
    is_acronym = heading[:2].isupper()
    return f"{part[0].upper()}{part[1:]} {heading if is_acronym else heading.lower()}"


def sign_of(data: ReportData, column: Column, part: str = "") -> str:
    """What goes before the figure: a sign if it is an estimate or a lower bound."""
    if column == GPU_TIME:
        return gpu.sign(data.is_lower_bound())
    return AT_LEAST if isinstance(column, Metric) and data.is_lower_bound(part) else ""


def _counted_cells(reports: list[ReportData], column: Column, part: str) -> tuple[str, list[Cell]]:
    """A column's heading and cells. All the cells have one unit, which the heading gives."""
    present = list(filter(None, (data.value(column, part) for data in reports)))
    suffix, size = unit_for(max(present, default=0), column.unit)
    is_whole = size == 1 and all(value == int(value) for value in present)

    def cell(data: ReportData) -> Cell:
        if (value := data.value(column, part)) is None:
            return _MISSING
        # A small figure keeps two digits, so that it does not read as 0.
        needed = 1 - math.floor(math.log10(value / size)) if value > 0 else 0
        decimals = 0 if is_whole else max(_LEAST_DECIMALS, needed)
        return Cell(f"{sign_of(data, column, part)}{value / size:,.{decimals}f}", value)

    heading = heading_of(column, part)
    return f"{heading} ({suffix})" if suffix else heading, list(map(cell, reports))


def _users_cell(value: Value | None) -> Cell:
    return _MISSING if value is None else Cell(str(value), as_number(str(value)))


def as_number(text: str) -> float | None:
    """The finite number that the text spells, if it spells one."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _csv_row(
    data: ReportData, label: str, layout: TableLayout, values: dict[str, Value]
) -> dict[str, Any]:
    """One line of CSV. The method's keys have a prefix, which keeps them apart from the user's."""
    text, counted = method_text(data.method), layout.counted_columns()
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
    own = values | {name: data.value(*column) for name, column in counted.items()}
    figures = {name: own.get(name) for name in layout.columns}
    return {"label": label, **figures, **{f"method.{key}": value for key, value in method.items()}}
