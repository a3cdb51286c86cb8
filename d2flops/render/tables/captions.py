"""The caption of a paper's table. A reader sees no warnings, so it states all that they need."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from d2flops.render.tables.bounds import lacks_work
from d2flops.render.tables.columns import TableColumn
from d2flops.render.tables.mismatches import sharers
from d2flops.render.tables.resources import is_unsteady
from d2flops.results.cost_data import ReportData
from d2flops.results.resource_data import UNREAL_LATENCY

_SHAPE = re.compile(r", at \d+x\d+$")
_FOLDERS_OR_REMARK = re.compile(r"^.*[/\\](?=\S)|, as .*| \(sizes only\)")


def caption(
    reports: list[ReportData], names: list[str], columns: list[TableColumn], swept_shapes: list[str]
) -> str:
    meanings = dict.fromkeys(column.meaning for column in columns if column.meaning)
    sentences = [*_method(reports, names, swept_shapes), *meanings]
    caveats = _CAVEATS
    if any(column.needs == "latency" for column in columns):
        sentences += _timings(reports, names)
        caveats = [*caveats, *_TIMING_CAVEATS]
    for caveat in caveats:
        sentences += _for_each(names, list(map(caveat, reports)))
    return " ".join(sentences)


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def _for_each(names: list[str], texts: list[str]) -> Iterator[str]:
    for text, who in sharers(names, texts).items():
        yield f"{'All rows' if len(who) == len(names) > 1 else _joined(who)}: {text}."


def _method(reports: list[ReportData], names: list[str], swept_shapes: list[str]) -> Iterator[str]:
    """What most rows have in common, and then how the others differ."""
    sizes = list(map(_size, reports))
    if swept_shapes:  # the first column has them, unless a model changed its own
        sizes = [
            size * ([*data.input_sizes] != [asked])
            for size, data, asked in zip(sizes, reports, swept_shapes, strict=True)
        ]
    phrases = [
        [_what(data), _data(data), size, _mode(data)]
        for data, size in zip(reports, sizes, strict=True)
    ]
    usual = [Counter(texts).most_common(1)[0][0] for texts in zip(*phrases, strict=True)]
    if swept_shapes:
        usual[2] = ""
    versions = sorted({data.versions.get("d2flops", "") for data in reports})
    tool = f"d2flops {_joined(list(filter(None, versions)))}".strip()
    yield f"Counted with {tool}: {', '.join(filter(None, usual))}."
    exceptions = [
        [text for text, common in zip(own, usual, strict=True) if text and text != common]
        + [f"with the prompt {data.method.get('prompt')}"] * ("prompt" in data.method)
        for own, data in zip(phrases, reports, strict=True)
    ]
    yield from _for_each(names, list(map(", ".join, exceptions)))


def _what(data: ReportData) -> str:
    work = "a training step (forward and backward)" if data.training else "inference"
    batch = f" at batch size {data.batch_size:,}" if data.batch_size else ""
    return work + batch + f" in {data.precision}" * (data.precision not in (None, "fp32"))


def _data(data: ReportData) -> str:
    source = _SHAPE.sub("", data.method.get("data", "the authors' inputs"))
    source = _FOLDERS_OR_REMARK.sub("", source)
    if data.num_samples == 1:
        return f"on {'one sample from ' * (not source.startswith('one '))}{source}"
    samples = "images" if data.batch_size == 1 else "samples"
    return f"averaged over {data.num_samples:,} {samples} from {source}"


def _size(data: ReportData) -> str:
    """As the model got it, which may not be what was asked for."""
    commonest = [size.replace("x", "×") for size, _ in Counter(data.input_sizes).most_common(2)]
    if not commonest:
        return "at the inputs' own size"
    return f"at {commonest[0]}" if len(commonest) == 1 else f"at sizes such as {commonest[0]}"


def _mode(data: ReportData) -> str:
    if data.mode == "capacity":
        return "at capacity (as many proposals and detections as the model allows)"
    is_untrained = data.method.get("weights", "").startswith("random")
    return "measured on real runs" + " with random weights" * is_untrained


def _timings(reports: list[ReportData], names: list[str]) -> Iterator[str]:
    machines = sharers(names, map(_machine, reports))
    for machine, who in machines.items():
        yield f"Times{f' of {_joined(who)}' * (len(machines) > 1)} are from {machine}."


def _machine(data: ReportData) -> str:
    if (latency := data.latency) is None:
        return ""
    return f"{latency.device} with {latency.threads} thread{'s' * (latency.threads != 1)}"


_CAVEATS: list[Callable[[ReportData], str]] = [
    lambda data: f"≥ is a lower bound, without {_joined(list(data.uncounted))}" * lacks_work(data),
    lambda data: "some images may cost more than this" * bool(data.unknown_branches),
    lambda data: "the count was interrupted" * data.partial,
]
_TIMING_CAVEATS: list[Callable[[ReportData], str]] = [
    lambda data: (
        "timed with random weights or made-up images, which changes the work"
        * any(note.startswith(UNREAL_LATENCY) for note in data.notes)
    ),
    lambda data: "the times were unsteady" * is_unsteady(data),
]
