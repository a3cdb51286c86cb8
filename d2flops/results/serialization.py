"""Results as JSON and back. Released formats stay readable: see docs/json.md."""

import math
from dataclasses import asdict
from typing import Any

from d2flops.errors import InputError
from d2flops.results.cost_data import Estimate, FirstOutputs, ReportData, Row
from d2flops.results.diagnosis_data import DiagnosisData
from d2flops.results.fit_data import FitData
from d2flops.results.metrics import METRICS, stored_metrics
from d2flops.results.resource_data import LatencyData, MemoryData
from d2flops.results.summary import Summary

SCHEMA = 1


def _stored_keys() -> list[str]:
    return [metric.key for metric in stored_metrics()]


def _row_to_dict(row: Row, with_parameters: bool = True) -> dict[str, Any]:
    entry: dict[str, Any] = {metric: row[metric].mean for metric in _stored_keys()}
    if with_parameters:
        entry.update(parameters=row.parameters, trainable_parameters=row.trainable_parameters)
    spread = {
        metric: {"std": figure.std, "min": figure.min, "max": figure.max}
        for metric, figure in row.figures.items()
        if figure.min != figure.max
    }
    return {**entry, "spread": spread} if spread else entry


def _memory_to_dict(memory: MemoryData) -> dict[str, Any]:
    return {key: value for key, value in asdict(memory).items() if key != "step"}


def report_to_dict(data: ReportData) -> dict[str, Any]:
    total = data.total
    return {
        "schema": SCHEMA,
        "mode": data.mode,
        "training": data.training,
        "num_samples": data.num_samples,
        "batch_size": data.batch_size,
        "precision": data.precision,
        "partial": data.partial,
        "skipped_images": data.skipped_images,
        **{metric: asdict(total[metric]) for metric in METRICS},
        "parameters": {"total": total.parameters, "trainable": total.trainable_parameters},
        "estimate": asdict(data.estimate) if data.estimate else None,
        "memory": _memory_to_dict(data.memory) if data.memory else None,
        "latency": asdict(data.latency) if data.latency else None,
        "uncounted": dict(data.uncounted),
        "uncounted_modules": {name: list(at) for name, at in data.uncounted_modules.items()},
        "uncounted_parts": list(data.uncounted_parts),
        "unknown_branches": list(data.unknown_branches),
        "weight_branches": list(data.weight_branches),
        "notes": list(data.notes),
        "method": dict(data.method),
        "versions": dict(data.versions),
        "input_sizes": dict(data.input_sizes),
        "boxes": {head: asdict(boxes) for head, boxes in data.boxes.items()},
        "distribution": [{"macs": macs, "samples": n} for macs, n in data.distribution.items()],
        "parts": {name: _row_to_dict(row) for name, row in data.parts.items()},
        "operators": {name: _row_to_dict(row, False) for name, row in data.operators.items()},
        "modules": {name: _row_to_dict(row) for name, row in data.modules.items()},
        "aliases": dict(data.aliases),
        "outputs": asdict(data.outputs) if data.outputs else None,
    }


