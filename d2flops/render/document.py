"""A `Document`: the tables and sentences of a result, before they are put into a format."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from d2flops.results.columns import BYTES, COUNT, MILLISECONDS, PER_SECOND, Unit

#: Goes before a figure that leaves out uncounted operators.
AT_LEAST = "≥ "
#: Goes before a time that was not measured.
ESTIMATED = "≈ "
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class Cell(NamedTuple):
    """One cell of a table."""

    text: str
    #: What it sorts by, if it is a number.
    value: float | None = None
    indent: int = 0
    #: The key that LaTeX cites after the text.
    cite: str = ""


@dataclass
class Table:
    """Rows of cells under a title and headings."""

    title: str
    columns: list[str]
    rows: list[list[Cell]]
    #: The positions of the columns that hold words. The others hold numbers.
    text_columns: tuple[int, ...] = (0,)
    #: It lists modules or operators. An HTML page leaves it out, as it has all of them in full.
    is_breakdown: bool = False
    #: Its rows are totals, statistics or differences, so an HTML page does not sort them.
    is_summary: bool = False
    #: Sentences that go directly under it.
    note: str = ""


class Detail(NamedTuple):
    """What a cost report shows beside its totals and parts."""

    #: The levels of modules.
    depth: int = 1
    by_operator: bool = False
    by_layer: bool = False


@dataclass
class Document:
    """What every writer is given."""

    title: str
    subtitle: str
    tables: list[Table]
    #: What qualifies the numbers. No format leaves these out.
    warnings: list[str] = field(default_factory=list)
    #: Labelled lines under the tables, such as the method.
    footer: list[tuple[str, str]] = field(default_factory=list)
    #: The same figures unrounded, with one flat dict for each line of CSV.
    csv_rows: list[dict[str, Any]] = field(default_factory=list)
    #: With a caption, the table is a float in LaTeX.
    caption: str = ""
    latex_label: str = ""
    #: If the subtitle is a verdict, whether it is good news.
    verdict: bool | None = None
    #: What an HTML page explains at its end.
    terms: dict[str, str] = field(default_factory=dict)


def one_line(text: str) -> str:
    """Replace control characters, so that users' text cannot end a row or steer a terminal."""
    return _CONTROL.sub(" ", text)


def formatted(value: float, unit: Unit = COUNT, scale: float | None = None) -> str:
    """A figure such as "179.63 G", with the suffix that suits `scale`, or else the value itself."""
    if unit == MILLISECONDS:
        return f"{value:,.{1 if abs(value) >= 10 else 3}f} ms"
    if unit == PER_SECOND:
        return f"{value:,.2f}"
    for suffix, size in unit:
        if abs(value if scale is None else scale) >= size:
            return f"{value / size:,.2f} {suffix}"
    if unit == BYTES:
        return f"{value:,.0f} B"
    return f"{value:,.0f}" if value == int(value) else f"{value:,.1f}"


def number(value: float | None, unit: Unit, prefix: str = "", scale: float | None = None) -> Cell:
    """The cell for a figure. It is empty if the figure was not measured."""
    return Cell("") if value is None else Cell(prefix + formatted(value, unit, scale), value)


def share(value: float, whole: float) -> Cell:
    ratio = value / (whole or 1)
    return Cell(f"{ratio:.1%}", ratio)


def unit_for(largest: float, unit: Unit) -> tuple[str, float]:
    """The one suffix that suits a column of figures, and its size."""
    return next((pair for pair in unit if largest >= pair[1] or pair[1] == 1), ("", 1))
