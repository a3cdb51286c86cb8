"""Memory and latency, for a report and for a comparison."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from d2flops.anatomy import OWN_WORK, children_of
from d2flops.render.document import Cell, Table, abbreviated
from d2flops.results.cost_data import ReportData
from d2flops.results.metrics import BYTES

# The interquartile range at which torch.utils.benchmark warns too.
_WIDEST_SPREAD = 0.1
_NEARLY_ALL = 0.98


def size(value: float) -> str:
    return abbreviated(value, unit=BYTES) if abs(value) >= 1024 else f"{value:,.0f} B"


def _milliseconds(value: float) -> str:
    return f"{value:,.{1 if abs(value) >= 10 else 3}f} ms"


class Figure(NamedTuple):
    """One number of a whole report."""

    #: The field of `ReportData` that holds it, and its name there.
    section: str
    name: str
    heading: str
    text: Callable[[float], str]
    #: A comparison shows it, with its differences.
    is_compared: bool = False

    @property
    def key(self) -> str:
        """Its name in CSV, and among a comparison's differences."""
        return f"{self.section}_{self.name}"

    def of(self, data: ReportData) -> float | None:
        """None if it was not measured. A summary gives its maximum, which is what must fit."""
        value = getattr(getattr(data, self.section), self.name, None)
        return getattr(value, "max", value)

    def cell(self, data: ReportData) -> Cell:
        value = self.of(data)
        return Cell("") if value is None else Cell(self.text(value), value)


FIGURES = [
    Figure("memory", "peak", "Peak memory", size, is_compared=True),
    Figure("memory", "weights", "Weights", size),
    Figure("memory", "gradients", "Gradients", size),
    Figure("memory", "activations", "Activations", size),
    Figure("latency", "median_ms", "Median latency", _milliseconds, is_compared=True),
    Figure("latency", "p90_ms", "90th percentile", _milliseconds, is_compared=True),
    Figure("latency", "fps", "FPS", "{:,.2f}".format, is_compared=True),
    Figure("latency", "macs_per_second", "MACs/s", abbreviated),
    Figure("latency", "allocator_peak", "Allocator's peak", size),
]


def compared(reports: list[ReportData]) -> list[Figure]:
    """Those that any of the reports has."""
    shown = (figure for figure in FIGURES if figure.is_compared)
    return [figure for figure in shown if any(figure.of(data) is not None for data in reports)]


def tables(data: ReportData) -> list[Table]:
    """The allocator's peak is set beside ours, if there is one."""
    measured = [figure for figure in FIGURES if figure.of(data) is not None]
    of_memory = [f for f in measured if data.memory and f.text is size]
    sections = {"Memory": of_memory, "Latency": [f for f in measured if f not in of_memory]}
    return [
        Table(
            title,
            [title, *(figure.heading for figure in figures)],
            [[Cell(_scope(data, title)), *(figure.cell(data) for figure in figures)]],
        )
        for title, figures in sections.items()
        if figures
    ]


def _scope(data: ReportData, title: str) -> str:
    return "highest sample" if title == "Memory" and data.num_samples > 1 else "per sample"


def module_table(data: ReportData, depth: int, full_names: bool = False) -> Table | None:
    """Its rows differ from those of the costs: NMS takes time, and pooling memory, with no MACs."""
    columns: dict[str, tuple[Mapping[str, float], Callable[[float], str]]] = {}
    if data.memory:
        columns["Held at the peak"] = data.memory.modules, size
    if data.latency:
        columns["Forward time"] = data.latency.modules, _milliseconds
    rows = []
    for name, level, values in module_rows(data, depth, [table for table, _ in columns.values()]):
        label = Cell(name) if full_names else Cell(name.rpartition(".")[2], indent=level)
        cells = (Cell(text(v), v) for (_, text), v in zip(columns.values(), values, strict=True))
        rows.append([label, *cells])
    return Table("Memory and time by module", ["Module", *columns], rows) if rows else None


def module_rows(
    data: ReportData, depth: int, tables: list[Mapping[str, float]]
) -> Iterator[tuple[str, int, list[float]]]:
    """Each row's name, level and value in each table. A parent's own share gets a row."""
    children = children_of(data.modules)

    def values(name: str) -> list[float]:
        return [total(table, name) for table in tables]

    def total(table: Mapping[str, float], name: str) -> float:
        """A list of modules is never called, so it has no time but its items'."""
        return table.get(name) or sum(total(table, child) for child in children.get(name, ()))

    def below(parent: str, level: int) -> Iterator[tuple[str, int, list[float]]]:
        names = [name for name in children.get(parent, ()) if level < depth and any(values(name))]
        for name in names:
            yield name, level, values(name)
            yield from below(name, level + 1)
        rest = [max(total(t, parent) - sum(total(t, name) for name in names), 0) for t in tables]
        if names and any(value > 1e-9 for value in rest):
            yield f"{parent}.{OWN_WORK}".lstrip("."), level, rest

    return below("", 0) if tables else iter(())


def facts(data: ReportData) -> Iterator[tuple[str, str]]:
    if memory := data.memory:
        where = f"in {memory.module or 'the model itself'}"
        where += f", in the {'backward' if memory.in_backward else 'forward'} pass" * data.training
        if memory.peak.min != memory.peak.max:
            where += f"; {size(memory.peak.mean)} on average, and at least {size(memory.peak.min)}"
        yield "Peak", f"{size(memory.peak.max)} {where}"
    if latency := data.latency:
        threads = f"{latency.threads} thread{'s' * (latency.threads != 1)}"
        parts = [f"{latency.runs:,} runs on {latency.device}", threads]
        parts += [f"batch size {data.batch_size}"] * bool(data.batch_size)
        parts += [data.precision] if data.precision else []
        if latency.backward_ms is not None:
            parts.append(f"about {_milliseconds(latency.backward_ms)} in the backward pass")
        yield "Timing", ", ".join(parts)


def is_unsteady(data: ReportData) -> bool:
    return data.latency is not None and data.latency.spread > _WIDEST_SPREAD


def warnings(data: ReportData) -> list[str]:
    found, memory, latency = [], data.memory, data.latency
    if memory and data.mode == "capacity" and not data.training:
        if memory.fixed_peak < _NEARLY_ALL * memory.peak.max:
            found.append(
                "The peak of memory comes after a filter, which at capacity keeps all that it may. "
                f"A real image needs between {size(memory.fixed_peak)} and that peak."
            )
    if latency and is_unsteady(data):
        found.append(
            "The latency is too unsteady to quote: the middle half of the times spans "
            f"{latency.spread:.0%} of their median. Time it on an idle machine."
        )
    return found


def record(data: ReportData, section: str, name: str) -> dict[str, Any]:
    """The further columns of one line of CSV. What was not measured is empty."""
    is_total = section == "total"
    is_a_module = section in ("module", "layer") and OWN_WORK not in name
    memory, latency = data.memory, data.latency
    return {
        "batch_size": data.batch_size,
        "precision": data.precision,
        **{figure.key: figure.of(data) if is_total else None for figure in FIGURES},
        "latency_device": latency.device if latency else None,
        "held_at_peak": memory.modules.get(name, 0) if memory and is_a_module else None,
        "forward_ms": latency.modules.get(name) if latency and is_a_module else None,
    }
