"""The tables and sentences of the time on a GPU. Each marks a time as an estimate."""

from collections.abc import Iterator
from typing import Any

from d2flops.anatomy import children_of, own_work_of
from d2flops.render.document import AT_LEAST, ESTIMATED, Cell, Table, formatted, number, share
from d2flops.render.words import folded
from d2flops.results.columns import BYTES, MILLISECONDS, ON_A_GPU, WHOLE
from d2flops.results.cost_data import ReportData
from d2flops.results.gpu_data import Basis, ChangeKind, GpuTime, ModuleTime

MOST_SYNCS = 5
_LONGEST_CODE = 60
_FACTS = ["Kernels", "Bytes moved", "Waits", "Bound by"]
_CHANGES: dict[ChangeKind, str] = {
    "half_precision": "Run in fp16, for the tensor cores and half the traffic",
    "fusion": "Fuse norms and element-wise kernels into their neighbours, as compilers do",
    "no_launches": "Launch fewer kernels: batch the work of loops, or use CUDA graphs",
    "no_waits": "Remove the waits, starting with those at {}",
    "half_the_work": "Halve the MACs and bytes of {}, in as many kernels",
}
_RANGES: dict[Basis, str] = {
    "timings": "held for 8 in 10 of the timed models that were left out of this card's fit",
    "other_timings": "is wide, as this card's timings are of another precision, batch or pass. It "
    "is from leaving whole cards out of the fit",
    "data_sheet": "is wide, as this card has no public timings. It takes its data sheet's peaks "
    "and the other cards' efficiencies",
}


def sign(is_lower_bound: bool) -> str:
    return (AT_LEAST if is_lower_bound else "") + ESTIMATED


def range_text(time: GpuTime, is_lower_bound: bool) -> str:
    low, high = (formatted(ms, MILLISECONDS) for ms in (time.low_ms, time.high_ms))
    return f"{low} or more" if is_lower_bound else f"{low.removesuffix(' ms')} to {high}"


def _facts(row: ModuleTime) -> list[Cell]:
    counts = (row.kernels, WHOLE), (row.bytes_moved, BYTES), (row.waits, WHOLE)
    return [*(number(value, unit) for value, unit in counts), Cell(row.bound if row.ms else "")]


def summary(time: GpuTime, is_lower_bound: bool, scope: str) -> Table:
    ms, spread = (
        number(time.ms, MILLISECONDS, sign(is_lower_bound)),
        range_text(time, is_lower_bound),
    )
    row = [Cell(scope), ms, Cell(spread), *_facts(time.modules[""])]
    headings = [time.name, "Estimated time", "Range", *_FACTS]
    return Table(f"Estimate for the {time.name}", headings, [row], is_summary=True)


def macs_by_module(data: ReportData) -> dict[str, float]:
    """The mean MACs of each module, and then of each parent's own work."""
    macs: dict[str, float] = {name: row["macs"].mean for name, row in data.modules.items()}
    times = data.gpu_time.modules if data.gpu_time else {}
    for parent, children in children_of(list(macs)).items():
        if (own := own_work_of(parent)) in times and parent in macs:
            macs[own] = max(macs[parent] - sum(macs[child] for child in children), 0)
    return macs


def module_table(data: ReportData, depth: int, full_names: bool = False) -> Table:
    """Each module's share of the time, beside its share of the MACs."""
    modules = data.gpu_time.modules if data.gpu_time else {}
    macs = macs_by_module(data)
    children = children_of(name for name in macs if name in modules)

    def rows_below(parent: str, level: int) -> Iterator[list[Cell]]:
        for name in children.get(parent, ()) if level < depth else ():
            yield [
                Cell(name) if full_names else Cell(name.rpartition(".")[2], indent=level),
                number(modules[name].ms, MILLISECONDS, ESTIMATED),
                share(modules[name].ms, modules[""].ms),
                share(macs[name], macs[""]),
                *_facts(modules[name]),
            ]
            yield from rows_below(name, level + 1)

    headings = ["Module", "Estimated time", "Of the time", "Of the MACs", *_FACTS]
    return Table("Time on the GPU by module", headings, list(rows_below("", 0)), is_breakdown=True)


def sync_table(time: GpuTime, most: int | None = MOST_SYNCS) -> Table:
    rows = [
        [Cell(sync.line), number(sync.count, WHOLE), Cell(sync.code[:_LONGEST_CODE])]
        for sync in time.syncs[:most]
    ]
    if rest := time.syncs[len(rows) :]:
        count = number(sum(sync.count for sync in rest), WHOLE)
        more = folded(f"{len(rest):,} more", [sync.line for sync in rest])
        rows.append([Cell(more), count, Cell("")])
    headings = ["The host waits at", "Times", "Code"]
    return Table("Where the host waits", headings, rows, text_columns=(0, 2), is_breakdown=True)


def change_table(time: GpuTime) -> Table:
    rows = [
        [
            Cell(_CHANGES[change.kind].format(change.place)),
            number(change.saved_ms, MILLISECONDS, ESTIMATED),
            share(change.saved_ms, time.ms),
        ]
        for change in time.changes
    ]
    return Table("What would gain most", ["Each change by itself", "Saves at best", "Share"], rows)


def tables(data: ReportData, depth: int) -> list[Table]:
    if (time := data.gpu_time) is None:
        return []
    scope = f"a batch of {data.batch_size:,}" if (data.batch_size or 1) > 1 else "per sample"
    whole = summary(time, data.is_lower_bound(), scope)
    return [whole, module_table(data, depth), sync_table(time), change_table(time)]


def assumptions(time: GpuTime, precision: str | None, batch_size: int | None, more: str) -> str:
    """What the estimate holds for, which `more` adds to, and what its range rests on."""
    batch = f"batch size {batch_size:,}" if batch_size else "the inputs' own batch"
    return (
        f"an estimate for eager PyTorch on the {time.name}, in {precision or 'fp32'} at {batch}"
        f"{more}. It does not cover TensorRT, compiled models or work that is moved to the CPU. "
        f"The range {_RANGES[time.basis]}."
    )


def assumptions_of(data: ReportData) -> str:
    if (time := data.gpu_time) is None:
        return ""
    boxes = "as many boxes as the model allows" if data.mode == "capacity" else "the real boxes"
    more = f", with {boxes}" if data.boxes or time.syncs else ""
    if time.samples < data.num_samples:
        more += f", over {time.samples:,} of the samples"
    return assumptions(time, data.precision, data.batch_size, more)


def csv_columns(data: ReportData, module: str | None) -> dict[str, Any]:
    """The figures of one line of CSV. Only a module's or the whole model's has any."""
    time = data.gpu_time
    row = time.modules.get(module) if time and module is not None else None
    owner = time if row and not module else row
    figures = {c.key: getattr(owner, c.key.removeprefix("gpu_time_"), None) for c in ON_A_GPU}
    return {"gpu": time and time.gpu, **figures, "gpu_time_bound": row and row.bound}


def caption_text(data: ReportData) -> str:
    """For a paper's table, whose caption already states the precision, the batch and the boxes."""
    if (time := data.gpu_time) is None or not time.ms:
        return ""
    low, high = (f"{ms / time.ms - 1:+.0%}" for ms in (time.low_ms, time.high_ms))
    return f"the time is an estimate for eager PyTorch on the {time.name} ({low} to {high})"