def _number(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{value!r:.40} is not a number")
    return value


def _number_or_none(value: Any) -> Any:
    return None if value is None else _number(value)


def _summary(entry: dict[str, Any]) -> Summary:
    return Summary(*(_number(entry[key]) for key in ("mean", "std", "min", "max")))


def _row(entry: dict[str, Any]) -> Row:
    figures = {}
    for metric in _stored_keys():
        if mean := _number(entry.get(metric, 0)):
            spread = entry.get("spread", {}).get(metric, {"std": 0.0, "min": mean, "max": mean})
            figures[metric] = _summary({"mean": mean, **spread})
    counts = (_number(entry.get(key, 0)) for key in ("parameters", "trainable_parameters"))
    return Row(figures, *counts)


def _estimate(entry: dict[str, Any]) -> Estimate:
    return Estimate(
        *(_number(entry[key]) for key in ("num_images", "mean", "fixed_mean")),
        *(_number_or_none(entry[key]) for key in ("low", "high")),
    )


def _by_module(entry: dict[str, Any]) -> dict[str, Any]:
    return {name: _number(value) for name, value in entry.get("modules", {}).items()}


def _memory(entry: dict[str, Any]) -> MemoryData:
    sizes = ("weights", "gradients", "activations", "fixed_peak")
    return MemoryData(
        peak=_summary(entry["peak"]),
        **{key: _number(entry[key]) for key in sizes},
        module=str(entry["module"]),
        in_backward=bool(entry["in_backward"]),
        modules=_by_module(entry),
    )


def _latency(entry: dict[str, Any]) -> LatencyData:
    numbers = ("median_ms", "p90_ms", "macs_per_second", "spread", "runs", "threads")
    return LatencyData(
        **{key: _number(entry[key]) for key in numbers},
        **{key: _number_or_none(entry[key]) for key in ("fps", "backward_ms", "allocator_peak")},
        device=str(entry["device"]),
        modules=_by_module(entry),
    )


def _outputs(entry: dict[str, Any]) -> FirstOutputs:
    return FirstOutputs(
        str(entry["input_size"]) if entry["input_size"] else None,
        {name: [list(map(_number, s)) for s in shapes] for name, shapes in entry["shapes"].items()},
    )


def _read(saved: dict[str, Any]) -> ReportData:
    def table(key: str, convert: Any) -> dict[str, Any]:
        return {name: convert(value) for name, value in saved.get(key, {}).items()}

    total = Row(
        {m: _summary(saved[m]) for m in _stored_keys() if m == "macs" or saved.get(m)},
        _number(saved["parameters"]["total"]),
        _number(saved["parameters"]["trainable"]),
    )
    # An older report does not say which parts lack work, so any of them may.
    suspect_parts = saved.get("parts", []) if saved.get("uncounted") else []
    return ReportData(
        mode=str(saved["mode"]),
        training=bool(saved.get("training")),
        num_samples=_number(saved["num_samples"]),
        modules={"": total} | table("modules", _row) | {"": total},
        operators=table("operators", _row),
        parts=table("parts", _row),
        aliases=table("aliases", str),
        uncounted=table("uncounted", _number),
        uncounted_modules=table("uncounted_modules", lambda names: list(map(str, names))),
        uncounted_parts=list(map(str, saved.get("uncounted_parts", suspect_parts))),
        unknown_branches=list(map(str, saved.get("unknown_branches", []))),
        weight_branches=list(map(str, saved.get("weight_branches", []))),
        input_sizes=table("input_sizes", _number),
        outputs=_outputs(saved["outputs"]) if saved.get("outputs") else None,
        boxes=table("boxes", _summary),
        distribution={
            _number(point["macs"]): _number(point["samples"])
            for point in saved.get("distribution", [])
        },
        estimate=_estimate(saved["estimate"]) if saved.get("estimate") else None,
        method=table("method", str),
        versions=table("versions", str),
        notes=list(map(str, saved.get("notes", []))),
        partial=bool(saved.get("partial")),
        skipped_images=_number(saved.get("skipped_images", 0)),
        batch_size=_number_or_none(saved.get("batch_size")),
        precision=str(saved["precision"]) if saved.get("precision") else None,
        memory=_memory(saved["memory"]) if saved.get("memory") else None,
        latency=_latency(saved["latency"]) if saved.get("latency") else None,
    )


def report_from_dict(saved: Any, name: str = "This") -> ReportData:
    """`name` is what an error calls the report."""
    schema = saved.get("schema") if isinstance(saved, dict) else None
    if schema and "fits" in saved:
        raise InputError(f"{name} is an answer of `fit`, and holds no costs. Analyze the model.")
    if not isinstance(schema, int) or "macs" not in saved:
        raise InputError(
            f"{name} is not a d2flops cost report. Use the JSON that d2flops wrote for a model."
        )
    if schema > SCHEMA:
        raise InputError(f"{name} has schema {schema}, from a later d2flops. Upgrade to read it.")
    try:
        return _read(saved)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{name} is a damaged report: {cause}. Count the model again.") from error


def diagnosis_to_dict(data: DiagnosisData) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "num_batches": data.num_batches,
        "breaks_ddp": data.breaks_ddp,
        "reasons": {name: reason.value for name, reason in data.reasons.items()},
        "findings": [
            {**asdict(finding), "reason": finding.reason.value if finding.reason else None}
            for finding in data.findings
        ],
        "indices": {str(index): name for index, name in data.indices.items()},
        "method": dict(data.method),
        "notes": list(data.notes),
    }


def fit_to_dict(data: FitData) -> dict[str, Any]:
    return {"schema": SCHEMA, "peak": data.peak, "tensors": data.tensors, **asdict(data)}
