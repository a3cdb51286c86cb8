"""The document of a comparison: several reports side by side, each against the first."""

from typing import Any

from d2flops.render.document import AT_LEAST, Cell, Document, Table, number
from d2flops.render.tables import cost, mismatches, resources, sentences
from d2flops.render.tables.differences import Bound, Difference, bound_of, difference, part_names
from d2flops.render.tables.module_lines import Line
from d2flops.results.columns import METRICS, PARAMETERS, Column, Shown, cost_columns
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.table_data import ComparisonData, PartColumn

_SIGNS: dict[Bound, str] = {None: "", "lower": AT_LEAST, "upper": "≤ ", "unknown": "counted "}
_SIGNS_EXPLAINED = (
    "A difference with ≥ or ≤ is a bound, as one side has uncounted work. Where both have, it is "
    'marked "counted", and the true difference may lie on either side of it.'
)
#: The reports by their letters. The first is "A".
Lettered = dict[str, ReportData]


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
    return Document("Comparison", _subtitle(lettered), tables, warnings, footer, rows)


def _subtitle(lettered: Lettered) -> str:
    groups = mismatches.names_by_text(lettered, map(sentences.conditions, lettered.values()))
    stated = [f"{', '.join(letters)}: {text}" for text, letters in groups.items()]
    conditions = "; ".join(stated if len(groups) > 1 else groups)
    return f"{conditions}; means per sample, and differences from A"


def _totals(lettered: Lettered) -> Table:
    columns = [PartColumn(column) for column in cost_columns(Shown.HEADLINE)]
    rows = [
        [Cell(f"{letter}: {sentences.variant_name(data)}"), *_means(data, columns)]
        for letter, data in lettered.items()
    ]
    headings = ["Model", *(column.heading for column, _ in columns)]
    return Table("Mean cost of a sample", headings, rows + _difference_rows(lettered, columns))


def _parts_table(lettered: Lettered, column: Column) -> Table:
    parts = part_names(list(lettered.values()))
    columns = [PartColumn(column, part) for part in parts]
    with_parts = {letter: data for letter, data in lettered.items() if data.parts}
    rows = [[Cell(letter), *_means(data, columns)] for letter, data in with_parts.items()]
    if "A" in with_parts:
        rows += _difference_rows(with_parts, columns)
    return Table(f"{column.heading} by part", [column.heading, *map(str.capitalize, parts)], rows)


def _means(data: ReportData, columns: list[PartColumn]) -> list[Cell]:
    rows = data.parts | {"": data.total}
    return [
        cost.mean_cell(Line(part, rows.get(part, Row()), data.is_lower_bound(part)), column)
        for column, part in columns
    ]


def _difference_rows(lettered: Lettered, columns: list[PartColumn]) -> list[list[Cell]]:
    """For each report after the first, one row of absolute differences and one of percentages."""
    rows = []
    for letter, data in list(lettered.items())[1:]:
        absolute, relative = [Cell(f"{letter} - A")], [Cell(f"{letter} - A in %")]
        for column, part in columns:
            change = difference(data, lettered["A"], column, part)
            sign = _SIGNS[change.bound] + ("+" if (change.absolute or 0) > 0 else "")
            absolute.append(number(change.absolute, column.unit, sign))
            relative.append(_percentage(change))
        rows += [absolute, relative]
    return rows


def _percentage(change: Difference) -> Cell:
    ratio = change.relative
    return Cell("") if ratio is None else Cell(f"{_SIGNS[change.bound]}{ratio:+.1%}", ratio)


def _resource_table(lettered: Lettered) -> Table:
    columns = resources.compared(list(lettered.values()))
    rows = [
        [Cell(letter), *(number(data.value(column), column.unit) for column in columns)]
        for letter, data in lettered.items()
    ]
    percentages = _difference_rows(lettered, list(map(PartColumn, columns)))[1::2]
    headings = ["Model", *(column.heading for column in columns)]
    return Table("Memory and latency", headings, rows + percentages)


def _csv_rows(data: ReportData, first: ReportData) -> list[dict[str, Any]]:
    rows = []
    for line in [cost.total_line(data), *cost.part_lines(data)]:
        row = cost.csv_row(data, "part" if line.name else "total", line)
        is_compared = bool(first.parts) or not line.name
        for column in cost_columns(Shown.HEADLINE):
            change = difference(data, first, column, line.name)
            row[f"{column.key}_difference"] = change.absolute if is_compared else None
        has_bound = is_compared and data is not first
        row["difference_bound"] = bound_of(data, first, line.name) if has_bound else None
        rows.append(row)
    return rows
