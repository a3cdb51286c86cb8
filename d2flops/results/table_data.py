"""The plain data behind a comparison, a sweep or a paper's table. See docs/json.md."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from d2flops.anatomy import OTHER, USUAL_PARTS
from d2flops.results.columns import METRICS, Column, columns_by_table_name
from d2flops.results.cost_data import ReportData
from d2flops.results.units import QuotedFigure, quoted_figure

#: A figure that the user supplies, such as an AP. It is text if a number would lose its spelling,
#: as 41.20 would.
Value = int | float | str
#: A LaTeX label or citation cannot be escaped, so these allow nothing that TeX would act on.
LATEX_LABEL = re.compile(r"[A-Za-z0-9:._-]*")
BIBTEX_KEYS = re.compile(r"[A-Za-z0-9:._/,+-]*")
_NOT_PUBLISHED = ("", "-", "--", "–", "—", "n/a")
#: What `headings` calls the column of the rows' names.
FIRST_COLUMN = "label"


class PartColumn(NamedTuple):
    """A column of a paper's table: a figure of one part, or of the whole model if that is ""."""

    column: Column
    part: str = ""


def column_named(name: str) -> PartColumn:
    """Read a name in `columns`: a figure such as `macs`, a part's MACs, or `neck.parameters`."""
    columns = columns_by_table_name()
    part, _, figure = name.rpartition(".")
    column = columns.get(figure.lower())
    if column is None or (part and column.needs):  # memory and latency are not known by part
        return PartColumn(METRICS["macs"], name)
    return PartColumn(column, part)


def is_a_figure(name: str) -> bool:
    """Whether the name is known to be that of a column that d2flops fills, whatever the models."""
    return column_named(name).part != name or name in (*USUAL_PARTS, OTHER)


@dataclass(frozen=True)
class QuotedRow:
    """A row of published figures. It has no report, so it takes no part in any difference."""

    #: How many of the table's reports come before it.
    after_reports: int
    label: str
    #: As they were typed, such as "86 G" for `macs`.
    values: dict[str, Value]
    series: str = ""
    cite: str = ""

    def typed_for(self, column: str) -> Value | None:
        """Its value for a column that d2flops fills, under any of that column's names."""
        wanted = column_named(column)
        typed = next((v for name, v in self.values.items() if column_named(name) == wanted), None)
        return None if str(typed).lower() in _NOT_PUBLISHED else typed


@dataclass(frozen=True)
class TableLayout:
    """What makes a comparison into a paper's table: its columns, values and caption."""

    columns: list[str]
    #: For each report, the user's own figures by column.
    values: list[dict[str, Value]]
    caption: str = ""
    #: The key that a sweep varies, and its value for each report.
    swept_key: str | None = None
    swept_values: list[str] = field(default_factory=list)
    #: How many more rows an interrupted table was to have.
    missing_rows: int = 0
    latex_label: str = ""
    #: The user's own headings, by column.
    headings: dict[str, str] = field(default_factory=dict)
    quoted: list[QuotedRow] = field(default_factory=list)
    #: The columns that the figure plots, if the user chose them.
    accuracy: str = ""
    cost: str = ""
    #: For each report, the line of the figure that it is on. Sweeps and older tables have none.
    series: list[str] = field(default_factory=list)
    #: For each report, the key that LaTeX cites after its name. Those have none of these either.
    cite: list[str] = field(default_factory=list)
    #: The labels of the rows that take the model at the table's top and change nothing.
    unchanged_rows: list[str] = field(default_factory=list)

    def counted_columns(self) -> dict[str, PartColumn]:
        """The columns that d2flops fills, as opposed to those of the user's own values."""
        given = {name for values in self.values for name in values}
        given |= {name for row in self.quoted for name in row.values if not is_a_figure(name)}
        return {name: column_named(name) for name in self.columns if name not in given}

    def quoted_figure(self, row: QuotedRow, name: str) -> QuotedFigure | None:
        """A quoted row's figure in a column that d2flops fills. Raises if it cannot be read."""
        if (typed := row.typed_for(name)) is None:
            return None
        unit = column_named(name).column.unit
        return quoted_figure(name, typed, unit, self.headings.get(name, ""))

    def only_rows(self, kept: Sequence[int]) -> "TableLayout":
        """Keep the rows at these positions. A row that gave several reports is repeated."""
        return replace(
            self,
            values=[self.values[row] for row in kept],
            swept_values=[self.swept_values[row] for row in kept] if self.swept_key else [],
            series=[self.series[row] for row in kept] if self.series else [],
            cite=[self.cite[row] for row in kept] if self.cite else [],
            missing_rows=len(self.values) - len(set(kept)),
            quoted=[
                replace(row, after_reports=sum(one < row.after_reports for one in kept))
                for row in self.quoted
            ],
        )


class ComparisonData(NamedTuple):
    """Models' reports. With a layout they are a paper's table, all of whose rows may be quoted."""

    reports: list[ReportData]
    layout: TableLayout | None = None
