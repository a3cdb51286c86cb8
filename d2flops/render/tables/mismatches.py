"""The warnings of several reports: where they were not counted alike, and each one's own."""

from collections.abc import Callable, Iterable, Iterator

from d2flops.render.method import method_text
from d2flops.render.paths import distinct_names
from d2flops.render.tables import sentences
from d2flops.render.words import joined, listed
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import ComparisonData, TableLayout

# What must be equal for costs to compare. A report that gives "" has nothing to compare.
_CONDITIONS: dict[str, Callable[[ReportData], object]] = {
    "mode": lambda data: data.mode,
    "passes": lambda data: "training" if data.training else "inference",
    "state": lambda data: "kept between frames" if data.sequence else "restored",
    "batch size": lambda data: data.batch_size or 1,
    "precision": lambda data: data.precision or "fp32",
    "number of samples": lambda data: data.num_samples,
    "data": lambda data: method_text(data.method).get("data"),
    "input sizes": lambda data: ", ".join(sorted(data.input_sizes)) or None,
    "inputs": lambda data: method_text(data.method).get("inputs", "one image"),
    "GPU": lambda data: data.gpu_time.name if data.gpu_time else "",
    "d2flops version": lambda data: data.versions.get("d2flops"),
    "prompt": lambda data: method_text(data.method).get("prompt", ""),
}
# These can be worded differently and still be the same, which their ids show.
_IDS: dict[str, Callable[[ReportData], str]] = {
    "data": lambda data: data.method.codes.data_id,
    "prompt": lambda data: data.method.codes.prompt_id,
}


def report_names(comparison: ComparisonData) -> list[str]:
    """What a table calls each report. A comparison uses letters, as names may be long or equal."""
    if comparison.layout:
        names = list(map(sentences.variant_name, comparison.reports))
        # A label is kept as it was typed, but for a sweep's, which d2flops made.
        is_made = bool(comparison.layout.swept_key)
        return [
            name if sentences.has_label(data) and not is_made else short
            for data, name, short in zip(
                comparison.reports, names, distinct_names(names), strict=True
            )
        ]
    return [chr(ord("A") + n) if n < 26 else f"#{n + 1}" for n in range(len(comparison.reports))]


def all_warnings(comparison: ComparisonData) -> list[str]:
    """The shared warnings, and then the reports' own. One that several have is given once."""
    names_of: dict[str, list[str]] = {}
    for name, data in zip(report_names(comparison), comparison.reports, strict=True):
        for text in dict.fromkeys(sentences.warnings(data)):
            names_of.setdefault(text, []).append(name)
    found = shared_warnings(comparison)
    for text, names in names_of.items():
        is_for_all = len(names) == len(comparison.reports) > 1
        found.append(f"{all_rows(comparison) if is_for_all else ', '.join(names)}: {text}")
    return found


def quoted_mark(comparison: ComparisonData) -> str:
    """The mark of a table's quoted rows, which is one that the user's texts do not have."""
    if not (layout := comparison.layout) or not layout.quoted:
        return ""
    typed = str([report_names(comparison), layout])
    return next((mark for mark in "†‡§" if mark not in typed), "(quoted)")


def all_rows(comparison: ComparisonData) -> str:
    """What a sentence calls the counted rows together."""
    mark = quoted_mark(comparison)
    return f"All rows without {mark}" if mark else "All rows"


def shared_warnings(comparison: ComparisonData) -> list[str]:
    """The warnings about the comparison as a whole."""
    (reports, layout), names = comparison, report_names(comparison)
    found = list(_about_rows(reports, names, layout)) if layout else []
    # The key that a sweep varies may be meant to change these.
    intended = ("data", "input sizes") if layout and layout.swept_key else ()
    for condition, value_of in _CONDITIONS.items():
        values = [str(value_of(data)) for data in reports]
        if condition not in intended and _differ(reports, values, _IDS.get(condition)):
            each = _each(names, values, is_a_list=condition == "input sizes")
            found.append(f"Counted differently: not the same {condition} ({each}).")
    timed = (data.latency for data in reports)
    devices = [f"{one.device}, threads: {one.threads}" if one else "" for one in timed]
    if _differ(reports, devices):
        each = _each(names, devices)
        found.append(f"Timed on different devices, so the latencies do not compare ({each}).")
    return found


def _about_rows(reports: list[ReportData], names: list[str], layout: TableLayout) -> Iterator[str]:
    if layout.missing_rows:
        yield missing_rows(layout.missing_rows)
    if len(layout.unchanged_rows) > 1:
        yield (
            f"{joined(layout.unchanged_rows)} have no model or setting of their own, so each shows "
            "the cost of the model at the table's top. To quote a row, give it a cost such as "
            "`macs: 86 G`."
        )
    for name, (column, _) in layout.counted_columns().items():
        lacking = [n for n, data in zip(names, reports, strict=True) if data.value(column) is None]
        if lacking:
            yield f"There is no {name} for {joined(lacking)}. Count the model again, with it."


def missing_rows(count: int) -> str:
    return f"Partial: the run was interrupted, and {count} more of its rows never ran."


def _differ(
    reports: list[ReportData], values: list[str], id_of: Callable[[ReportData], str] | None = None
) -> bool:
    """Whether the reports that state a value disagree, in its words and also in any id."""
    stated = [(data, value) for data, value in zip(reports, values, strict=True) if value]
    ids = {id_of(data) or value if id_of else value for data, value in stated}
    return len({value for _, value in stated}) > 1 and len(ids) > 1


def _each(names: list[str], values: list[str], is_a_list: bool = False) -> str:
    return "; ".join(
        f"{', '.join(rows)}: {listed(text.split(', ')) if is_a_list else text}"
        for text, rows in names_by_text(names, values).items()
    )


def names_by_text(names: Iterable[str], texts: Iterable[str]) -> dict[str, list[str]]:
    """Group the names that have the same text. Those with an empty text are left out."""
    groups: dict[str, list[str]] = {}
    for name, text in zip(names, texts, strict=True):
        if text:
            groups.setdefault(text, []).append(name)
    return groups
