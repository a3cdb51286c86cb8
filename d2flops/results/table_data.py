"""The plain data behind a comparison, a sweep or a paper's table. See docs/json.md."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from d2flops.results.columns import METRICS, Column, columns_by_table_name
from d2flops.results.cost_data import ReportData

#: A figure that the user supplies, such as an AP. It is text if a number would lose its spelling,
#: as 41.20 would.
Value = int | float | str
#: A LaTeX label cannot be escaped, so it may hold nothing that TeX would act on.
LATEX_LABEL = re.compile(r"[A-Za-z0-9:._-]*")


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

    def counted_columns(self) -> dict[str, PartColumn]:
        """The columns that d2flops fills, as opposed to those of the user's own values."""
        given = {name for values in self.values for name in values}
        return {name: column_named(name) for name in self.columns if name not in given}

    def only_rows(self, kept: Sequence[int]) -> "TableLayout":
        """Keep the rows at these positions. A row that gave several reports is repeated."""
        return replace(
            self,
            values=[self.values[row] for row in kept],
            swept_values=[self.swept_values[row] for row in kept] if self.swept_key else [],
            missing_rows=len(self.values) - len(set(kept)),
        )


class ComparisonData(NamedTuple):
    """The reports of one or more models. With a layout, they are a paper's table."""

    reports: list[ReportData]
    layout: TableLayout | None = None
