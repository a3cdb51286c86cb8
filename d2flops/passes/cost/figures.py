"""Adding up the events of one run by module, part and operator."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from d2flops.costs import CountedOp
from d2flops.passes.cost.structure import Structure
from d2flops.recording.events import BoxCount, Event, MemoryUse, OutputShapes
from d2flops.results.columns import METRICS, stored_metrics

#: The table that a figure belongs in, the name of its row, and its metric.
FigureKey = tuple[Literal["module", "part", "operator", "boxes"], str, str]


@dataclass
class Figures:
    """What one run cost, or some of its events. A figure that is absent is zero."""

    values: dict[FigureKey, int] = field(default_factory=dict)
    #: How often each event occurred that is no figure, such as an uncounted operator.
    other_events: Counter[Event] = field(default_factory=Counter)
    memory: MemoryUse | None = None
    outputs: OutputShapes | None = None


@dataclass
class GroupFigures:
    """The figures of one sample, or of several that cost nearly the same."""

    common: Figures
    #: What some of the samples have on top of that, with the number of those samples.
    variants: list[tuple[Figures, int]] = field(default_factory=lambda: [(Figures(), 1)])

    def __len__(self) -> int:
        return sum(times for _, times in self.variants)

    def values(self, key: FigureKey) -> Iterator[tuple[int, int]]:
        """Each variant's value of one figure, with its number of samples."""
        combine = METRICS[key[2]].combine if key[2] else sum
        for own, times in self.variants:
            yield combine((self.common.values.get(key, 0), own.values.get(key, 0))), times


def figures_of(events: Iterable[Event], structure: Structure) -> Figures:
    """Add each counted operator to its own row, its part's, its module's and those above that."""
    figures, metrics = Figures(), stored_metrics()
    rows: defaultdict[tuple, list[list[int]]] = defaultdict(list)
    for event in events:
        if type(event) is CountedOp:
            values = [metric.of_op(event) if metric.of_op else 0 for metric in metrics]
            rows["operator", event.cost.operator].append(values)
            if event.module in structure.part_of:
                rows["part", structure.part_of[event.module]].append(values)
            for name in structure.ancestors(event.module):
                rows["module", name].append(values)
        elif type(event) is BoxCount:
            key: FigureKey = ("boxes", event.module, "")
            figures.values[key] = figures.values.get(key, 0) + event.boxes
        elif type(event) is MemoryUse:
            figures.memory = event
        elif type(event) is OutputShapes:
            figures.outputs = event
        else:
            figures.other_events[event] += 1
    for (table, name), ops in rows.items():
        for metric, column in zip(metrics, zip(*ops, strict=True), strict=True):
            if value := metric.combine(column):
                figures.values[table, name, metric.key] = value
    return figures
