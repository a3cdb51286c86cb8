"""The document of `fit`'s answer: the verdict, where the memory goes, and what was assumed."""

import shlex
from collections.abc import Iterator

from d2flops.render.document import Cell, Document, Table, formatted, number, share
from d2flops.render.method import labelled, method_text
from d2flops.render.notes import note_text
from d2flops.render.tables import gpu as gpu_tables
from d2flops.render.terms import fit_terms
from d2flops.render.words import joined, listed, plural
from d2flops.results import fit_data, notes
from d2flops.results.columns import BYTES
from d2flops.results.fit_data import FitData, Origin, Remedy, StepSetup

_MOST_IMAGES = 16
_KINDS = {
    "activations": "activation memory",
    "optimizer": "optimizer state",
    "ddp_buckets": "DDP's buckets",
    "moving_average": "moving average",
}
_ORIGINS = {Origin.USER: "as asked", Origin.RECIPE: "as it is trained", Origin.ASSUMED: "assumed"}
_SIZE_ORIGINS = _ORIGINS | {
    Origin.RECIPE: "the largest in training",
    Origin.ASSUMED: "the largest at test time, as the training sizes are not known",
    Origin.MAPPER: f"the largest of {fit_data.MAPPER_DRAWS} draws from the mapper",
    Origin.LOADER: "in the batch of the loader that needs the most",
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
    tables = [Table("Memory", ["Memory", "Size", "Of the GPU"], rows, is_summary=True)]
    if data.remedies:
        columns = ["Change", "Peak", "Needed", "Fits"]
        tables.append(Table("What to change", columns, _remedies(data)))
    if consumers := _rows(data.largest_consumers, data.split["activations"]):
        columns = ["Module", "Activation memory", "Share"]
        tables.append(Table("Largest consumers", columns, consumers))
    if time := data.gpu_time:
        is_lower_bound = any(isinstance(note, notes.UnseenMemory) for note in data.notes)
        tables.append(gpu_tables.summary(time, is_lower_bound, "a training step"))
    footer = [*labelled(method), ("Versions", ", ".join(map(" ".join, data.versions.items())))]
    keys = "fits batch_size largest_batch_size gpu_memory peak tensors allowance reserve".split()
    figures = {key: getattr(data, key) for key in keys}
    caveats = " ".join([*_about_guesses(data), *warnings])
    csv_row = {"model": method["model"], **figures, **data.split, "warnings": caveats}
    csv_row |= {f"gpu_time_{key}": getattr(time, key, None) for key in ("ms", "low_ms", "high_ms")}
    return Document(
        method["model"],
        _verdict(data),
        tables,
        warnings,
        footer,
        [csv_row],
        verdict=data.fits,
        terms=fit_terms(data),
    )


def _rows(sizes: dict[str, int], whole: int, indent: int = 0) -> list[list[Cell]]:
    return [
        [Cell(name, indent=indent), number(size, BYTES), share(size, whole)]
        for name, size in sizes.items()
    ]


def _remedies(data: FitData) -> list[list[Cell]]:
    return [
        [
            Cell(change_text(remedy)),
            *(number(size, BYTES) for size in (remedy.need.peak, remedy.need.total)),
            Cell("yes" if fits(remedy, data) else "no"),
        ]
        for remedy in data.remedies
    ]


def fits(remedy: Remedy, data: FitData) -> bool:
    return remedy.need.total <= data.gpu_memory


def change_text(remedy: Remedy) -> str:
    """A remedy as the flags to type, with a comment on what the trainer must do."""
    if remedy.batch_size:
        steps = remedy.accumulation
        return f"--batch-size {remedy.batch_size}  # accumulate gradients over {steps} steps"
    if remedy.shape:
        return "--shape {}x{}  # after multi-scale and padding".format(*remedy.shape)
    if remedy.precision:
        return f"--precision {remedy.precision}"
    return " ".join(f"--set {shlex.quote(f'{k}={v}')}" for k, v in remedy.overrides.items())


def _verdict(data: FitData) -> str:
    verdict = f"{'fits' if data.fits else 'does not fit'} in {formatted(data.gpu_memory, BYTES)}"
    sentences = [f"A batch of {data.batch_size:,} {verdict}."]
    if count := data.step.loader_batches:
        which = "loader's batch" if count == 1 else f"worst of the loader's first {count:,} batches"
        sentences = [f"The {which} {verdict}."]
    elif data.largest_batch_size:
        sentences.append(f"The largest that fits is {data.largest_batch_size:,}.")
    else:
        sentences.append("No batch does.")
    return " ".join([*sentences, *_about_guesses(data)])


def _about_guesses(data: FitData) -> list[str]:
    return [f"This rests on a guess at {joined(found)}."] if (found := guesses_of(data)) else []


def guesses_of(data: FitData) -> list[str]:
    """What the answer had to guess. The method or a warning says more about each."""
    return list(dict.fromkeys(_guesses(data)))


def _guesses(data: FitData) -> Iterator[str]:
    for note in data.notes:
        match note:
            case notes.UnseenMemory(operators):
                yield f"the memory of {operators[0]}"
            case notes.UnmeasuredMatches():
                yield "the matches"
            case notes.UnreadSizeKeys():
                yield "the image size"
            case notes.DefaultPrompt():
                yield "the prompt"
    if data.step.size_origin is Origin.ASSUMED:
        yield "the image size"
    if data.step.takes_targets and not data.step.crowded_images:
        yield "the objects"
    at_lines = notes.UnknownBranchInTraining | notes.UncappedFilterInTraining
    if lines := [note.line for note in data.notes if isinstance(note, at_lines)]:
        yield f"the values read by {listed(lines, 1)}"


def method_of(data: FitData) -> dict[str, str]:
    """The usual method, followed by the training step that was counted."""
    step, method = data.step, method_text(data.method)
    if "data" in method:
        method["data"] = method.pop("data")  # it goes with the step
    if step.size:
        method["size"] = f"{step.size[0]}x{step.size[1]}, {_SIZE_ORIGINS[step.size_origin]}"
    if step.is_padded:
        method["size"] += ", as a batch may hold both wide and tall images"
    if step.takes_targets:
        method["objects"] = _objects(step)
    if data.gpu_time:
        more = ", with the optimizer's update, but without loading data or exchanging gradients"
        method["time"] = gpu_tables.assumptions(
            data.gpu_time, step.precision, data.batch_size, more
        )
    return method | {
        "precision": f"{step.precision}, {_ORIGINS[step.precision_origin]}",
        "optimizer": f"{step.optimizer}, {_ORIGINS[step.optimizer_origin]}",
        "tensors": "counted at capacity, with CUDA's autocast and fused kernels",
        "allowance": "for the kernels' workspace: the largest convolution's input, weight and "
        "output",
        "reserve": f"{fit_data.CUDA_CONTEXT_BYTES >> 20} MiB for the CUDA context, and "
        f"{data.fragmentation:.0%} of the peak for fragmentation. Other processes and "
        "evaluation during training are left out.",
    }


def _objects(step: StepSetup) -> str:
    crowd = fit_data.MADE_UP_CROWD
    text = f"made up, for want of labels: {crowd} in one image, and 3 to 6 in each other"
    if named := [f"{name} ({count:,})" for name, count in step.crowded_images]:
        text = f"those of the data's most crowded images: {listed(named, _MOST_IMAGES)}"
    if step.images_in_one > 1:
        more = plural(step.images_in_one - 1, "typical image")
        text += f". Training adds the objects of {more} to each."
    return text
