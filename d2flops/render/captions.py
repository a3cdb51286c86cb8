"""The caption of a paper's table. A reader sees no warnings, so it states all that they need."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from d2flops.render.bounds import lacks_work
from d2flops.render.table_columns import TableColumn
from d2flops.results.cost_data import ReportData

_SHAPE = re.compile(r", at (\d+)x(\d+)$")
_FOLDERS_OR_REASON = re.compile(r"^.*[/\\](?=\S)|, as .*")


def caption(
    reports: list[ReportData],
    names: list[str],
    columns: list[TableColumn],
    given: list[str],
    sweeps_the_shape: bool,
) -> str:
    """`given` are the headings of the user's own values."""
    aspects: list[Callable[[ReportData], str]] = [
        _what,
        _data,
        *[_size] * (not sweeps_the_shape),
        _mode,
    ]
    meanings = dict.fromkeys(column.meaning for column in columns if column.meaning)
    sentences = [*_method(reports, names, aspects), *meanings, *_resources(reports, names, columns)]
    if given:
        verb = "is" if len(given) == 1 else "are"
        sentences.append(f"{_joined(given)} {verb} given by the authors.")
    return " ".join([*sentences, *_caveats(reports, names)])


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def _by_text(names: list[str], texts: list[str]) -> Iterator[tuple[str, str]]:
    """Each text but the empty one, with all who share it."""
    for text in filter(None, dict.fromkeys(texts)):
        yield _joined([name for name, own in zip(names, texts, strict=True) if own == text]), text


def _method(
    reports: list[ReportData], names: list[str], aspects: list[Callable[[ReportData], str]]
) -> Iterator[str]:
    """What most rows have in common, and then how the others differ."""
    phrases = [[aspect(data) for aspect in aspects] for data in reports]
    usual = [Counter(texts).most_common(1)[0][0] for texts in zip(*phrases, strict=True)]
    versions = sorted({data.versions.get("d2flops", "") for data in reports})
    tool = f"d2flops {_joined(list(filter(None, versions)))}".strip()
    yield f"Counted with {tool}: {', '.join(usual)}."
    exceptions = [
        [text for text, common in zip(own, usual, strict=True) if text != common]
        + [f"with the prompt {data.method.get('prompt')}"] * ("prompt" in data.method)
        for own, data in zip(phrases, reports, strict=True)
    ]
    for who, text in _by_text(names, list(map(", ".join, exceptions))):
        yield f"{who}: {text}."


def _what(data: ReportData) -> str:
    sample = {None: "one sample", 1: "one image"}.get(data.batch_size)
    sample = sample or f"a batch of {data.batch_size:,} images"
    work = "a training step (forward and backward) on" if data.training else "inference on"
    return f"{work} {sample}" + f" in {data.precision}" * (data.precision not in (None, "fp32"))


def _data(data: ReportData) -> str:
    source = _SHAPE.sub("", data.method.get("data", "the authors' inputs"))
    source = _FOLDERS_OR_REASON.sub("", source)
    if data.num_samples == 1:
        return f"using {'one sample of ' * (not source.startswith('one '))}{source}"
    samples = "images" if data.batch_size == 1 else "samples"
    return f"averaged over {data.num_samples:,} {samples} of {source}"


def _size(data: ReportData) -> str:
    shape = _SHAPE.search(data.method.get("data", ""))
    return f"at {shape[1]}×{shape[2]}" if shape else "at the model's own input size"


def _mode(data: ReportData) -> str:
    if data.mode == "capacity":
        return "at capacity (as many proposals and detections as the model allows)"
    return "measured on real runs" + " with random weights" * _is_untrained(data)


def _is_untrained(data: ReportData) -> bool:
    return data.method.get("weights", "").startswith("random")


def _resources(
    reports: list[ReportData], names: list[str], columns: list[TableColumn]
) -> Iterator[str]:
    shown = {column.needs for column in columns}
    if "memory" in shown:
        yield "Peak memory is that of live tensors, for the sample that needs the most."
    settings = list(map(_timing, reports)) if "latency" in shown else []
    for who, text in _by_text(names, settings) if settings else ():
        is_shared = len(set(filter(None, settings))) == 1
        yield f"Latency and FPS{f' of {who}' * (not is_shared)} are medians {text}."


def _timing(data: ReportData) -> str:
    if data.latency is None:
        return ""
    threads = f"{data.latency.threads} thread{'s' * (data.latency.threads != 1)}"
    return f"on {data.latency.device} with {threads}" + ", and random weights" * _is_untrained(data)


def _caveats(reports: list[ReportData], names: list[str]) -> Iterator[str]:
    texts_of: list[Callable[[ReportData], str]] = [
        lambda data: f"≥ leaves out {_joined(list(data.uncounted))}" * lacks_work(data),
        lambda data: "some images may cost more than this" * bool(data.unknown_branches),
        lambda data: "the count was interrupted" * data.partial,
    ]
    for text_of in texts_of:
        for who, text in _by_text(names, list(map(text_of, reports))):
            yield f"{who}: {text}."
