"""A report's tree of modules, flattened into the lines of a table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from d2flops.anatomy import ancestors, children_of, own_work_of
from d2flops.results.columns import METRICS
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.summary import Summary

EVERY_LEVEL = 1000
_ROUNDING_ERROR = 0.01


class Line(NamedTuple):
    """A line of a table: a part, an operator, a module, or a module's work outside its children."""

    name: str
    row: Row
    is_lower_bound: bool = False
    level: int = 0
    #: Layers are the innermost lines. None holds another, so their figures sum to the model's.
    is_layer: bool = False
    shapes: Sequence[Sequence[int]] = ()
    #: It is a remainder of means, so nothing is known of its spread.
    is_own_work: bool = False


def _uncounted_callers(data: ReportData) -> set[str]:
    """The modules that call an uncounted operator. Any may, if an old report does not say."""
    places = (data.uncounted_modules.get(operator) or data.modules for operator in data.uncounted)
    return {module for modules in places for module in modules}


def lower_bound_modules(data: ReportData) -> set[str]:
    """The modules whose figures leave out an uncounted operator, their own or a descendant's."""
    return {above for module in _uncounted_callers(data) for above in ancestors(module)}


def module_lines(data: ReportData, depth: int, with_free: bool = False) -> list[Line]:
    """The modules down to `depth`. A parent's own work gets a line, so that its lines sum to it.

    `with_free` adds the modules that ran but have no cost and no parameters, such as a ReLU.
    """
    bounded, callers = lower_bound_modules(data), _uncounted_callers(data)
    shapes = data.outputs.shapes if data.outputs else {}
    shown = bounded | {name for name, row in data.modules.items() if row.figures or row.parameters}
    if with_free:
        shown |= {above for name in shapes for above in ancestors(name)}
    children = children_of(name for name in data.modules if name in shown)

    def has_macs(name: str) -> bool:
        return bool(data.modules[name]["macs"].max) or name in bounded

    def is_innermost(name: str) -> bool:
        # A convolution that holds its norm is one layer.
        inside = children.get(name, [])
        return not inside or (has_macs(name) and not any(map(has_macs, inside)))

    def below(parent: str, level: int, in_layer: bool) -> Iterator[Line]:
        names = children.get(parent, []) if level < depth else []
        for name in names:
            is_layer = not in_layer and is_innermost(name)
            row = data.modules[name]
            yield Line(name, row, name in bounded, level, is_layer, shapes.get(name, ()))
            yield from below(name, level + 1, in_layer or is_layer)
        own = _remainder(data.modules[parent], [data.modules[name] for name in names])
        is_only_layer = with_free and not parent and not names
        if is_only_layer or (names and (own.figures or own.parameters or parent in callers)):
            name = own_work_of(parent)
            own_shapes = shapes.get(parent, ()) if is_only_layer else ()
            yield Line(name, own, parent in callers, level, not in_layer, own_shapes, True)

    return list(below("", 0, in_layer=False))


def _remainder(whole: Row, parts: list[Row]) -> Row:
    """What the whole has beyond its parts. A metric that is a maximum has no remainder."""
    figures = {}
    for key, figure in whole.figures.items():
        mean = figure.mean - sum(part[key].mean for part in parts)
        if METRICS[key].combine is sum and mean > _ROUNDING_ERROR:
            figures[key] = Summary(mean, 0.0, round(mean), round(mean))
    used_by_parts = sum(part.used_parameters or 0 for part in parts)
    return Row(
        figures,
        whole.parameters - sum(part.parameters for part in parts),
        whole.trainable_parameters - sum(part.trainable_parameters for part in parts),
        None if whole.used_parameters is None else whole.used_parameters - used_by_parts,
    )
