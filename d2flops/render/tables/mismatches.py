"""The warnings of several reports: how they were not counted alike, and each one's own."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from d2flops.render.tables import remarks
from d2flops.results.cost_data import ReportData

_ASPECTS: dict[str, Callable[[ReportData], Any]] = {
    "mode": lambda data: data.mode,
    "passes": lambda data: "training" if data.training else "inference",
    "batch size": lambda data: data.batch_size or 1,
    "precision": lambda data: data.precision or "fp32",
    "number of samples": lambda data: data.num_samples,
    "data": lambda data: data.method.get("data"),
    "input sizes": lambda data: ", ".join(sorted(data.input_sizes)),
    "d2flops version": lambda data: data.versions.get("d2flops"),
}


def mismatches(
    reports: list[ReportData], names: list[str], intended: Collection[str] = ()
) -> list[str]:
    """`intended` are the aspects that are meant to differ."""
    found = []
    for aspect, read in _ASPECTS.items():
        values = [str(read(data)) for data in reports]
        if len(set(values)) > 1 and aspect not in intended:
            shown = [value if len(value) < 90 else value[:40] + " ..." for value in values]
            found.append(f"Counted differently: not the same {aspect} ({_each(names, shown)}).")
    # Where a prompt came from, in brackets, does not matter.
    prompts = [data.method.get("prompt", "").rsplit(" (", 1)[0] for data in reports]
    devices = [
        f"{data.latency.device}, threads: {data.latency.threads}" if data.latency else ""
        for data in reports
    ]
    for values, warning in [
        (prompts, "Counted differently: not the same prompt"),
        (devices, "Timed on different devices, so the latencies do not compare"),
    ]:
        if len(set(filter(None, values))) > 1:
            found.append(f"{warning} ({_each(names, values)}).")
    return found


def _each(names: list[str], values: list[str]) -> str:
    return "; ".join(f"{', '.join(who)}: {value}" for value, who in sharers(names, values).items())


def sharers(names: Iterable[str], texts: Iterable[str]) -> dict[str, list[str]]:
    """Each text but the empty one, with the names that it goes with."""
    found: dict[str, list[str]] = {}
    for name, text in zip(names, texts, strict=True):
        if text:
            found.setdefault(text, []).append(name)
    return found


def own_warnings(reports: list[ReportData], names: list[str]) -> list[str]:
    own = zip(names, map(remarks.warnings, reports), strict=True)
    return [f"{name}: {text}" for name, texts in own for text in texts]


def merged_warnings(reports: list[ReportData], names: list[str]) -> list[str]:
    """One that several reports have is given once."""
    own = zip(names, map(remarks.warnings, reports), strict=True)
    pairs = [(name, text) for name, texts in own for text in texts]
    found = sharers((name for name, _ in pairs), (text for _, text in pairs))
    return [f"{', '.join(who)}: {text}" for text, who in found.items()]
