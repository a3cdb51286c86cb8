"""The tables, sentences and CSV columns of a report's memory and latency."""

from collections.abc import Iterator, Mapping
from typing import Any

from d2flops.anatomy import children_of, own_work_of
from d2flops.render.document import Cell, Table, formatted, number
from d2flops.render.tables import gpu
from d2flops.render.words import listed, plural
from d2flops.results.columns import BYTES, MILLISECONDS, ON_A_GPU, RESOURCES, Column, Shown, Unit
from d2flops.results.cost_data import ReportData

# torch.utils.benchmark warns at this interquartile range too.
_WIDEST_SPREAD = 0.1
_NEARLY_ALL = 0.98
_CUDA_SETTINGS = {
    "tf32_matmul": "TF32 in matrix products",
    "tf32_convolution": "TF32 in convolutions",
    "cudnn_benchmark": "cudnn.benchmark",
}


def compared(reports: list[ReportData]) -> list[Column]:
    """The headline figures of memory and time that any of the reports has."""
    headline = (column for column in RESOURCES + ON_A_GPU if Shown.HEADLINE in column.shown)
    return [c for c in headline if any(data.value(c) is not None for data in reports)]


def tables(data: ReportData) -> list[Table]:
    """One table for memory and one for latency. A GPU allocator's peak goes beside our own."""

    def table(title: str, scope: str, columns: list[Column]) -> Table:
        row = [Cell(scope), *(number(data.value(column), column.unit) for column in columns)]
        headings = [title, *(column.heading for column in columns)]
        return Table(title, headings, [row] if columns else [], is_summary=True)

    measured = [column for column in RESOURCES if data.value(column) is not None]
    of_memory = [column for column in measured if data.memory and column.unit == BYTES]
    return [
        table("Memory", "highest sample" if data.num_samples > 1 else "per sample", of_memory),
        table("Latency", "per sample", [column for column in measured if column not in of_memory]),
    ]


def module_table(data: ReportData, depth: int, full_names: bool = False) -> Table:
    """Memory and time by module. It has rows of its own, since NMS takes time but has no MACs."""
    columns: dict[str, tuple[Mapping[str, float], Unit]] = {}
    if data.memory:
        columns["Activation memory at the peak"] = data.memory.modules, BYTES
    if data.latency:
        columns["Forward time"] = data.latency.modules, MILLISECONDS
    children = children_of(data.modules)

    def total(by_module: Mapping[str, float], name: str) -> float:
        # A ModuleList is never called, so it has only the time of its items.
        return by_module.get(name) or sum(total(by_module, c) for c in children.get(name, ()))

    def values(name: str) -> list[float]:
        return [total(by_module, name) for by_module, _ in columns.values()]

    def row(name: str, level: int, figures: list[float]) -> list[Cell]:
        label = Cell(name) if full_names else Cell(name.rpartition(".")[2], indent=level)
        return [label, *map(number, figures, (unit for _, unit in columns.values()))]

    def rows_below(parent: str, level: int) -> Iterator[list[Cell]]:
        names = [name for name in children.get(parent, ()) if level < depth and any(values(name))]
        for name in names:
            yield row(name, level, values(name))
            yield from rows_below(name, level + 1)
        by_column = zip(values(parent), *map(values, names), strict=True)
        own = [max(whole - sum(parts), 0) for whole, *parts in by_column]
        if names and any(value > 1e-9 for value in own):
            yield row(own_work_of(parent), level, own)

    rows = list(rows_below("", 0))
    title = "Memory and time" if len(columns) > 1 else "Time" if data.latency else "Memory"
    table = Table(f"{title} by module", ["Module", *columns], rows, is_breakdown=True)
    if latency := data.latency:
        times = {name: total(latency.modules, name) for name in data.modules}
        table.note = _about_times(times, latency.median_ms, data.training)
    return table


def _about_times(times: dict[str, float], median_ms: float, training: bool) -> str:
    """Why the modules' times differ from the median, and some from their parent's."""
    text = (
        f"The modules' times add up to {formatted(times[''], MILLISECONDS)}, while the median is "
        f"{formatted(median_ms, MILLISECONDS)}. They are means over a few separate runs, which "
        "are slowed by timing each module"
        f"{', and they leave out the backward pass' if training else ''}."
    )
    exceeded = [
        parent or "the model"
        for parent, children in children_of(times).items()
        if parent in times and sum(times[child] for child in children) > 1.01 * times[parent]
    ]
    if exceeded:
        text += (
            " A module that is shared, or called from outside its parent, has the time of all its "
            f"calls. So the rows under {listed(exceeded)} add up to more than their parent."
        )
    return text


def footer(data: ReportData) -> Iterator[tuple[str, str]]:
    """Where the peak was, and how the model was timed."""
    if memory := data.memory:
        peak = memory.peak
        text = f"{formatted(peak.max, BYTES)} in {memory.module or 'the model itself'}"
        if data.training:
            text += f", in the {'backward' if memory.in_backward else 'forward'} pass"
        if peak.min != peak.max:
            mean, least = formatted(peak.mean, BYTES), formatted(peak.min, BYTES)
            text += f"; over all the samples, the mean peak is {mean} and the lowest {least}"
        yield "Peak", text
    if latency := data.latency:
        items = [f"{latency.runs:,} runs on {latency.device}", plural(latency.threads, "thread")]
        if data.batch_size:
            items.append(f"batch size {data.batch_size}")
        if data.precision:
            items.append(data.precision)
        for key, is_on in (latency.cuda_settings or {}).items():
            items.append(f"{_CUDA_SETTINGS.get(key, key)} {'on' if is_on else 'off'}")
        if latency.backward_ms is not None:
            backward = formatted(latency.backward_ms, MILLISECONDS)
            items.append(f"about {backward} in the backward pass")
        yield "Timing", ", ".join(items)
    if data.gpu_time:
        yield "GPU time", gpu.assumptions_of(data)


def is_unsteady(data: ReportData) -> bool:
    """Whether the times vary too much for their median to be quoted."""
    return data.latency is not None and data.latency.spread > _WIDEST_SPREAD


def warnings(data: ReportData) -> Iterator[str]:
    memory, latency = data.memory, data.latency
    if memory and data.mode == "capacity" and not data.training:
        if memory.fixed_peak < _NEARLY_ALL * memory.peak.max:
            yield (
                "The peak of memory comes after a filter, which at capacity keeps all that it may. "
                "Before that filter, the highest sample peaks at "
                f"{formatted(memory.fixed_peak, BYTES)}. A real image of its size needs between "
                f"that and {formatted(memory.peak.max, BYTES)}, by how many boxes it has."
            )
    if latency and is_unsteady(data):
        frames_differ = data.sequence and data.total["macs"].std
        remedy = "Its frames differ in cost." if frames_differ else "Time it on an idle machine."
        yield (
            "The latency is too unsteady to quote: the middle half of the times spans "
            f"{latency.spread:.0%} of their median. {remedy}"
        )


def csv_columns(data: ReportData, section: str, name: str) -> dict[str, Any]:
    """The memory and latency of one line of CSV. What was not measured is None."""
    is_module = section in ("module", "layer") and name in data.modules
    memory, latency = data.memory, data.latency
    return {
        "batch_size": data.batch_size,
        "precision": data.precision,
        **{column.key: data.value(column) if section == "total" else None for column in RESOURCES},
        "latency_device": latency.device if latency else None,
        "held_at_peak": memory.modules.get(name, 0) if memory and is_module else None,
        "forward_ms": latency.modules.get(name) if latency and is_module else None,
    }
