"""What the figure of a paper's table shows: each row's accuracy against its cost."""

import re
from typing import NamedTuple

from d2flops.errors import InputError
from d2flops.render.tables.mismatches import quoted_mark
from d2flops.render.tables.paper_columns import (
    column_of,
    is_lower_bound,
    number_in,
    rows_of,
)
from d2flops.render.words import joined
from d2flops.results.table_data import ComparisonData, QuotedRow, TableLayout

# The usual names of an accuracy, as in "AP50", "box mAP" or "Top-1", but not "Top-1 error".
_ACCURACY = re.compile(
    r"(?!.*err).*(?<![a-z])(b?box|mask)?(m?a[pr](box|mask|bb|val|test|[bsml])?|acc|accuracy|top-?\d"
    r"|m?iou|pq|f1|dice|recall|score|[mh]ota|idf1|nds)(?![a-z])",
    re.IGNORECASE,
)
_USUAL_COSTS = ("macs", "flops", "fvcore")
#: For these columns, more is cheaper.
_SPEED = re.compile(r"fps|throughput|/s\b", re.IGNORECASE)


class Point(NamedTuple):
    """One row, in the units of the axes."""

    name: str
    cost: float
    accuracy: float
    series: str
    is_quoted: bool
    #: Its cost leaves out uncounted work, so it is not compared with the others.
    is_lower_bound: bool
    #: No other point is as accurate and as cheap, and better in one of the two.
    is_best: bool = False


class TradeOffs(NamedTuple):
    """All that the figure shows."""

    accuracy_heading: str
    cost_heading: str
    points: list[Point]
    quoted_mark: str
    #: They name the rows that lack one of the two figures.
    warnings: list[str]


def axes_of(layout: TableLayout | None) -> tuple[str, str]:
    """The columns of accuracy and of cost. Raises if the table will have no figure."""
    if layout is None or layout.swept_key:
        raise not_a_table()
    counted, every = layout.counted_columns(), [*layout.values, *(r.values for r in layout.quoted)]
    numeric = [
        name
        for name in layout.columns
        if name not in counted and any(number_in(own.get(name)) is not None for own in every)
    ]
    accuracy = layout.accuracy or next(filter(_ACCURACY.match, numeric), "")
    if accuracy not in numeric:
        fix = "Give the rows numbers such as `values: {AP: 37.9}`, and list AP in any `columns`."
        if numeric and not accuracy:
            fix = f"Name it at the top of the table, as in `accuracy: {numeric[0]}`."
        raise InputError(f"A figure needs a column of accuracy, and the table has none. {fix}")
    usual = [name for name in counted if counted[name].column.key in _USUAL_COSTS]
    costs = [name for name in usual if not counted[name].part] + list(counted)
    cost = layout.cost or next(iter(costs), "")

    def has_both(values: dict, quoted: QuotedRow | None = None) -> bool:
        if cost in counted:
            has_cost = quoted is None or quoted.typed_for(cost) is not None
        else:
            has_cost = number_in(values.get(cost)) is not None
        return has_cost and number_in(values.get(accuracy)) is not None

    if not (any(map(has_both, layout.values)) or any(has_both(r.values, r) for r in layout.quoted)):
        raise _nothing_to_plot(accuracy, cost or "a cost")
    return accuracy, cost


def not_a_table() -> InputError:
    return InputError(
        "A figure plots a table's column of accuracy, and this result has none. Make a table "
        "whose rows have `values`, such as {AP: 37.9}, or save this as .html for its charts."
    )


def _nothing_to_plot(accuracy: str, cost: str) -> InputError:
    return InputError(
        f"A figure needs a row with both {accuracy} and {cost}, and the table has none. Add them, "
        "or name another of its `columns` at the top, as in `cost: parameters`."
    )


def trade_offs(comparison: ComparisonData) -> TradeOffs:
    """Raises an `InputError` if the table has no figure."""
    reports, layout = comparison
    names = axes_of(layout)
    assert layout is not None
    rows = rows_of(reports, layout)
    accuracies, costs = (column_of(name, rows, layout) for name in names)
    points, counted = [], layout.counted_columns().get(names[1])
    for row, accuracy, cost in zip(rows, accuracies.cells, costs.cells, strict=True):
        if accuracy.value is None or cost.value is None:
            continue
        data = None if isinstance(row.source, QuotedRow) else row.source
        is_low = bool(data and counted and is_lower_bound(data, *counted))
        place = cost.value / costs.size, accuracy.value
        points.append(Point(row.name, *place, row.series, data is None, is_low))
    if not points:  # a saved report may lack a cost such as memory
        raise _nothing_to_plot(*names)
    warnings = [
        f"The figure leaves out {joined(lacking)}, for want of a number under {column.heading}."
        + fix
        for column, fix in [
            (accuracies, ""),
            (costs, " The table's `cost` can name another column."),
        ]
        if (lacking := [r.name for r, c in zip(rows, column.cells, strict=True) if c.value is None])
    ]
    return TradeOffs(
        accuracies.heading,
        costs.heading,
        _with_the_best(points, -1 if _SPEED.search(names[1]) else 1),
        quoted_mark(comparison),
        warnings,
    )


def _with_the_best(points: list[Point], sign: int) -> list[Point]:
    """Mark the Pareto front. `sign` is -1 if the cost is a speed."""
    known = {(sign * point.cost, point.accuracy) for point in points if not point.is_lower_bound}

    def is_best(point: Point) -> bool:
        own = sign * point.cost, point.accuracy
        is_beaten = any(cost <= own[0] and accuracy >= own[1] for cost, accuracy in known - {own})
        return not (is_beaten or point.is_lower_bound)

    return [point._replace(is_best=is_best(point)) for point in points]
