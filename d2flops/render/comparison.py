"""Several reports side by side, each against the first."""

from collections.abc import Callable
from typing import Any

from d2flops.render import report
from d2flops.render.document import Cell, Document, Table, number
from d2flops.results import serialization
from d2flops.results.data import ReportData, Row

_COLUMNS = {**report.HEADLINE, "parameters": "Parameters"}
_PARTS = ("backbone", "neck", "head")


def _figure(row: Row, metric: str) -> float:
    return row.parameters if metric == "parameters" else row[metric].mean


def _change(row: Row, baseline: Row, metric: str) -> dict[str, float | None]:
    before = _figure(baseline, metric)
    difference = _figure(row, metric) - before
    return {"absolute": difference, "relative": difference / before if before else None}


def labels(reports: list[ReportData]) -> list[str]:
    """Names may be long or equal, so differences refer to letters."""
    return [chr(ord("A") + at) if at < 26 else f"#{at + 1}" for at in range(len(reports))]


def mismatches(reports: list[ReportData]) -> list[str]:
    """The ways in which the reports were not counted alike."""
    aspects: dict[str, Callable[[ReportData], Any]] = {
        "mode": lambda data: data.mode,
        "passes": lambda data: "training" if data.training else "inference",
        "number of samples": lambda data: data.num_samples,
        "data": lambda data: data.method.get("data"),
        "input sizes": lambda data: ", ".join(sorted(data.input_sizes)),
        "d2flops version": lambda data: data.versions.get("d2flops"),
    }
    found = []
    for aspect, read in aspects.items():
        values = [str(read(data)) for data in reports]
        if len(set(values)) > 1:
            shown = [value if len(value) < 90 else value[:40] + " ..." for value in values]
            each = "; ".join(map(": ".join, zip(labels(reports), shown, strict=True)))
            found.append(f"Counted differently: not the same {aspect} ({each}).")
    return found


def warnings(reports: list[ReportData]) -> list[str]:
    own = zip(labels(reports), map(report.warnings, reports), strict=True)
    return mismatches(reports) + [f"{label}: {text}" for label, texts in own for text in texts]


def _shared_parts(data: ReportData, baseline: ReportData) -> list[str]:
    present = [part for part in _PARTS if part in data.parts or part in baseline.parts]
    return present if data.parts and baseline.parts else []


def to_dict(reports: list[ReportData]) -> dict[str, Any]:
    def changes(row: Row, baseline: Row) -> dict[str, Any]:
        return {metric: _change(row, baseline, metric) for metric in _COLUMNS}

    first = reports[0]
    return {
        "schema": serialization.SCHEMA,
        "reports": [serialization.to_dict(data) for data in reports],
        "differences": [
            {
                "model": report.model_name(data),
                "baseline": report.model_name(first),
                **changes(data.total, first.total),
                "parts": {
                    part: changes(data.parts.get(part, Row()), first.parts.get(part, Row()))
                    for part in _shared_parts(data, first)
                },
            }
            for data in reports[1:]
        ],
        "warnings": warnings(reports),
    }


def _difference_rows(name: str, changes: list[dict[str, Any]]) -> list[list[Cell]]:
    absolute, relative = [Cell(name)], [Cell(f"{name} in %")]
    for change in changes:
        value, ratio = change["absolute"], change["relative"]
        absolute.append(number(value, "+" * (value > 0)))
        relative.append(Cell("") if ratio is None else Cell(f"{ratio:+.1%}", ratio))
    return [absolute, relative]


def _parts_table(reports: list[ReportData], metric: str) -> Table:
    parts = {
        label: [data.parts.get(part, Row()) for part in _PARTS]
        for label, data in zip(labels(reports), reports, strict=True)
        if data.parts
    }
    rows = [
        [Cell(label), *(number(_figure(row, metric)) for row in own)]
        for label, own in parts.items()
    ]
    for label in list(parts)[1:] if "A" in parts else ():
        pairs = zip(parts[label], parts["A"], strict=True)
        rows += _difference_rows(f"{label} - A", [_change(*pair, metric) for pair in pairs])
    name = _COLUMNS[metric]
    return Table(f"{name} by part", [name, *map(str.capitalize, _PARTS)], rows)


def _records(data: ReportData, first: ReportData) -> list[dict[str, Any]]:
    records = []
    for part, row in {"": data.total, **data.parts}.items():
        record = report.record(data, "part" if part else "total", part, row)
        baseline = first.parts.get(part, Row()) if part else first.total
        for metric in _COLUMNS:
            difference = _change(row, baseline, metric)["absolute"]
            record[f"{metric}_difference"] = difference if first.parts or not part else None
        records.append(record)
    return records


def _method(data: ReportData) -> str:
    stated = [f"{key}: {data.method[key]}" for key in ("data", "weights") if key in data.method]
    return "; ".join([report.conditions(data), *stated])


def document(reports: list[ReportData]) -> Document:
    named, first = list(zip(labels(reports), reports, strict=True)), reports[0]
    rows = [
        [Cell(f"{label}: {report.model_name(data)}")]
        + [number(data.total[metric].mean, report.bound(data)) for metric in report.HEADLINE]
        + [number(data.total.parameters)]
        for label, data in named
    ]
    for label, data in named[1:]:
        changes = [_change(data.total, first.total, metric) for metric in _COLUMNS]
        rows += _difference_rows(f"{label} - A", changes)
    tables = [Table("Mean cost of a sample", ["Model", *_COLUMNS.values()], rows)]
    if any(data.parts for data in reports):
        tables += [_parts_table(reports, "macs"), _parts_table(reports, "parameters")]
    records = [record for data in reports for record in _records(data, first)]
    records[0]["warnings"] = " ".join([*mismatches(reports), records[0]["warnings"]]).strip()
    facts = [(label, _method(data)) for label, data in named]
    subtitle = "means per sample, and differences from A"
    return Document("Comparison", subtitle, tables, warnings(reports), facts, records)
