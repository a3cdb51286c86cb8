"""Which figures leave uncounted work out, and the signs that say so."""

from typing import Literal

from d2flops.anatomy import ancestors
from d2flops.results.cost_data import ReportData

#: What a figure is of the true one. A difference between two lower bounds is no bound at all.
Bound = Literal["lower", "upper", "unknown"] | None

SIGNS: dict[Bound, str] = {None: "", "lower": "≥ ", "upper": "≤ ", "unknown": "counted "}
AT_LEAST = SIGNS["lower"]


def lacks_work(data: ReportData, part: str = "") -> bool:
    """Of one part, or else of the whole model."""
    return part in data.uncounted_parts if part else bool(data.uncounted)


def modules_with_own_gaps(data: ReportData) -> set[str]:
    """Those whose own code does uncounted work. Any may, if a saved report does not say."""
    places = (data.uncounted_modules.get(operator) or data.modules for operator in data.uncounted)
    return {module for modules in places for module in modules}


def modules_lacking_work(data: ReportData) -> set[str]:
    return {above for module in modules_with_own_gaps(data) for above in ancestors(module)}


def bound_of_difference(data: ReportData, baseline: ReportData, part: str = "") -> Bound:
    if lacks_work(data, part):
        return "unknown" if lacks_work(baseline, part) else "lower"
    return "upper" if lacks_work(baseline, part) else None
