"""A comparison: several reports side by side, and how much each differs from the first."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from d2flops.anatomy import USUAL_PARTS
from d2flops.render.document import AT_LEAST, Cell, Document, Table, number
from d2flops.render.tables import cost, gpu, mismatches, resources, sentences
from d2flops.render.tables.paper_columns import is_lower_bound, sign_of
from d2flops.render.terms import cost_terms
from d2flops.results.columns import (
    GPU_TIME,
    METRICS,
    PARAMETERS,
    USED_PARAMETERS,
    Column,
    Shown,
    cost_columns,
)
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import ComparisonData, PartColumn

#: How a difference relates to the true one when uncounted operators are left out. If both sides
#: leave some out, the true difference may lie on either side.
Bound = Literal["lower", "upper", "unknown"] | None
_SIGNS: dict[Bound, str] = {None: "", "lower": AT_LEAST, "upper": "≤ ", "unknown": "counted "}
_SIGNS_EXPLAINED = (
    "A difference with ≥ or ≤ is a bound, as one side has uncounted work. Where both have, it is "
    'marked "counted", and the true difference may lie on either side of it.'
)
#: The reports by their letters. The first is "A".
Lettered = dict[str, ReportData]


class Difference(NamedTuple):
    """A figure minus the baseline's. Both fields are None if either figure is missing."""

    absolute: float | None
    #: None also for a baseline of zero.
    relative: float | None
    bound: Bound = None


def document(reports: list[ReportData]) -> Document:
    comparison = ComparisonData(reports)
    lettered = dict(zip(mismatches.report_names(comparison), reports, strict=True))
    tables = [_totals(lettered)]
    if resources.compared(reports):
        tables.append(_resource_table(lettered))
    if any(data.parts for data in reports):
        tables += [_parts_table(lettered, METRICS["macs"]), _parts_table(lettered, PARAMETERS)]
    rows = [row for data in reports for row in _csv_rows(data, reports[0])]
    shared = mismatches.shared_warnings(comparison)
    rows[0]["warnings"] = " ".join([*shared, rows[0]["warnings"]]).strip()
    footer = [(key, "; ".join(sentences.method_in_brief(data))) for key, data in lettered.items()]
    if any(data.is_lower_bound() for data in reports):
        footer.append(("Signs", _SIGNS_EXPLAINED))
    warnings = mismatches.all_warnings(comparison)
    tables, terms = [replace(table, is_summary=True) for table in tables], cost_terms(reports)
    return Document("Comparison", _subtitle(lettered), tables, warnings, footer, rows, terms=terms)


def _subtitle(lettered: Lettered) -> str:
    groups = mismatches.names_by_text(lettered, map(sentences.conditions, lettered.values()))
    stated = [f"{', '.join(letters)}: {text}" for text, letters in groups.items()]
    conditions = "; ".join(stated if len(groups) > 1 else groups)
    return f"{conditions}; means per sample, and differences from A"


def _totals(lettered: Lettered) -> Table:
    columns = [PartColumn(column) for column in cost_columns(Shown.HEADLINE)]
    if any(data.has_unused_parameters for data in lettered.values()):
        columns.append(PartColumn(USED_PARAMETERS))
    rows = [
        [Cell(f"{letter}: {sentences.variant_name(data)}"), *_means(data, columns)]
        for letter, data in lettered.items()
    ]
    headings = ["Model", *(column.heading for column, _ in columns)]
    return Table("Mean cost of a sample", headings, rows + _difference_rows(lettered, columns))


def _parts_table(lettered: Lettered, column: Column) -> Table:
    parts = _part_names(list(lettered.values()))
    columns = [PartColumn(column, part) for part in parts]
    with_parts = {letter: data for letter, data in lettered.items() if data.parts}
    rows = [[Cell(letter), *_means(data, columns)] for letter, data in with_parts.items()]
    if "A" in with_parts:
        rows += _difference_rows(with_parts, columns)
    return Table(f"{column.heading} by part", [column.heading, *map(str.capitalize, parts)], rows)


def _means(data: ReportData, columns: list[PartColumn]) -> list[Cell]:
    return [cost.mean_cell(cost.part_line(data, part), column) for column, part in columns]


