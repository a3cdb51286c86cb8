"""Adding up the figures of many samples, in memory that does not grow with their number."""

from collections import Counter, defaultdict
from typing import Any

from d2flops.anatomy import OTHER
from d2flops.passes.cost.figures import FigureKey, GroupFigures
from d2flops.passes.cost.structure import Structure
from d2flops.recording import events
from d2flops.results.cost_data import FirstOutputs, ReportData, Row
from d2flops.results.notes import (
    ChannelsAsFrames,
    MergeableConvolutions,
    UncappedFilter,
    UnmeasuredMatches,
)
from d2flops.results.summary import Moments


class Totals:
    """Exact sums over samples. Neither their order nor the ranks change the result."""

    def __init__(self) -> None:
        self.samples = self.skipped_images = 0
        self.batch_sizes: set[int | None] = set()
        self._moments: defaultdict[FigureKey, Moments] = defaultdict(Moments)
        self._events: Counter[events.Event] = Counter()
        self._samples_by_macs: Counter[int] = Counter()
        self._outputs: FirstOutputs | None = None

    def add(self, group: GroupFigures) -> None:
        count = len(group)
        varying = {key for own, _ in group.variants for key in own.values}
        for key, value in group.common.values.items():
            if key not in varying:
                self._moments[key].add(value, count)
        for key in varying:
            for value, times in group.values(key):
                self._moments[key].add(value, times)
        for figures, times in [(group.common, count), *group.variants]:
            for event, occurrences in figures.other_events.items():
                self._events[event] += occurrences * times
        for macs, times in group.values(("module", "", "macs")):
            self._samples_by_macs[macs] += times
        if not self.samples:
            self._outputs = _outputs_of(group)
        self.samples += count

    def merge(self, other: Any) -> None:
        """Add the totals of another rank."""
        self.samples += other.samples
        for key, moments in other._moments.items():
            self._moments[key].merge(moments)
        self._events += other._events
        self.skipped_images += other.skipped_images
        self.batch_sizes |= other.batch_sizes
        self._outputs = self._outputs or other._outputs
        self._samples_by_macs += other._samples_by_macs

    def to_data(self, structure: Structure, mode: str, training: bool) -> ReportData:
        modules, parts = structure.rows(self._never_used())
        data = ReportData(mode, training, self.samples, modules, parts=parts)
        data.aliases = structure.aliases
        data.distribution = dict(sorted(self._samples_by_macs.items()))
        data.skipped_images = self.skipped_images
        data.outputs = self._outputs
        uncounted = {structure.part_of.get(op.module) for op in self._of_type(events.UncountedOp)}
        data.uncounted_parts = [part for part in parts if part in uncounted]
        self._fill_figures(data)
        self._fill_from_events(data)
        return data

    def _never_used(self) -> frozenset[str]:
        by_run = [event.names for event in self._of_type(events.Unused)]
        return frozenset.intersection(*by_run) if by_run else frozenset()

    def _fill_figures(self, data: ReportData) -> None:
        tables = {"module": data.modules, "part": data.parts, "operator": data.operators}
        for (table, name, metric), moments in sorted(self._moments.items(), key=lambda i: i[0]):
            summary = moments.summary(self.samples)
            if table == "boxes":
                data.boxes[name] = summary
            elif table == "operator" or name in tables[table]:
                tables[table].setdefault(name, Row()).figures[metric] = summary
        if data.parts.get(OTHER) == Row(used_parameters=0) and OTHER not in data.uncounted_parts:
            del data.parts[OTHER]
        by_cost = sorted(data.operators.items(), key=lambda item: -item[1]["fvcore"].mean)
        data.operators = dict(by_cost)
        data.boxes = {name: data.boxes[name] for name in data.modules if name in data.boxes}

    def _fill_from_events(self, data: ReportData) -> None:
        counts = self._events
        for op in sorted(self._of_type(events.UncountedOp), key=lambda op: op[::-1]):
            data.uncounted[op.operator] = data.uncounted.get(op.operator, 0) + counts[op]
            data.uncounted_modules.setdefault(op.operator, []).append(op.module)
        sizes = sorted(self._of_type(events.InputSize), key=lambda size: (-counts[size], size))
        data.input_sizes = {f"{size.height}x{size.width}": counts[size] for size in sizes}
        data.changed_state = sorted(one.attribute for one in self._of_type(events.ChangedState))
        data.depends_on_values = events.Decided() in counts
        data.unknown_branches = self._lines_of(events.UnknownBranch)
        data.weight_branches = self._lines_of(events.WeightBranch)
        most_kept = dict(sorted(self._of_type(events.OpenFilter)))
        data.notes = [UncappedFilter(str(line), kept) for line, kept in most_kept.items()]
        if events.EveryAnchorMatched() in counts:
            data.notes.append(UnmeasuredMatches())
        if events.LayerRanPerChannel() in counts:
            data.notes.append(ChannelsAsFrames())
        if blocks := [name for name in data.modules if events.Mergeable(name) in counts]:
            data.notes.append(MergeableConvolutions(blocks))

    def _of_type(self, kind: type) -> list[Any]:
        return [event for event in self._events if type(event) is kind]

    def _lines_of(self, kind: type) -> list[str]:
        return list(map(str, sorted(event.line for event in self._of_type(kind))))


def _outputs_of(group: GroupFigures) -> FirstOutputs | None:
    if group.common.outputs is None:
        return None
    first_variant, _ = group.variants[0]
    others = [*group.common.other_events, *first_variant.other_events]
    size = next((f"{e.height}x{e.width}" for e in others if type(e) is events.InputSize), None)
    by_module = group.common.outputs.by_module
    return FirstOutputs(size, {name: list(map(list, shapes)) for name, shapes in by_module})
