"""Adding up runs, in memory that does not grow with their number."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from d2flops.analysis.structure import Structure
from d2flops.costs import Charge
from d2flops.recording.entries import BoxCount, Entry, Gap, InputSize
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.metrics import stored_metrics
from d2flops.results.summary import Moments

# Rows are keyed by (table, name).
_RowKey = tuple[str, str]


@dataclass
class Totals:
    """Exact sums over samples. Those of several processes merge into the same result."""

    samples: int = 0
    figures: dict[tuple[_RowKey, str], Moments] = field(default_factory=dict)
    gaps: Counter[Gap] = field(default_factory=Counter)
    input_sizes: Counter[InputSize] = field(default_factory=Counter)
    distribution: Counter[int] = field(default_factory=Counter)

    def add(self, entries: Iterable[Entry], structure: Structure, times: int = 1) -> None:
        """One sample's run, or that of `times` samples that cost the same."""
        columns: defaultdict[_RowKey, list[tuple[int, ...]]] = defaultdict(list)
        boxes: Counter[str] = Counter()
        metrics = stored_metrics()
        for entry in entries:
            if type(entry) is Charge:
                values = tuple(m.of_charge(entry) if m.of_charge else 0 for m in metrics)
                columns["operator", entry.cost.operator].append(values)
                columns["part", structure.part_of.get(entry.module, "")].append(values)
                for name in structure.lineage(entry.module):
                    columns["module", name].append(values)
            elif type(entry) is Gap:
                self.gaps[entry] += times
            elif type(entry) is InputSize:
                self.input_sizes[entry] += times
            elif type(entry) is BoxCount:
                boxes[entry.module] += entry.boxes
        for row, rows in columns.items():
            for metric, column in zip(metrics, zip(*rows, strict=True), strict=True):
                if value := metric.combine(column):
                    self._moments((row, metric.key)).add(value, times)
        for head, count in boxes.items():
            self._moments((("boxes", head), "")).add(count, times)
        self.distribution[sum(values[0] for values in columns["module", ""])] += times
        self.samples += times

    def _moments(self, key: tuple[_RowKey, str]) -> Moments:
        return self.figures.get(key) or self.figures.setdefault(key, Moments())

    def merge(self, other: "Totals") -> None:
        self.samples += other.samples
        for key, moments in other.figures.items():
            self._moments(key).merge(moments)
        self.gaps += other.gaps
        self.input_sizes += other.input_sizes
        self.distribution += other.distribution

    def to_data(self, structure: Structure, mode: str, training: bool) -> ReportData:
        modules, parts = structure.rows()
        data = ReportData(mode, training, self.samples, modules, parts=parts)
        data.aliases = structure.aliases
        tables = {"module": modules, "part": parts, "operator": data.operators}
        boxes = {}
        for ((table, name), metric), moments in self.figures.items():
            if table == "boxes":
                boxes[name] = moments.summary(self.samples)
            elif table == "operator" or name in tables[table]:
                row = tables[table].setdefault(name, Row())
                row.figures[metric] = moments.summary(self.samples)
        data.operators = dict(
            sorted(data.operators.items(), key=lambda item: (-item[1]["fvcore"].mean, item[0]))
        )
        # A predictor gets the boxes of the head before it; a C4 model has only the predictor.
        data.boxes = {
            name: boxes[name]
            for name in structure.names
            if name in boxes
            and not ("box_predictor" in name and name.replace("_predictor", "_head") in boxes)
        }
        for gap, calls in sorted(self.gaps.items(), key=lambda item: item[0][::-1]):
            data.uncounted[gap.operator] = data.uncounted.get(gap.operator, 0) + calls
            data.uncounted_modules.setdefault(gap.operator, []).append(gap.module)
        by_frequency = sorted(self.input_sizes.items(), key=lambda item: (-item[1], item[0]))
        data.input_sizes = {f"{height}x{width}": n for (height, width), n in by_frequency}
        data.distribution = dict(sorted(self.distribution.items()))
        return data
