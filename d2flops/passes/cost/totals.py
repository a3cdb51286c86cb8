"""Adding up samples, in memory that does not grow with their number."""

from collections import Counter, defaultdict

from d2flops.anatomy import OTHER
from d2flops.passes.cost.figures import FigureKey, Samples
from d2flops.passes.cost.structure import Structure
from d2flops.passes.memory.peaks import Peaks
from d2flops.recording.events import (
    Decided,
    Event,
    InputSize,
    Mergeable,
    OpenFilter,
    TargetsDropped,
    UncountedOp,
    UnknownBranch,
    WeightBranch,
)
from d2flops.results.cost_data import FirstOutputs, ReportData, Row
from d2flops.results.notes import MergeableConvolutions, TooManyTargets, UncappedFilter
from d2flops.results.summary import Moments


class Totals:
    """Exact sums over samples. Neither their order nor their sharing out changes the result."""

    def __init__(self) -> None:
        self.samples = 0
        self._moments: defaultdict[FigureKey, Moments] = defaultdict(Moments)
        self._remarks: Counter[Event] = Counter()
        self._samples_by_macs: Counter[int] = Counter()
        self._peaks = Peaks()
        self._outputs: FirstOutputs | None = None

    def add(self, samples: Samples) -> None:
        count = len(samples)
        varying = {key for own, _ in samples.variants for key in own.values}
        for key, value in samples.common.values.items():
            if key not in varying:
                self._moments[key].add(value, count)
        for key in varying:
            for value, times in samples.values(key):
                self._moments[key].add(value, times)
        for figures, times in [(samples.common, count), *samples.variants]:
            for remark, occurrences in figures.remarks.items():
                self._remarks[remark] += occurrences * times
        for macs, times in samples.values(("module", "", "macs")):
            self._samples_by_macs[macs] += times
        if samples.common.memory is not None:
            self._peaks.add(samples.common.memory, count)
        if not self.samples:
            self._outputs = _outputs_of(samples)
        self.samples += count

    def merge(self, other: "Totals") -> None:
        self.samples += other.samples
        for key, moments in other._moments.items():
            self._moments[key].merge(moments)
        self._remarks += other._remarks
        self._peaks.merge(other._peaks)
        self._outputs = self._outputs or other._outputs
        self._samples_by_macs += other._samples_by_macs

    def to_data(self, structure: Structure, mode: str, training: bool) -> ReportData:
        modules, parts = structure.rows()
        data = ReportData(mode, training, self.samples, modules, parts=parts)
        data.aliases = structure.aliases
        data.distribution = dict(sorted(self._samples_by_macs.items()))
        data.memory = self._peaks.to_data(structure.names)
        data.outputs = self._outputs
        gaps = {structure.part_of.get(e.module) for e in self._remarks if type(e) is UncountedOp}
        data.uncounted_parts = [part for part in parts if part in gaps]
        self._fill_figures(data)
        self._fill_remarks(data)
        return data

    def _fill_figures(self, data: ReportData) -> None:
        tables = {"module": data.modules, "part": data.parts, "operator": data.operators}
        for (table, name, metric), moments in sorted(self._moments.items(), key=lambda i: i[0]):
            summary = moments.summary(self.samples)
            if table == "boxes":
                data.boxes[name] = summary
            elif table == "operator" or name in tables[table]:
                tables[table].setdefault(name, Row()).figures[metric] = summary
        if data.parts.get(OTHER) == Row() and OTHER not in data.uncounted_parts:
            del data.parts[OTHER]
        by_cost = sorted(data.operators.items(), key=lambda item: -item[1]["fvcore"].mean)
        data.operators = dict(by_cost)
        data.boxes = {name: data.boxes[name] for name in data.modules if name in data.boxes}

    def _fill_remarks(self, data: ReportData) -> None:
        counts = self._remarks
        for gap in sorted((e for e in counts if type(e) is UncountedOp), key=lambda gap: gap[::-1]):
            data.uncounted[gap.operator] = data.uncounted.get(gap.operator, 0) + counts[gap]
            data.uncounted_modules.setdefault(gap.operator, []).append(gap.module)
        sizes = sorted((e for e in counts if type(e) is InputSize), key=lambda e: (-counts[e], e))
        data.input_sizes = {f"{size.height}x{size.width}": counts[size] for size in sizes}
        data.depends_on_values = Decided() in counts
        data.unknown_branches = self._lines_of(UnknownBranch)
        data.weight_branches = self._lines_of(WeightBranch)
        most_kept = dict(sorted(event for event in counts if type(event) is OpenFilter))
        data.notes = [UncappedFilter(str(line), kept) for line, kept in most_kept.items()]
        if TargetsDropped() in counts:
            data.notes.append(TooManyTargets())
        if blocks := [name for name in data.modules if Mergeable(name) in counts]:
            data.notes.append(MergeableConvolutions(blocks))

    def _lines_of(self, kind: type[UnknownBranch | WeightBranch]) -> list[str]:
        lines = (remark.line for remark in self._remarks if isinstance(remark, kind))
        return list(map(str, sorted(lines)))


def _outputs_of(samples: Samples) -> FirstOutputs | None:
    if samples.common.outputs is None:
        return None
    first_variant, _ = samples.variants[0]
    remarks = [*samples.common.remarks, *first_variant.remarks]
    size = next((f"{e.height}x{e.width}" for e in remarks if type(e) is InputSize), None)
    by_module = samples.common.outputs.by_module
    return FirstOutputs(size, {name: list(map(list, shapes)) for name, shapes in by_module})
