"""A report's modules as the lines of a table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from d2flops.anatomy import OWN_WORK, ancestors, children_of
from d2flops.render.tables.bounds import modules_lacking_work, modules_with_own_gaps
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.metrics import METRICS
from d2flops.results.summary import Summary

EVERY_LEVEL = 1000


class Line(NamedTuple):
    """A module with its descendants, or what one does outside its children."""

    name: str
    row: Row
    lacks_work: bool = False
    level: int = 0
    #: No layer holds another, and their figures sum to the model's.
    is_a_layer: bool = False
    shapes: Sequence[Sequence[int]] = ()


def module_lines(data: ReportData, depth: int, with_free: bool = False) -> list[Line]:
    """Down to `depth`. A parent's own work gets a line, so that its lines sum to it.

    `with_free` adds the modules that ran but have no cost and no parameters, such as a ReLU.
    """
    lacking, own_gaps = modules_lacking_work(data), modules_with_own_gaps(data)
    shapes = data.outputs.shapes if data.outputs else {}
    shown = lacking | {name for name, row in data.modules.items() if row.figures or row.parameters}
    shown |= {above for name in shapes if with_free for above in ancestors(name)}
    children = children_of(name for name in data.modules if name in shown)

    def contracts(name: str) -> bool:
        return bool(data.modules[name]["macs"].max) or name in lacking

    def is_a_layer(name: str) -> bool:
        """A convolution that holds its norm is one layer."""
        inside = children.get(name, [])
        return not inside or (contracts(name) and not any(map(contracts, inside)))

    def below(parent: str, level: int, in_a_layer: bool) -> Iterator[Line]:
        names = children.get(parent, []) if level < depth else []
        for name in names:
            is_one = not in_a_layer and is_a_layer(name)
            own_shapes = shapes.get(name, ())
            yield Line(name, data.modules[name], name in lacking, level, is_one, own_shapes)
            yield from below(name, level + 1, in_a_layer or is_one)
        rest = _remainder(data.modules[parent], [data.modules[name] for name in names])
        is_the_only_layer = with_free and not parent and not names
        if is_the_only_layer or (names and (rest.figures or rest.parameters or parent in own_gaps)):
            name = f"{parent}.{OWN_WORK}".lstrip(".")
            own_shapes = shapes.get(parent, ()) if is_the_only_layer else ()
            yield Line(name, rest, parent in own_gaps, level, not in_a_layer, own_shapes)

    return list(below("", 0, in_a_layer=False))


def layer_lines(data: ReportData) -> list[Line]:
    return [line for line in module_lines(data, EVERY_LEVEL, with_free=True) if line.is_a_layer]


def _remainder(whole: Row, parts: list[Row]) -> Row:
    """What the whole has beyond its parts. A maximum leaves no such remainder."""
    means = {
        key: figure.mean - sum(part[key].mean for part in parts)
        for key, figure in whole.figures.items()
        if METRICS[key].combine is sum
    }
    return Row(
        {
            m: Summary(mean, 0.0, round(mean), round(mean))
            for m, mean in means.items()
            if mean > 0.01
        },
        whole.parameters - sum(part.parameters for part in parts),
        whole.trainable_parameters - sum(part.trainable_parameters for part in parts),
    )
