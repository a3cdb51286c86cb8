"""The method in a paper's table: a sentence for its caption, and a note to go under it.

Its readers see no warnings, so these two state all that they need.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from d2flops.render.method import data_phrase, method_text
from d2flops.render.tables.gpu import caption_text
from d2flops.render.tables.mismatches import all_rows, missing_rows, names_by_text, quoted_mark
from d2flops.render.tables.paper_columns import heading_of
from d2flops.render.tables.resources import is_unsteady
from d2flops.render.tables.sentences import in_precision
from d2flops.render.words import joined, plural
from d2flops.results.columns import GPU_TIME, Metric
from d2flops.results.cost_data import ReportData
from d2flops.results.method import DataKind
from d2flops.results.table_data import ComparisonData, TableLayout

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


def method_and_note(
    reports: list[ReportData], names: list[str], layout: TableLayout
) -> tuple[str, str]:
    """`names` are those of the reports' rows."""
    comparison = ComparisonData(reports, layout)
    mark, everyone = quoted_mark(comparison), all_rows(comparison)
    if not reports:
        return f"All figures are quoted as published ({mark}).", ""

    def for_rows(texts: list[str]) -> Iterator[str]:
        for text, rows in names_by_text(names, texts).items():
            yield f"{everyone if len(rows) == len(names) > 1 else joined(rows)}: {text}."

    columns, caveats = [column for column, _ in layout.counted_columns().values()], _CAVEATS
    method, exceptions = _method(
        reports, layout.swept_values if layout.swept_key == "shape" else []
    )
    if layout.quoted or any(exceptions):
        method += ", except as noted below"
    note = [*for_rows(exceptions), *_meanings(layout)]
    if any(column.needs == "latency" for column in columns):
        note += _machines(reports, names)
        caveats = caveats | _TIMING_CAVEATS
    if GPU_TIME in columns:
        note += for_rows(list(map(caption_text, reports)))
    for text, applies in caveats.items():
        own = [text.format(uncounted=joined([*d.uncounted])) if applies(d) else "" for d in reports]
        note += for_rows(own)
    if layout.missing_rows:
        note.append(missing_rows(layout.missing_rows))
    if mark:
        note.append(f"{mark} Quoted as published, and perhaps counted in another way.")
    return f"{method}.", " ".join(note)


def _meanings(layout: TableLayout) -> list[str]:
    """What each column holds. A cost under another name could be taken for another convention."""
    found = []
    for name, (column, part) in layout.counted_columns().items():
        ours, theirs = heading_of(column, part), layout.headings.get(name, "")
        if isinstance(column, Metric) and theirs and ours.lower() not in theirs.lower():
            found.append(f"The column “{theirs}” gives {ours}.")
        found.append(column.meaning)
    return list(dict.fromkeys(filter(None, found)))


def _method(reports: list[ReportData], swept_shapes: list[str]) -> tuple[str, list[str]]:
    """What most rows have in common, and how each differs from that."""
    phrases = [{key: phrase(data) for key, phrase in _PHRASES.items()} for data in reports]
    usual = {key: Counter(own[key] for own in phrases).most_common(1)[0][0] for key in _PHRASES}
    if swept_shapes:  # the first column has the sizes, unless a model changed its own
        usual["size"] = ""
        for own, data, asked in zip(phrases, reports, swept_shapes, strict=True):
            if list(data.input_sizes) == [asked]:
                own["size"] = ""
    versions = sorted({data.versions.get("d2flops", "") for data in reports} - {""})
    tool = f"d2flops {joined(versions)}".strip()
    exceptions = []
    for own, data in zip(phrases, reports, strict=True):
        differing = [text for key, text in own.items() if text and text != usual[key]]
        if prompt := method_text(data.method).get("prompt"):
            differing.append(f"with the prompt {prompt}")
        exceptions.append(", ".join(differing))
    return f"Counted with {tool}: {', '.join(filter(None, usual.values()))}", exceptions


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
