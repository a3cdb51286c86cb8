"""Several reports side by side, each against the first."""

from typing import Any

from d2flops.render.document import Cell, Document, Table, number
from d2flops.render.tables import cost as cost_tables
from d2flops.render.tables import remarks
from d2flops.render.tables import resources as resource_tables
from d2flops.render.tables.bounds import SIGNS, bound_of_difference, lacks_work
from d2flops.render.tables.differences import (
    Difference,
    compared_columns,
    difference,
    part_names,
    row_of,
)
from d2flops.render.tables.mismatches import mismatches, own_warnings, sharers
from d2flops.render.tables.module_lines import Line
from d2flops.results.cost_data import ReportData
from d2flops.results.metrics import METRICS, PARAMETERS, Column

_SIGNS_EXPLAINED = (
    "A difference with ≥ or ≤ is a bound, as one side has uncounted work. Where both have, it is "
    'marked "counted", and the true difference may lie on either side of it.'
)


def letters(reports: list[ReportData]) -> list[str]:
    """Names may be long or equal, so differences refer to letters."""
    return [chr(ord("A") + at) if at < 26 else f"#{at + 1}" for at in range(len(reports))]


def document(reports: list[ReportData]) -> Document:
    names, first = letters(reports), reports[0]
    tables = [_totals(reports)]
    if resource_tables.compared(reports):
        tables.append(_resource_table(reports))
    if any(data.parts for data in reports):
        tables += [_parts_table(reports, METRICS["macs"]), _parts_table(reports, PARAMETERS)]
    unlike = mismatches(reports, names)
    records = [record for data in reports for record in _records(data, first)]
    records[0]["warnings"] = " ".join([*unlike, records[0]["warnings"]]).strip()
    methods = ["; ".join(remarks.method_in_brief(data)) for data in reports]
    facts = list(zip(names, methods, strict=True))
    facts += [("Signs", _SIGNS_EXPLAINED)] * any(map(lacks_work, reports))
    warnings = unlike + own_warnings(reports, names)
    return Document("Comparison", _subtitle(reports), tables, warnings, facts, records)


def _subtitle(reports: list[ReportData]) -> str:
    sharing = sharers(letters(reports), map(remarks.conditions, reports))
    stated = [f"{', '.join(who)}: " * (len(sharing) > 1) + text for text, who in sharing.items()]
    return "; ".join([*stated, "means per sample, and differences from A"])


def _totals(reports: list[ReportData]) -> Table:
    named, columns = list(zip(letters(reports), reports, strict=True)), compared_columns()
    figures = [("", column) for column in columns]
    rows = [
        [Cell(f"{letter}: {remarks.variant_name(data)}"), *_means(data, figures)]
        for letter, data in named
    ]
    for letter, data in named[1:]:
        rows += _difference_rows(letter, data, reports[0], figures)
    return Table("Mean cost of a sample", ["Model", *(c.heading for c in columns)], rows)


def _parts_table(reports: list[ReportData], column: Column) -> Table:
    parts = part_names(reports)
    figures = [(part, column) for part in parts]
    named = [pair for pair in zip(letters(reports), reports, strict=True) if pair[1].parts]
    rows = [[Cell(letter), *_means(data, figures)] for letter, data in named]
    for letter, data in named[1:] if reports[0].parts else ():
        rows += _difference_rows(letter, data, reports[0], figures)
    return Table(f"{column.heading} by part", [column.heading, *map(str.capitalize, parts)], rows)


def _means(data: ReportData, figures: list[tuple[str, Column]]) -> list[Cell]:
    """Each figure is a part, or "" for the whole model, with a column."""
    return [
        cost_tables.mean_cell(Line(part, row_of(data, part), lacks_work(data, part)), column)
        for part, column in figures
    ]


def _difference_rows(
    letter: str, data: ReportData, first: ReportData, figures: list[tuple[str, Column]]
) -> list[list[Cell]]:
    absolute, relative = [Cell(f"{letter} - A")], [Cell(f"{letter} - A in %")]
    for part, column in figures:
        change = difference(data, first, column, part)
        value = change.absolute or 0
        absolute.append(number(column, value, SIGNS[change.bound] + "+" * (value > 0)))
        relative.append(_percentage(change))
    return [absolute, relative]


def _percentage(change: Difference) -> Cell:
    ratio = change.relative
    return Cell("") if ratio is None else Cell(f"{SIGNS[change.bound]}{ratio:+.1%}", ratio)


def _resource_table(reports: list[ReportData]) -> Table:
    figures = resource_tables.compared(reports)
    named = list(zip(letters(reports), reports, strict=True))
    rows = [[Cell(letter), *(figure.cell(data) for figure in figures)] for letter, data in named]
    for letter, data in named[1:]:
        changes = (Difference.between(figure.of(data), figure.of(reports[0])) for figure in figures)
        rows.append([Cell(f"{letter} - A in %"), *map(_percentage, changes)])
    return Table("Memory and latency", ["Model", *(figure.heading for figure in figures)], rows)


def _records(data: ReportData, first: ReportData) -> list[dict[str, Any]]:
    records = []
    for line in [cost_tables.total_line(data), *cost_tables.part_lines(data)]:
        record = cost_tables.record(data, "part" if line.name else "total", line)
        is_compared = bool(first.parts) or not line.name
        for column in compared_columns():
            change = difference(data, first, column, line.name)
            record[f"{column.key}_difference"] = change.absolute if is_compared else None
        has_a_bound = is_compared and data is not first
        bound = bound_of_difference(data, first, line.name)
        records.append(record | {"difference_bound": bound if has_a_bound else None})
    return records
