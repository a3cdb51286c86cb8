"""A result as a dict for `json.dump`. docs/json.md describes each key, and none may be removed."""

from dataclasses import asdict
from typing import Any

from d2flops.render.diagnosis import advice_text, cause_text
from d2flops.render.method import method_text
from d2flops.render.notes import note_text
from d2flops.render.tables import comparison, fit, mismatches
from d2flops.results.columns import METRICS, stored_metrics
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.diagnosis_data import DiagnosisData, Finding
from d2flops.results.fit_data import FitData
from d2flops.results.method import Method, SavedMethod
from d2flops.results.saved import SCHEMA
from d2flops.results.table_data import ComparisonData

Result = ReportData | ComparisonData | FitData | DiagnosisData


def to_dict(result: Result) -> dict[str, Any]:
    """The dict shares nothing with the result, so the caller may change it."""
    if isinstance(result, ReportData):
        return {"schema": SCHEMA, **_report(result)}
    if isinstance(result, ComparisonData):
        return {"schema": SCHEMA, **_comparison(result)}
    if isinstance(result, FitData):
        return {"schema": SCHEMA, **_fit(result)}
    return {"schema": SCHEMA, **_diagnosis(result)}


def _report(data: ReportData) -> dict[str, Any]:
    total = data.total
    memory = data.memory and {k: v for k, v in asdict(data.memory).items() if k != "step"}
    return {
        "mode": data.mode,
        "training": data.training,
        "num_samples": data.num_samples,
        "batch_size": data.batch_size,
        "precision": data.precision,
        "partial": data.partial,
        "skipped_images": data.skipped_images,
        **{metric: asdict(total[metric]) for metric in METRICS},
        "parameters": {"total": total.parameters, "trainable": total.trainable_parameters},
        "used_parameters": total.used_parameters,
        "sequence": data.sequence and asdict(data.sequence),
        "estimate": data.estimate and asdict(data.estimate),
        "memory": memory,
        "latency": data.latency and asdict(data.latency),
        "gpu_time": data.gpu_time and asdict(data.gpu_time),
        "uncounted": dict(data.uncounted),
        "uncounted_modules": {op: list(names) for op, names in data.uncounted_modules.items()},
        "uncounted_parts": list(data.uncounted_parts),
        "unknown_branches": list(data.unknown_branches),
        "weight_branches": list(data.weight_branches),
        "notes": list(map(note_text, data.notes)),
        "method": _method(data.method),
        "versions": dict(data.versions),
        "input_sizes": dict(data.input_sizes),
        "boxes": {head: asdict(boxes) for head, boxes in data.boxes.items()},
        "distribution": [{"macs": macs, "samples": n} for macs, n in data.distribution.items()],
        "parts": {name: _row(row) for name, row in data.parts.items()},
        "operators": {op: _row(row, has_parameters=False) for op, row in data.operators.items()},
        "modules": {name: _row(row) for name, row in data.modules.items()},
        "aliases": dict(data.aliases),
        "outputs": data.outputs and asdict(data.outputs),
    }


def _method(method: Method | SavedMethod) -> dict[str, str]:
    if isinstance(method, SavedMethod):
        return dict(method.saved)
    return method_text(method) | {key: code for key, code in vars(method.codes).items() if code}


def _row(row: Row, has_parameters: bool = True) -> dict[str, Any]:
    saved: dict[str, Any] = {metric.key: row.mean(metric) for metric in stored_metrics()}
    if has_parameters:
        saved.update(parameters=row.parameters, trainable_parameters=row.trainable_parameters)
    if row.used_parameters is not None:
        saved["used_parameters"] = row.used_parameters
    spread = {
        metric: {"std": figure.std, "min": figure.min, "max": figure.max}
        for metric, figure in row.figures.items()
        if figure.min != figure.max
    }
    return {**saved, "spread": spread} if spread else saved


def _comparison(data: ComparisonData) -> dict[str, Any]:
    return {
        "reports": list(map(to_dict, data.reports)),
        "differences": comparison.difference_dicts(data.reports),
        "warnings": mismatches.all_warnings(data),
        "table": data.layout and asdict(data.layout),
    }


def _fit(data: FitData) -> dict[str, Any]:
    keys = "peak tensors fits batch_size largest_batch_size gpu_memory".split()
    return {
        **{key: getattr(data, key) for key in keys},
        "split": dict(data.split),
        "allowance": data.allowance,
        "reserve": data.reserve,
        "largest_consumers": dict(data.largest_consumers),
        "images": [name for name, _ in data.step.crowded_images],
        "guesses": fit.guesses_of(data),
        "remedies": [
            {"change": fit.change_text(one), "peak": one.need.peak, "fits": fit.fits(one, data)}
            for one in data.remedies
        ],
        "gpu_time": data.gpu_time and asdict(data.gpu_time),
        "method": fit.method_of(data),
        "versions": dict(data.versions),
        "notes": list(map(note_text, data.notes)),
    }


def _diagnosis(data: DiagnosisData) -> dict[str, Any]:
    return {
        "num_batches": data.num_batches,
        "breaks_ddp": data.breaks_ddp,
        "reasons": {name: reason.value for name, reason in data.reasons.items()},
        "findings": list(map(_finding, data.findings)),
        "indices": {str(index): name for index, name in data.indices.items()},
        "method": method_text(data.method),
        "notes": list(map(note_text, data.notes)),
    }


def _finding(finding: Finding) -> dict[str, Any]:
    source = finding.cut or finding.failure
    return {
        "reason": finding.reason and finding.reason.value,
        "modules": list(finding.modules),
        "parameters": list(finding.parameters),
        "cause": cause_text(finding),
        "advice": advice_text(finding),
        "breaks_ddp": finding.breaks_ddp,
        "batches": list(finding.batches),
        "source": source and source.line,
    }
