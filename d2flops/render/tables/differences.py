"""How much each report differs from the first."""

from typing import Any, NamedTuple

from d2flops.render.tables import remarks
from d2flops.render.tables import resources as resource_tables
from d2flops.render.tables.bounds import Bound, bound_of_difference
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.metrics import PARAMETERS, Column, Shown, metrics_shown

_USUAL_PARTS = ("backbone", "neck", "head")


class Difference(NamedTuple):
    """None where a figure is missing. A baseline of zero gives no ratio."""

    absolute: float | None
    relative: float | None
    bound: Bound = None

    @classmethod
    def between(cls, value: float | None, before: float | None) -> "Difference":
        if value is None or before is None:
            return cls(None, None)
        return cls(value - before, (value - before) / before if before else None)

    def to_dict(self) -> dict[str, Any]:
        exact = {"absolute": self.absolute, "relative": self.relative}
        return {**exact, "bound": self.bound} if self.bound else exact


def compared_columns() -> list[Column]:
    return [*metrics_shown(Shown.HEADLINE), PARAMETERS]


def row_of(data: ReportData, part: str) -> Row:
    """The part "" is the whole model."""
    return data.parts.get(part, Row()) if part else data.total


def difference(data: ReportData, first: ReportData, column: Column, part: str = "") -> Difference:
    found = Difference.between(row_of(data, part).mean(column), row_of(first, part).mean(column))
    if column is PARAMETERS:
        return found
    return found._replace(bound=bound_of_difference(data, first, part))


def part_names(reports: list[ReportData]) -> list[str]:
    """The usual three, then any others that a model has."""
    return list(dict.fromkeys([*_USUAL_PARTS, *(part for data in reports for part in data.parts)]))


def _of_costs(data: ReportData, first: ReportData) -> dict[str, Any]:
    def of_part(part: str) -> dict[str, Any]:
        return {c.key: difference(data, first, c, part).to_dict() for c in compared_columns()}

    parts = [part for part in part_names([first, data]) if part in {*data.parts, *first.parts}]
    return {
        "model": remarks.model_name(data),
        "baseline": remarks.model_name(first),
        **of_part(""),
        "parts": {part: of_part(part) for part in parts if data.parts and first.parts},
    }


def to_dicts(reports: list[ReportData]) -> list[dict[str, Any]]:
    """One for each report after the first."""
    first, figures = reports[0], resource_tables.compared(reports)
    return [
        _of_costs(data, first)
        | {f.key: Difference.between(f.of(data), f.of(first)).to_dict() for f in figures}
        for data in reports[1:]
    ]
