"""Reading saved JSON reports. Every released format must stay readable: see docs/json.md."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import msgspec

from d2flops.errors import InputError
from d2flops.results.columns import stored_metrics
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.method import DataKind, MethodCodes, SavedMethod
from d2flops.results.notes import as_notes
from d2flops.results.table_data import BIBTEX_KEYS, LATEX_LABEL, ComparisonData, TableLayout

SCHEMA = 1


def is_saved_report(name: object) -> bool:
    """Whether a model's name is a JSON file's. With a family's prefix, it is a config's."""
    if not (isinstance(name, str) and name.lower().endswith(".json")):
        return False
    return not re.match(r"\w{2,}:", name) or os.path.exists(name)  # "C:" is a drive


def comparison_from_dict(saved: Any, name: str) -> ComparisonData:
    """Read the JSON of one report or of several. `name` is what an error calls it."""
    several = saved.get("reports") if isinstance(saved, dict) else None
    if not (isinstance(several, list) and (several or saved.get("table"))):
        return ComparisonData([report_from_dict(saved, name)])
    reports = [report_from_dict(one, name) for one in several]
    with _refusing(f'{name} is damaged under "table": {{}}. Make it again, or remove that key.'):
        layout = _layout(saved["table"], len(reports)) if saved.get("table") else None
    return ComparisonData(reports, layout)


def report_from_dict(saved: Any, name: str = "This") -> ReportData:
    """Read the JSON of one cost report. `name` is what an error calls it."""
    schema = saved.get("schema") if isinstance(saved, dict) else None
    if schema and "fits" in saved:
        raise InputError(f"{name} is an answer of `fit`, and holds no costs. Analyze the model.")
    if not isinstance(schema, int) or "macs" not in saved:
        raise InputError(
            f"{name} is not a d2flops cost report. Use the JSON that d2flops wrote for a model."
        )
    if schema > SCHEMA:
        raise InputError(f"{name} has schema {schema}, from a later d2flops. Upgrade to read it.")
    with _refusing(f"{name} is a damaged report: {{}}. Count the model again."):
        json.dumps(saved, allow_nan=False)  # no figure is infinite or NaN
        return _report(saved)


@contextmanager
def _refusing(message: str) -> Iterator[None]:
    """Turn a missing key or a wrong type into `message`, with the cause in its last braces."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(cause.join(message.rsplit("{}", 1))) from error


def _report(saved: dict[str, Any]) -> ReportData:
    def rows(key: str) -> dict[str, Row]:
        return {name: _row(row) for name, row in saved.get(key, {}).items()}

    figures = {m.key: saved[m.key] for m in stored_metrics() if m.key == "macs" or saved.get(m.key)}
    sizes = saved["parameters"]
    total = {"parameters": sizes["total"], "trainable_parameters": sizes["trainable"]}
    used = {"used_parameters": saved.get("used_parameters")}
    total_row = msgspec.convert(total | used | {"figures": figures}, Row)
    notes = msgspec.convert(saved.get("notes", []), list[str])
    points = {point["macs"]: point["samples"] for point in saved.get("distribution", [])}
    reshaped: dict[str, Any] = {
        "modules": {"": total_row} | rows("modules") | {"": total_row},
        "operators": rows("operators"),
        "parts": rows("parts"),
        "distribution": msgspec.convert(points, dict[int, int]),
        "method": _method(msgspec.convert(saved.get("method", {}), dict[str, str]), notes),
        "notes": as_notes(notes),
    }
    # An older report does not say which parts have uncounted operators, so any of them may.
    uncounted_parts = list(reshaped["parts"]) if saved.get("uncounted") else []
    saved = {"training": False, "uncounted_parts": uncounted_parts} | saved
    as_saved = {
        field.name: msgspec.convert(saved[field.name], field.type)
        for field in fields(ReportData)
        if field.name in saved and field.name not in reshaped
    }
    return ReportData(**reshaped, **as_saved)


def _row(saved: dict[str, Any]) -> Row:
    """A saved row has each metric's mean, and under "spread" the rest of those that vary."""
    spreads, figures = saved.get("spread", {}), {}
    for metric in stored_metrics():
        if mean := saved.get(metric.key):
            constant = {"std": 0.0, "min": mean, "max": mean}
            figures[metric.key] = {"mean": mean, **spreads.get(metric.key, constant)}
    return msgspec.convert(saved | {"figures": figures}, Row)


def _layout(saved: Any, num_reports: int) -> TableLayout:
    layout = msgspec.convert(saved, TableLayout)
    num_swept = len(layout.swept_values) if layout.swept_key else num_reports
    optional = (len(texts) for texts in (layout.series, layout.cite) if texts)
    if {len(layout.values), num_swept, *optional} != {num_reports}:
        raise ValueError("it does not have one row for each report")
    if not (num_reports or layout.quoted):
        raise ValueError("it has no rows")
    for row in layout.quoted:
        for name in layout.counted_columns():
            layout.quoted_figure(row, name)
    if not LATEX_LABEL.fullmatch(layout.latex_label):
        raise ValueError("LaTeX cannot take its label")
    if not all(map(BIBTEX_KEYS.fullmatch, [*layout.cite, *(row.cite for row in layout.quoted)])):
        raise ValueError("LaTeX cannot take a citation")
    return layout


def _method(saved: dict[str, str], notes: list[str]) -> SavedMethod:
    has_codes = any(field.name in saved for field in fields(MethodCodes))
    codes = msgspec.convert(saved, MethodCodes) if has_codes else _migrated_codes(saved, notes)
    return SavedMethod(saved, codes)


def _migrated_codes(method: dict[str, str], notes: list[str]) -> MethodCodes:
    """Recover the codes of a report from before they were saved, whose wording is known."""
    qualifiers = r" \(\w+ split: .*| \(sizes only\)|, as .*|, at \d+x\d+$"
    data = re.sub(qualifiers, "", method.get("data", ""))
    is_random = re.fullmatch(r"random( \(.*\))?", method.get("weights", ""))
    is_unrealistic = any(note.startswith("The latency is not a real model's") for note in notes)
    return MethodCodes(
        data_kind=DataKind.ONE_SCENE.value if data == "one synthetic scene" else "",
        data_name=re.sub(r"^.*[/\\](?=\S)", "", data),
        prompt_id=method.get("prompt", "").rsplit(" (", 1)[0],
        weights_kind="random" if is_random else "",
        latency_kind="unrealistic" if is_unrealistic else "",
    )
