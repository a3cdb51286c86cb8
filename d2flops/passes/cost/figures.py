"""One run's entries, added up by module, part and operator."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from d2flops.costs import Charge
from d2flops.passes.cost.structure import Structure
from d2flops.recording.events import BoxCount, Entry, MemoryUse, OutputShapes
from d2flops.results.metrics import METRICS, stored_metrics

#: A figure's table, its row's name and its metric.
FigureKey = tuple[Literal["module", "part", "operator", "boxes"], str, str]


@dataclass
class Figures:
    """What one run cost, or some of its entries. A figure that is absent is zero."""

    values: dict[FigureKey, int] = field(default_factory=dict)
    #: The entries that are no figures, such as gaps, with how often each occurred.
    remarks: Counter[Entry] = field(default_factory=Counter)
    memory: MemoryUse | None = None
    outputs: OutputShapes | None = None


@dataclass
class Samples:
    """One sample, or several that cost nearly the same."""

    common: Figures
    #: What some of them have on top of that, and how many those are.
    variants: list[tuple[Figures, int]] = field(default_factory=lambda: [(Figures(), 1)])

    def __len__(self) -> int:
        return sum(times for _, times in self.variants)

    def values(self, key: FigureKey) -> Iterator[tuple[int, int]]:
        """Each variant's value of one figure, with its number of samples."""
        combine = METRICS[key[2]].combine if key[2] else sum
        for own, times in self.variants:
            yield combine((self.common.values.get(key, 0), own.values.get(key, 0))), times


def figures_of(entries: Iterable[Entry], structure: Structure) -> Figures:
    figures, metrics = Figures(), stored_metrics()
    rows: defaultdict[tuple, list[list[int]]] = defaultdict(list)
    for entry in entries:
        if type(entry) is Charge:
            values = [metric.of_charge(entry) if metric.of_charge else 0 for metric in metrics]
            rows["operator", entry.cost.operator].append(values)
            if entry.module in structure.part_of:
                rows["part", structure.part_of[entry.module]].append(values)
            for name in structure.lineage(entry.module):
                rows["module", name].append(values)
        elif type(entry) is BoxCount:
            key: FigureKey = ("boxes", entry.module, "")
            figures.values[key] = figures.values.get(key, 0) + entry.boxes
        elif type(entry) is MemoryUse:
            figures.memory = entry
        elif type(entry) is OutputShapes:
            figures.outputs = entry
        else:
            figures.remarks[entry] += 1
    for (table, name), charges in rows.items():
        for metric, column in zip(metrics, zip(*charges, strict=True), strict=True):
            if value := metric.combine(column):
                figures.values[table, name, metric.key] = value
    return figures
