"""The document of `fit`'s answer: the verdict, where the memory goes, and what was assumed."""

from d2flops.render.document import Cell, Document, Table, formatted, number, share
from d2flops.render.method import cpu_memory_text, labelled, method_text
from d2flops.render.notes import note_text
from d2flops.render.words import listed
from d2flops.results import fit_data
from d2flops.results.columns import BYTES
from d2flops.results.fit_data import FitData, Origin, StepSetup

_MOST_IMAGES = 16
_KINDS = {
    "optimizer": "optimizer state",
    "ddp_buckets": "DDP's buckets",
    "moving_average": "moving average",
}
_ORIGINS = {Origin.USER: "as asked", Origin.RECIPE: "as it is trained", Origin.ASSUMED: "assumed"}
_SIZE_ORIGINS = _ORIGINS | {
    Origin.RECIPE: "the largest in training",
    Origin.ASSUMED: "the largest at test time, as the training sizes are not known",
}


def document(data: FitData) -> Document:
    gpu, method, warnings = data.gpu_memory, method_of(data), list(map(note_text, data.notes))
    kinds = {_KINDS.get(kind, kind): size for kind, size in data.split.items() if size}
    sums = {
        "workspace allowance": data.allowance,
        "peak": data.peak,
        "reserve": data.reserve,
        "needed": data.total,
    }
    rows = _rows({"tensors": data.tensors}, gpu) + _rows(kinds, gpu, indent=1) + _rows(sums, gpu)
    tables = [Table("Memory", ["Memory", "Size", "Of the GPU"], rows)]
    if consumers := _rows(data.largest_consumers, data.split["activations"]):
        tables.append(Table("Largest consumers", ["Module", "Activations", "Share"], consumers))
    footer = [*labelled(method), ("Versions", ", ".join(map(" ".join, data.versions.items())))]
    keys = "fits batch_size largest_batch_size gpu_memory peak tensors allowance reserve".split()
    figures = {key: getattr(data, key) for key in keys}
    csv_row = {"model": method["model"], **figures, **data.split, "warnings": " ".join(warnings)}
    return Document(method["model"], _verdict(data), tables, warnings, footer, [csv_row])


def _rows(sizes: dict[str, int], whole: int, indent: int = 0) -> list[list[Cell]]:
    return [
        [Cell(name, indent=indent), number(size, BYTES), share(size, whole)]
        for name, size in sizes.items()
    ]


def _verdict(data: FitData) -> str:
    verdict = f"{'fits' if data.fits else 'does not fit'} in {formatted(data.gpu_memory, BYTES)}"
    most = data.largest_batch_size
    largest = f"The largest that fits is {most:,}." if most else "No batch does."
    return f"A batch of {data.batch_size:,} {verdict}. {largest}"


def method_of(data: FitData) -> dict[str, str]:
    """The usual method, followed by the training step that was counted."""
    step, method = data.step, method_text(data.method)
    if "data" in method:
        method["data"] = method.pop("data")  # it goes with the step
    method["size"] = f"{step.size[0]}x{step.size[1]}, {_SIZE_ORIGINS[step.size_origin]}"
    if step.is_padded:
        method["size"] += ", as a batch may hold both wide and tall images"
    if step.takes_targets:
        method["objects"] = _objects(step)
    return method | {
        "precision": f"{step.precision}, {_ORIGINS[step.precision_origin]}",
        "optimizer": f"{step.optimizer}, {_ORIGINS[step.optimizer_origin]}",
        "tensors": f"counted at capacity: {cpu_memory_text(step.precision)}",
        "allowance": "for the kernels' workspace: the largest convolution's input, weight and "
        "output",
        "reserve": f"{fit_data.CUDA_CONTEXT_BYTES >> 20} MiB for the CUDA context, and "
        f"{fit_data.FRAGMENTATION:.0%} of the peak for fragmentation. Other processes and "
        "evaluation during training are left out.",
    }


def _objects(step: StepSetup) -> str:
    crowd = fit_data.MADE_UP_CROWD
    text = f"made up, for want of labels: {crowd} in one image, and 3 to 6 in each other"
    if named := [f"{name} ({count:,})" for name, count in step.crowded_images]:
        text = f"those of the data's most crowded images: {listed(named, _MOST_IMAGES)}"
    if step.images_in_one > 1:
        text += f". Training makes one image of {step.images_in_one}, with all their objects."
    return text
