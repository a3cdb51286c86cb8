"""The caption of a paper's table. Its readers see no warnings, so it states all that they need."""

from collections import Counter
from collections.abc import Callable, Iterator

from d2flops.render.method import data_phrase, method_text
from d2flops.render.tables.gpu import caption_text
from d2flops.render.tables.mismatches import missing_rows, names_by_text
from d2flops.render.tables.resources import is_unsteady
from d2flops.render.tables.sentences import in_precision
from d2flops.render.words import joined, plural
from d2flops.results.columns import GPU_TIME
from d2flops.results.cost_data import ReportData
from d2flops.results.method import DataKind
from d2flops.results.table_data import TableLayout

# Each says whether a report needs the caveat beside it.
_CAVEATS: dict[str, Callable[[ReportData], object]] = {
    "≥ is a lower bound, without {uncounted}": lambda data: data.uncounted,
    "some images may cost more than this": lambda data: data.unknown_branches,
    "the count was interrupted": lambda data: data.partial,
}
_TIMING_CAVEATS: dict[str, Callable[[ReportData], object]] = {
    "timed with random weights or made-up images, which changes the work": lambda data: (
        data.method.codes.latency_kind == "unrealistic"
    ),
    "the times were unsteady": is_unsteady,
}


def caption(reports: list[ReportData], names: list[str], layout: TableLayout) -> str:
    """The method, the meaning of each column, and the caveats. `names` are those of the rows."""
    columns = [column for column, _ in layout.counted_columns().values()]
    meanings = dict.fromkeys(column.meaning for column in columns if column.meaning)
    swept_shapes = layout.swept_values if layout.swept_key == "shape" else []
    sentences, caveats = [*_method(reports, names, swept_shapes), *meanings], _CAVEATS
    if any(column.needs == "latency" for column in columns):
        sentences += _machines(reports, names)
        caveats = caveats | _TIMING_CAVEATS
    if GPU_TIME in columns:
        sentences += _for_rows(names, list(map(caption_text, reports)))
    for text, applies in caveats.items():
        own = [text.format(uncounted=joined([*d.uncounted])) if applies(d) else "" for d in reports]
        sentences += _for_rows(names, own)
    if layout.missing_rows:
        sentences.append(missing_rows(layout.missing_rows))
    return " ".join(sentences)


def _for_rows(names: list[str], texts: list[str]) -> Iterator[str]:
    """A sentence for each distinct text, which names the rows that have it."""
    for text, rows in names_by_text(names, texts).items():
        yield f"{'All rows' if len(rows) == len(names) > 1 else joined(rows)}: {text}."


def _method(reports: list[ReportData], names: list[str], swept_shapes: list[str]) -> Iterator[str]:
    """What most rows have in common, and then how the others differ."""
    phrases = [{key: phrase(data) for key, phrase in _PHRASES.items()} for data in reports]
    usual = {key: Counter(own[key] for own in phrases).most_common(1)[0][0] for key in _PHRASES}
    if swept_shapes:  # the first column has the sizes, unless a model changed its own
        usual["size"] = ""
        for own, data, asked in zip(phrases, reports, swept_shapes, strict=True):
            if list(data.input_sizes) == [asked]:
                own["size"] = ""
    versions = sorted({data.versions.get("d2flops", "") for data in reports} - {""})
    tool = f"d2flops {joined(versions)}".strip()
    yield f"Counted with {tool}: {', '.join(filter(None, usual.values()))}."
    exceptions = []
    for own, data in zip(phrases, reports, strict=True):
        differing = [text for key, text in own.items() if text and text != usual[key]]
        if prompt := method_text(data.method).get("prompt"):
            differing.append(f"with the prompt {prompt}")
        exceptions.append(", ".join(differing))
    yield from _for_rows(names, exceptions)


def _work(data: ReportData) -> str:
    work = "a training step (forward and backward)" if data.training else "inference"
    batch = f" at batch size {data.batch_size:,}" if data.batch_size else ""
    return work + batch + in_precision(data) + (" on frames in sequence" if data.sequence else "")


def _data(data: ReportData) -> str:
    codes = data.method.codes
    source = data_phrase(codes.data_kind, codes.data_name) or "the authors' inputs"
    if data.num_samples > 1:
        samples = "images" if data.batch_size == 1 else "samples"
        return f"averaged over {data.num_samples:,} {samples} from {source}"
    is_one_scene = codes.data_kind == DataKind.ONE_SCENE
    return f"on {source}" if is_one_scene else f"on one sample from {source}"


def _size(data: ReportData) -> str:
    """The size as the model got it, which may not be the one that was asked for."""
    commonest = [size.replace("x", "×") for size, _ in Counter(data.input_sizes).most_common(2)]
    if not commonest:
        return "at the inputs' own size"
    return f"at {commonest[0]}" if len(commonest) == 1 else f"at sizes such as {commonest[0]}"


def _mode(data: ReportData) -> str:
    if data.mode == "capacity":
        return "at capacity (as many proposals and detections as the model allows)"
    is_random = data.method.codes.weights_kind == "random"
    return "measured on real runs with random weights" if is_random else "measured on real runs"


_PHRASES = {"work": _work, "data": _data, "size": _size, "mode": _mode}


def _machines(reports: list[ReportData], names: list[str]) -> Iterator[str]:
    timed = (data.latency for data in reports)
    texts = (f"{one.device} with {plural(one.threads, 'thread')}" if one else "" for one in timed)
    machines = names_by_text(names, texts)
    for machine, rows in machines.items():
        whose = f" of {joined(rows)}" if len(machines) > 1 else ""
        yield f"Times{whose} are from {machine}."
