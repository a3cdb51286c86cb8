"""How much each report of a comparison differs from the first."""

from typing import Any, Literal, NamedTuple

from d2flops.render.tables import resources, sentences
from d2flops.results.columns import Column, Metric, Shown, cost_columns
from d2flops.results.cost_data import ReportData

#: How a difference relates to the true one when uncounted operators are left out. If both sides
#: leave some out, the true difference may lie on either side.
Bound = Literal["lower", "upper", "unknown"] | None
_USUAL_PARTS = ("backbone", "neck", "head")


class Difference(NamedTuple):
    """A figure minus the baseline's. Both fields are None if either figure is missing."""

    absolute: float | None
    #: None also for a baseline of zero.
    relative: float | None
    bound: Bound = None

    def to_dict(self) -> dict[str, Any]:
        exact = {"absolute": self.absolute, "relative": self.relative}
        return {**exact, "bound": self.bound} if self.bound else exact


def difference(data: ReportData, first: ReportData, column: Column, part: str = "") -> Difference:
    """The difference in one column, for one part or for the whole model."""
    value, before = data.value(column, part), first.value(column, part)
    if part:  # a part that a model lacks costs it nothing
        value, before = value or 0, before or 0
    if value is None or before is None:
        return Difference(None, None)
    bound = bound_of(data, first, part) if isinstance(column, Metric) else None
    return Difference(value - before, (value - before) / before if before else None, bound)


def bound_of(data: ReportData, first: ReportData, part: str) -> Bound:
    if data.is_lower_bound(part):
        return "unknown" if first.is_lower_bound(part) else "lower"
    return "upper" if first.is_lower_bound(part) else None


def part_names(reports: list[ReportData]) -> list[str]:
    """Backbone, neck and head, and then any other part that a model has."""
    return list(dict.fromkeys([*_USUAL_PARTS, *(part for data in reports for part in data.parts)]))


def to_dicts(reports: list[ReportData]) -> list[dict[str, Any]]:
    """The JSON's "differences": a dict for each report after the first."""
    first, costs = reports[0], cost_columns(Shown.HEADLINE)

    def of(data: ReportData, columns: list[Column], part: str = "") -> dict[str, Any]:
        return {column.key: difference(data, first, column, part).to_dict() for column in columns}

    def of_parts(data: ReportData) -> dict[str, Any]:
        present = {*data.parts, *first.parts} if data.parts and first.parts else set()
        in_order = [part for part in part_names([first, data]) if part in present]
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