def _difference_rows(lettered: Lettered, columns: list[PartColumn]) -> list[list[Cell]]:
    """For each report after the first, one row of absolute differences and one of percentages."""
    rows = []
    for letter, data in list(lettered.items())[1:]:
        absolute, relative = [Cell(f"{letter} - A")], [Cell(f"{letter} - A in %")]
        for column, part in columns:
            change = _difference(data, lettered["A"], column, part)
            sign = _SIGNS[change.bound] + ("+" if (change.absolute or 0) > 0 else "")
            absolute.append(number(change.absolute, column.unit, sign))
            ratio, bound = change.relative, _SIGNS[change.bound]
            relative.append(Cell("") if ratio is None else Cell(f"{bound}{ratio:+.1%}", ratio))
        rows += [absolute, relative]
    return rows


def _resource_table(lettered: Lettered) -> Table:
    columns = resources.compared(list(lettered.values()))
    rows = [
        [Cell(letter), *(number(data.value(c), c.unit, sign_of(data, c)) for c in columns)]
        for letter, data in lettered.items()
    ]
    percentages = _difference_rows(lettered, list(map(PartColumn, columns)))[1::2]
    headings = ["Model", *(column.heading for column in columns)]
    if GPU_TIME in columns:
        headings.append("Range of the estimate")
        for row, data in zip_longest(rows + percentages, lettered.values()):
            time = data and data.gpu_time
            row.append(Cell(gpu.range_text(time, data.is_lower_bound()) if time else ""))
    return Table("Memory and latency", headings, rows + percentages)


def _csv_rows(data: ReportData, first: ReportData) -> list[dict[str, Any]]:
    rows = []
    for part in ["", *data.parts]:
        row = cost.csv_row(data, "part" if part else "total", cost.part_line(data, part))
        is_compared = bool(first.parts) or not part
        for column in cost_columns(Shown.HEADLINE):
            change = _difference(data, first, column, part)
            row[f"{column.key}_difference"] = change.absolute if is_compared else None
        has_bound = is_compared and data is not first
        row["difference_bound"] = (
            _bound_of(data, first, METRICS["macs"], part) if has_bound else None
        )
        rows.append(row)
    return rows


def _difference(data: ReportData, first: ReportData, column: Column, part: str = "") -> Difference:
    """The difference in one column, for one part or for the whole model."""
    value, before = data.value(column, part), first.value(column, part)
    if part:  # a part that a model lacks costs it nothing
        value, before = value or 0, before or 0
    if value is None or before is None:
        return Difference(None, None)
    bound = _bound_of(data, first, column, part)
    return Difference(value - before, (value - before) / before if before else None, bound)


def _bound_of(data: ReportData, first: ReportData, column: Column, part: str) -> Bound:
    if is_lower_bound(data, column, part):
        return "unknown" if is_lower_bound(first, column, part) else "lower"
    return "upper" if is_lower_bound(first, column, part) else None


def _part_names(reports: list[ReportData]) -> list[str]:
    """Backbone, neck and head, and then any other part that a model has."""
    return list(dict.fromkeys([*USUAL_PARTS, *(part for data in reports for part in data.parts)]))


def difference_dicts(reports: list[ReportData]) -> list[dict[str, Any]]:
    """The JSON's "differences": a dict for each report after the first."""
    if not reports:  # every row is quoted
        return []
    first, costs = reports[0], cost_columns(Shown.HEADLINE)

    def as_dict(change: Difference) -> dict[str, Any]:
        exact = {"absolute": change.absolute, "relative": change.relative}
        return {**exact, "bound": change.bound} if change.bound else exact

    def of(data: ReportData, columns: list[Column], part: str = "") -> dict[str, Any]:
        return {column.key: as_dict(_difference(data, first, column, part)) for column in columns}

    def of_parts(data: ReportData) -> dict[str, Any]:
        present = {*data.parts, *first.parts} if data.parts and first.parts else set()
        in_order = [part for part in _part_names([first, data]) if part in present]
        return {part: of(data, costs, part) for part in in_order}

    return [
        {
            "model": sentences.model_name(data),
            "baseline": sentences.model_name(first),
            **of(data, costs),
            "parts": of_parts(data),
            **of(data, resources.compared(reports)),
        }
        for data in reports[1:]
    ]
