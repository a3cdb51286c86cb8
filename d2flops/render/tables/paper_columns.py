"""The rows and columns of a paper's table, which its document and its figure both show."""

import math
import re
from typing import NamedTuple

from d2flops.render.document import AT_LEAST, Cell, unit_for
from d2flops.render.tables import gpu, mismatches
from d2flops.results.columns import GPU_TIME, Column, Metric
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import (
    ComparisonData,
    QuotedRow,
    TableLayout,
    Value,
    column_named,
)
from d2flops.results.units import size_in_heading

_MISSING = Cell("–")
_LEAST_DECIMALS = 2
# What papers put after a figure: a percent sign, a spread, a gain in brackets or a mark.
_REMARK = re.compile(r"(?<=\d)\s*[%±(*†‡].*")


class PaperRow(NamedTuple):
    """A row of the table, counted or quoted."""

    name: str
    values: dict[str, Value]
    series: str
    cite: str
    source: ReportData | QuotedRow


class PaperColumn(NamedTuple):
    """A column as it is shown, with a cell for each row."""

    heading: str
    cells: list[Cell]
    #: What divides a cell's value to give it in the heading's unit.
    size: float = 1


def rows_of(reports: list[ReportData], layout: TableLayout) -> list[PaperRow]:
    comparison = ComparisonData(reports, layout)
    names, mark = mismatches.report_names(comparison), mismatches.quoted_mark(comparison)
    series, cite = (texts or [""] * len(reports) for texts in (layout.series, layout.cite))
    rows = list(map(PaperRow, names, layout.values, series, cite, reports))
    for row in reversed(layout.quoted):
        quoted = PaperRow(row.label + mark, row.values, row.series, row.cite, row)
        rows.insert(row.after_reports, quoted)
    return rows


def column_of(name: str, rows: list[PaperRow], layout: TableLayout) -> PaperColumn:
    heading, counted = layout.headings.get(name, ""), layout.counted_columns()
    if name not in counted:
        return PaperColumn(heading or name, [_users_cell(row.values.get(name)) for row in rows])
    column, part = counted[name]
    figures = [figure_of(row, name, layout) for row in rows]
    present = list(filter(None, figures))
    # All the cells have one unit, which the heading gives.
    suffix, size = unit_for(max(present, default=0), column.unit)
    if named_size := size_in_heading(heading, column.unit):
        suffix, size = "", named_size
    is_whole = size == 1 and all(value == int(value) for value in present)

    def cell(row: PaperRow, value: float | None) -> Cell:
        if value is None:
            return _MISSING
        magnitude = math.floor(math.log10(value / size)) if value > 0 else 1
        # A small figure keeps two digits, so that it does not read as 0.
        decimals = max(_LEAST_DECIMALS, 1 - magnitude)
        if isinstance(row.source, ReportData):
            sign = sign_of(row.source, column, part)
            return Cell(f"{sign}{value / size:,.{0 if is_whole else decimals}f}", value)
        published = layout.quoted_figure(row.source, name)
        assert published is not None
        decimals = max(min(published.digits - 1 - magnitude, decimals + 1), 0)
        return Cell(f"{value / size:,.{decimals}f}", value)

    heading = heading or heading_of(column, part)
    cells = list(map(cell, rows, figures))
    return PaperColumn(f"{heading} ({suffix})" if suffix else heading, cells, size)


def figure_of(row: PaperRow, name: str, layout: TableLayout) -> float | None:
    """A row's unrounded figure in one of the columns that d2flops fills."""
    if isinstance(row.source, ReportData):
        return row.source.value(*column_named(name))
    published = layout.quoted_figure(row.source, name)
    return published.value if published else None


def heading_of(column: Column, part: str = "") -> str:
    """Such as "Parameters", or "Neck parameters" and "Neck MACs" for a part."""
    heading = column.paper_heading or column.heading
    if not part:
        return heading
    is_acronym = heading[:2].isupper()
    return f"{part[0].upper()}{part[1:]} {heading if is_acronym else heading.lower()}"


def is_lower_bound(data: ReportData, column: Column, part: str = "") -> bool:
    """Whether the figure leaves out uncounted work."""
    return (isinstance(column, Metric) or column == GPU_TIME) and data.is_lower_bound(part)


def sign_of(data: ReportData, column: Column, part: str = "") -> str:
    """What goes before the figure: a sign if it is an estimate or a lower bound."""
    is_low = is_lower_bound(data, column, part)
    if column == GPU_TIME:
        return gpu.sign(is_low)
    return AT_LEAST if is_low else ""


def _users_cell(value: Value | None) -> Cell:
    return _MISSING if value is None else Cell(str(value), number_in(value))


def as_number(text: str) -> float | None:
    """The finite number that the text spells, if it spells one."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def number_in(value: Value | None) -> float | None:
    """The number that a user's value starts with, such as 37.9 for "37.9 ± 0.2"."""
    return as_number(_REMARK.sub("", str(value)))
