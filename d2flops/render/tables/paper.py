"""Several reports as one table for a paper: a row for each, in the columns that were chosen."""

import math
from typing import Any

from d2flops.render.document import Cell, Document, Table, unit_for
from d2flops.render.tables import remarks
from d2flops.render.tables.bounds import AT_LEAST, lacks_work
from d2flops.render.tables.captions import caption
from d2flops.render.tables.columns import TableColumn, column_named
from d2flops.render.tables.mismatches import merged_warnings, mismatches
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import TableLayout, Value

_MISSING = Cell("–")
_LEAST_DECIMALS = 2


def row_names(reports: list[ReportData]) -> list[str]:
    return list(map(remarks.variant_name, reports))


def counted_columns(layout: TableLayout) -> dict[str, TableColumn]:
    """All but those of the user's own values."""
    given = {name for values in layout.values for name in values}
    return {name: column_named(name) for name in layout.columns if name not in given}


def document(reports: list[ReportData], layout: TableLayout) -> Document:
    names, counted = row_names(reports), counted_columns(layout)
    columns = [(layout.swept_key or "Model", list(map(Cell, layout.swept_values or names)))]
    for name in layout.columns:
        if name in counted:
            columns.append(_counted(counted[name], reports))
        else:
            columns.append((name, [_given(values.get(name)) for values in layout.values]))
    headings, cells = zip(*columns, strict=True)
    table = Table("Table", list(headings), list(map(list, zip(*cells, strict=True))))

    swept_shapes = layout.swept_values if layout.swept_key == "shape" else []
    method = caption(reports, names, [*counted.values()], swept_shapes)
    # The key that a sweep varies may be meant to change these.
    shared = mismatches(reports, names, ("data", "input sizes") if layout.swept_key else ())
    if missing := layout.missing_rows:
        shared.insert(
            0, f"Partial: the run was interrupted, and {missing} more of its rows never ran."
        )
        method += f" {shared[0]}"
    records = [
        _record(data, name, layout.columns, counted, values)
        for data, name, values in zip(reports, names, layout.values, strict=True)
    ]
    records[0]["method.warnings"] = " ".join([*shared, records[0]["method.warnings"]]).strip()
    return Document(
        layout.caption or "Table",
        method,
        [table],
        shared + merged_warnings(reports, names),
        _methods(reports, names),
        records,
        caption=" ".join(filter(None, (_as_sentence(layout.caption), method))),
        latex_label=layout.latex_label,
    )


def _methods(reports: list[ReportData], names: list[str]) -> list[tuple[str, str]]:
    """What all rows have in common, and then the rest of each one's method."""
    methods = list(map(remarks.method_in_brief, reports))
    common = [item for item in methods[0] if all(item in method for method in methods)]
    rests = [[item for item in method if item not in common] for method in methods]
    stated = [("Every row", common), *zip(names, rests, strict=True)]
    return [(name, "; ".join(items)) for name, items in stated if items]


def _as_sentence(text: str) -> str:
    return text + "." * (bool(text) and not text.endswith((".", "?", "!")))


def _counted(column: TableColumn, reports: list[ReportData]) -> tuple[str, list[Cell]]:
    """One unit for the whole column."""
    values = list(map(column.of, reports))
    present = [value for value in values if value]
    suffix, size = unit_for(max(present, default=0), column.unit)
    is_whole = size == 1 and all(value == int(value) for value in present)

    def cell(value: float, data: ReportData) -> Cell:
        # A small figure keeps two digits, so that it does not read as 0.
        needed = 1 - math.floor(math.log10(value / size)) if value > 0 else 0
        decimals = 0 if is_whole else max(_LEAST_DECIMALS, needed)
        return Cell(f"{AT_LEAST * column.is_a_bound(data)}{value / size:,.{decimals}f}", value)

    cells = [
        _MISSING if value is None else cell(value, data)
        for value, data in zip(values, reports, strict=True)
    ]
    return column.heading + f" ({suffix})" * bool(suffix), cells


def _given(value: Value | None) -> Cell:
    return _MISSING if value is None else Cell(str(value), as_number(str(value)))


def as_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _record(
    data: ReportData,
    label: str,
    columns: list[str],
    counted: dict[str, TableColumn],
    values: dict[str, Value],
) -> dict[str, Any]:
    """One line of CSV. The method's keys have a prefix, which keeps them apart from the user's."""
    method = {
        "model": data.method.get("source", remarks.model_name(data)),
        **{key: data.method.get(key) for key in ("overrides", "data", "weights")},
        **{key: getattr(data, key) for key in ("mode", "training", "num_samples", "batch_size")},
        "precision": data.precision,
        "lower_bound": lacks_work(data),
        "warnings": " ".join(remarks.warnings(data)),
    }
    return {
        "label": label,
        **{
            name: counted[name].of(data) if name in counted else values.get(name)
            for name in columns
        },
        **{f"method.{key}": value for key, value in method.items()},
    }
