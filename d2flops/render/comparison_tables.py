"""Several reports side by side, each against the first."""

from collections.abc import Callable
from typing import Any

from d2flops.render import cost_tables, remarks, resource_tables
from d2flops.render.document import Cell, Document, Table, number
from d2flops.results import serialization
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.metrics import METRICS, PARAMETERS, Column, Shown, metrics_shown

_PARTS = ("backbone", "neck", "head")


def _columns() -> list[Column]:
    return [*metrics_shown(Shown.HEADLINE), PARAMETERS]


def _change(row: Row, baseline: Row, column: Column) -> dict[str, float | None]:
    return _difference(row.mean(column), baseline.mean(column))


def _difference(value: float | None, before: float | None) -> dict[str, float | None]:
    if value is None or before is None:
        return {"absolute": None, "relative": None}
    return {"absolute": value - before, "relative": (value - before) / before if before else None}


def labels(reports: list[ReportData]) -> list[str]:
    """Names may be long or equal, so differences refer to letters."""
    return [chr(ord("A") + at) if at < 26 else f"#{at + 1}" for at in range(len(reports))]


def mismatches(reports: list[ReportData]) -> list[str]:
    """The ways in which the reports were not counted alike."""
    aspects: dict[str, Callable[[ReportData], Any]] = {
        "mode": lambda data: data.mode,
        "passes": lambda data: "training" if data.training else "inference",
        "batch size": lambda data: data.batch_size or 1,
        "precision": lambda data: data.precision or "fp32",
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
    # Where a prompt came from, in brackets, does not matter.
    prompts = [data.method.get("prompt", "").rsplit(" (", 1)[0] for data in reports]
    devices = [
        f"{data.latency.device}, threads: {data.latency.threads}" if data.latency else ""
        for data in reports
    ]
    return [
        *found,
        *_unlike(reports, prompts, "Counted differently: not the same prompt"),
        *_unlike(reports, devices, "Timed on different devices, so the latencies do not compare"),
    ]


def _unlike(reports: list[ReportData], values: list[str], warning: str) -> list[str]:
    """Among the reports that have a value."""
    given = {label: value for label, value in zip(labels(reports), values, strict=True) if value}
    each = "; ".join(map(": ".join, given.items()))
    return [f"{warning} ({each})."] * (len({*given.values()}) > 1)


def warnings(reports: list[ReportData]) -> list[str]:
    own = zip(labels(reports), map(remarks.warnings, reports), strict=True)
    return mismatches(reports) + [f"{label}: {text}" for label, texts in own for text in texts]


def _part_names(reports: list[ReportData]) -> list[str]:
    """The usual three, then any others that a model has."""
    return list(dict.fromkeys([*_PARTS, *(part for data in reports for part in data.parts)]))


def _shared_parts(data: ReportData, baseline: ReportData) -> list[str]:
    names = _part_names([baseline, data])
    present = [part for part in names if part in data.parts or part in baseline.parts]
    return present if data.parts and baseline.parts else []


def to_dict(reports: list[ReportData]) -> dict[str, Any]:
    def changes(row: Row, baseline: Row) -> dict[str, Any]:
        return {column.key: _change(row, baseline, column) for column in _columns()}

    first = reports[0]
    return {
        "schema": serialization.SCHEMA,
        "reports": [serialization.report_to_dict(data) for data in reports],
        "differences": [
            {
                "model": remarks.model_name(data),
                "baseline": remarks.model_name(first),
                **changes(data.total, first.total),
                **{
                    figure.key: _difference(figure.of(data), figure.of(first))
                    for figure in resource_tables.compared(reports)
                },
                "parts": {
                    part: changes(data.parts.get(part, Row()), first.parts.get(part, Row()))
                    for part in _shared_parts(data, first)
                },
            }
            for data in reports[1:]
        ],
        "warnings": warnings(reports),
    }


def _difference_rows(name: str, pairs: list[tuple[Row, Row, Column]]) -> list[list[Cell]]:
    """Two rows, absolute and relative. Each cell compares a row with its baseline in a column."""
    absolute, relative = [Cell(name)], [Cell(f"{name} in %")]
    for row, baseline, column in pairs:
        change = _change(row, baseline, column)
        value, ratio = change["absolute"] or 0, change["relative"]
        absolute.append(number(column, value, "+" * (value > 0)))
        relative.append(_percentage(ratio))
    return [absolute, relative]


def _parts_table(reports: list[ReportData], column: Column) -> Table:
    names = _part_names(reports)
    parts = {
        label: [data.parts.get(part, Row()) for part in names]
        for label, data in zip(labels(reports), reports, strict=True)
        if data.parts
    }
    rows = [
        [Cell(label), *(number(column, row.mean(column)) for row in own)]
        for label, own in parts.items()
    ]
    for label in list(parts)[1:] if "A" in parts else ():
        pairs = zip(parts[label], parts["A"], strict=True)
        rows += _difference_rows(f"{label} - A", [(*pair, column) for pair in pairs])
    return Table(f"{column.heading} by part", [column.heading, *map(str.capitalize, names)], rows)


def _resource_table(reports: list[ReportData]) -> Table:
    figures, named = (
        resource_tables.compared(reports),
        [*zip(labels(reports), reports, strict=True)],
    )
    rows = [[Cell(label), *(figure.cell(data) for figure in figures)] for label, data in named]
    for label, data in named[1:]:
        ratios = (_difference(f.of(data), f.of(reports[0]))["relative"] for f in figures)
        rows.append([Cell(f"{label} - A in %"), *map(_percentage, ratios)])
    return Table("Memory and latency", ["Model", *(figure.heading for figure in figures)], rows)


def _percentage(ratio: float | None) -> Cell:
    return Cell("") if ratio is None else Cell(f"{ratio:+.1%}", ratio)


def _records(data: ReportData, first: ReportData) -> list[dict[str, Any]]:
    records = []
    for part, row in {"": data.total, **data.parts}.items():
        record = cost_tables.record(data, "part" if part else "total", part, row)
        baseline = first.parts.get(part, Row()) if part else first.total
        for column in _columns():
            difference = _change(row, baseline, column)["absolute"]
            record[f"{column.key}_difference"] = difference if first.parts or not part else None
        records.append(record)
    return records


def _method(data: ReportData) -> str:
    keys = ("setup", "changed", "mapper", "data", "prompt", "weights", "memory")
    stated = [f"{key}: {data.method[key]}" for key in keys if key in data.method]
    stated += [f"{name.lower()}: {text}" for name, text in resource_tables.facts(data)]
    return "; ".join([remarks.conditions(data), *stated])


def document(reports: list[ReportData]) -> Document:
    named, first = list(zip(labels(reports), reports, strict=True)), reports[0]
    rows = [
        [Cell(f"{label}: {remarks.model_name(data)}")]
        + [
            number(column, data.total.mean(column), remarks.bound(data) * (column != PARAMETERS))
            for column in _columns()
        ]
        for label, data in named
    ]
    for label, data in named[1:]:
        rows += _difference_rows(f"{label} - A", [(data.total, first.total, c) for c in _columns()])
    tables = [Table("Mean cost of a sample", ["Model", *(c.heading for c in _columns())], rows)]
    if resource_tables.compared(reports):
        tables.append(_resource_table(reports))
    if any(data.parts for data in reports):
        tables += [_parts_table(reports, METRICS["macs"]), _parts_table(reports, PARAMETERS)]
    records = [record for data in reports for record in _records(data, first)]
    records[0]["warnings"] = " ".join([*mismatches(reports), records[0]["warnings"]]).strip()
    facts = [(label, _method(data)) for label, data in named]
    subtitle = "means per sample, and differences from A"
    return Document("Comparison", subtitle, tables, warnings(reports), facts, records)
