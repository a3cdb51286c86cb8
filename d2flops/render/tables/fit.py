"""`fit`'s answer: the verdict, and where the memory goes."""

from typing import Any

from d2flops.render.document import Cell, Document, Table
from d2flops.render.tables.resources import size
from d2flops.results.fit_data import FitData

_KINDS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "ddp_buckets": "DDP's buckets",
    "moving_average": "moving average",
    "activations": "activations",
}


def _verdict(data: FitData) -> str:
    verdict = "fits" if data.fits else "does not fit"
    largest = f"The largest that fits is {data.largest_batch_size:,}."
    if not data.largest_batch_size:
        largest = "No batch does."
    return f"A batch of {data.batch_size:,} {verdict} in {size(data.gpu_memory)}. {largest}"


def _row(name: str, value: int, whole: int, indent: int = 0) -> list[Cell]:
    share = value / (whole or 1)
    return [Cell(name, indent=indent), Cell(size(value), value), Cell(f"{share:.1%}", share)]


def document(data: FitData) -> Document:
    gpu, activations = data.gpu_memory, data.split["activations"]
    sums = {
        "workspace allowance": data.allowance,
        "peak": data.peak,
        "reserve": data.reserve,
        "needed": data.peak + data.reserve,
    }
    rows = [
        _row("tensors", data.tensors, gpu),
        *(_row(_KINDS[kind], value, gpu, indent=1) for kind, value in data.split.items() if value),
        *(_row(name, value, gpu) for name, value in sums.items()),
    ]
    tables = [Table("Memory", ["Memory", "Size", "Of the GPU"], rows)]
    if consumers := [_row(*item, activations) for item in data.largest_consumers.items()]:
        tables.append(Table("Largest consumers", ["Module", "Activations", "Share"], consumers))
    facts = [(key.capitalize(), text) for key, text in data.method.items() if key != "model"]
    facts.append(("Versions", ", ".join(map(" ".join, data.versions.items()))))
    return Document(
        data.method["model"], _verdict(data), tables, data.notes, facts, [_record(data)]
    )


def _record(data: FitData) -> dict[str, Any]:
    keys = "fits batch_size largest_batch_size gpu_memory peak tensors allowance reserve".split()
    figures = {key: getattr(data, key) for key in keys}
    return {
        "model": data.method["model"],
        **figures,
        **data.split,
        "warnings": " ".join(data.notes),
    }
