"""What a report says, apart from the format that it is said in."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from d2flops.results.metrics import COUNT, Column, Unit

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class Cell(NamedTuple):
    """One entry of a table."""

    text: str
    #: What it sorts by, if it is a number.
    value: float | None = None
    indent: int = 0


@dataclass
class Table:
    """Rows of cells under a title."""

    title: str
    columns: list[str]
    rows: list[list[Cell]]
    #: The positions of the columns that hold words. The others hold numbers.
    text_columns: tuple[int, ...] = (0,)


class Detail(NamedTuple):
    """What a cost report shows beside its totals and parts."""

    #: Levels of modules.
    depth: int = 1
    by_operator: bool = False
    by_layer: bool = False


@dataclass
class Document:
    """The tables and remarks that each writer puts into its own format."""

    title: str
    subtitle: str
    tables: list[Table]
    #: What qualifies the numbers. No format leaves these out.
    warnings: list[str] = field(default_factory=list)
    facts: list[tuple[str, str]] = field(default_factory=list)
    #: The same figures unrounded, one flat row each, for CSV.
    records: list[dict[str, Any]] = field(default_factory=list)
    #: Makes its table a float in LaTeX.
    caption: str = ""
    latex_label: str = ""


def one_line(text: str) -> str:
    """Users' text must not end a row or a comment, nor steer a terminal."""
    return _CONTROL.sub(" ", text)


def listed(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def abbreviated(value: float, scale: float | None = None, unit: Unit = COUNT) -> str:
    """`179.63 G`. The suffix is the one that suits `scale`, or else the value itself."""
    for suffix, size in unit:
        if abs(value if scale is None else scale) >= size:
            return f"{value / size:,.2f} {suffix}"
    return f"{value:,.0f}" if value == int(value) else f"{value:,.1f}"


def unit_for(largest: float, unit: Unit) -> tuple[str, float]:
    """The suffix that suits several figures, and its size."""
    return next((pair for pair in unit if largest >= pair[1] or pair[1] == 1), ("", 1))


def number(column: Column, value: float, prefix: str = "", scale: float | None = None) -> Cell:
    return Cell(prefix + abbreviated(value, scale, column.unit), value)
