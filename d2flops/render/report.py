"""The rows and remarks of one report."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from d2flops.render.document import Cell, Document, Table, abbreviated, listed, number
from d2flops.results.data import ReportData, Row
from d2flops.results.summary import Summary

HEADLINE = {
    "macs": "MACs",
    "flops": "FLOPs (2×MACs)",
    "fvcore": "fvcore FLOPs",
    "activations": "Activations",
}
OWN_WORK = "(own)"


def model_name(data: ReportData) -> str:
    return data.method.get("model", "model")


def bound(data: ReportData) -> str:
    """What goes before a total that leaves something out."""
    return "≥ " if data.uncounted else ""


def conditions(data: ReportData) -> str:
    samples = f"{data.num_samples:,} sample{'s' * (data.num_samples != 1)}"
    passes = "forward and backward" if data.training else "inference"
    return f"{data.mode} mode, {passes}, {samples}" + ", PARTIAL" * data.partial


def document(data: ReportData, depth: int) -> Document:
    tables = [_totals(data)]
    if data.parts:
        rows = [_cells(Cell(name), row, data) for name, row in data.parts.items()]
        tables.append(Table("Parts", ["Part", *_columns(data)], rows))
    if modules := module_table(data, depth):
        tables.append(modules)
    records = [record(data, "total", "", data.total)]
    records += [record(data, "part", name, row) for name, row in data.parts.items()]
    records += [record(data, "module", name, row) for name, _, row in _tree(data, "", depth)]
    return Document(
        model_name(data), conditions(data), tables, warnings(data), facts(data), records
    )


def _totals(data: ReportData) -> Table:
    figures = [data.total[metric] for metric in HEADLINE]
    statistics = ["mean", "std", "min", "max"] if data.num_samples > 1 else ["mean"]
    rows = [
        [Cell(statistic if data.num_samples > 1 else "total")]
        + [
            number(getattr(f, statistic), bound(data) * (statistic != "std"), f.mean)
            for f in figures
        ]
        for statistic in statistics
    ]
    return Table("Cost of a sample", ["Per sample", *HEADLINE.values()], rows)


def _metrics(data: ReportData) -> dict[str, str]:
    if data.training:
        return {"macs": "MACs", "forward_macs": "Forward", "backward_macs": "Backward"}
    return {"macs": "MACs", "fvcore": "fvcore", "activations": "Activations"}


def _columns(data: ReportData) -> list[str]:
    first, *others = _metrics(data).values()
    return [first, "Share", *others, "Parameters"]


def _cells(name: Cell, row: Row, data: ReportData) -> list[Cell]:
    share = row["macs"].mean / (data.total["macs"].mean or 1)
    first, *others = (number(row[metric].mean) for metric in _metrics(data))
    return [name, first, Cell(f"{share:.1%}", share), *others, number(row.parameters)]


def module_table(data: ReportData, depth: int, full_names: bool = False) -> Table | None:
    rows = [
        _cells(Cell(name) if full_names else Cell(name.rpartition(".")[2], indent=level), row, data)
        for name, level, row in _tree(data, "", depth)
    ]
    return Table("Modules", ["Module", *_columns(data)], rows) if rows else None


def children_of(data: ReportData) -> dict[str, list[str]]:
    """The modules that hold work or parameters, by parent."""
    children: dict[str, list[str]] = {}
    for name, row in data.modules.items():
        if name and (row.figures or row.parameters):
            children.setdefault(name.rpartition(".")[0], []).append(name)
    return children


def _tree(data: ReportData, root: str, depth: int) -> list[tuple[str, int, Row]]:
    """Rows down to `depth`. A parent's own work gets a row, so that its rows sum to it."""
    children = children_of(data)

    def below(parent: str, level: int) -> Iterator[tuple[str, int, Row]]:
        names = children.get(parent, []) if level < depth else []
        for name in names:
            yield name, level, data.modules[name]
            yield from below(name, level + 1)
        rest = _remainder(data.modules[parent], [data.modules[name] for name in names])
        if names and (rest.figures or rest.parameters):
            yield f"{parent}.{OWN_WORK}".lstrip("."), level, rest

    return list(below(root, 0))


def _remainder(whole: Row, parts: list[Row]) -> Row:
    means = {m: f.mean - sum(part[m].mean for part in parts) for m, f in whole.figures.items()}
    return Row(
        {
            m: Summary(mean, 0.0, round(mean), round(mean))
            for m, mean in means.items()
            if mean > 0.01
        },
        whole.parameters - sum(part.parameters for part in parts),
        whole.trainable_parameters - sum(part.trainable_parameters for part in parts),
    )


def record(data: ReportData, section: str, name: str, row: Row) -> dict[str, Any]:
    metrics = [*HEADLINE, "value_dependent_macs", "forward_macs", "backward_macs"]
    spread = {} if name.endswith(OWN_WORK) else asdict(row["macs"])
    return {
        "model": model_name(data),
        "section": section,
        "name": name,
        **{metric: row[metric].mean for metric in metrics},
        **{f"macs_{key}": spread.get(key) for key in ("std", "min", "max")},
        "parameters": row.parameters,
        "trainable_parameters": row.trainable_parameters,
        "mode": data.mode,
        "training": data.training,
        "num_samples": data.num_samples,
        "partial": data.partial,
        "lower_bound": bool(data.uncounted),
        "weights": data.method.get("weights"),
        "data": data.method.get("data"),
        "warnings": " ".join(warnings(data)) if section == "total" else None,
    }


def warnings(data: ReportData) -> list[str]:
    found = []
    if data.partial:
        found.append(f"Partial: the run was interrupted after {data.num_samples:,} samples.")
    if data.skipped_images:
        found.append(
            f"Skipped {data.skipped_images:,} unreadable image{'s' * (data.skipped_images > 1)}."
        )
    for operator, calls in data.uncounted.items():
        places = listed(
            [name or "the model itself" for name in data.uncounted_modules.get(operator, [])]
        )
        target = repr(operator) if "::" in operator else operator
        found.append(
            f"The totals are a lower bound: {operator} is uncounted "
            f"({calls:,} call{'s' * (calls != 1)}{', in ' * bool(places)}{places}). Price it with "
            f"d2flops.register_rule({target}, lambda call: ...), which returns its MACs from the "
            "shapes in call.inputs and call.outputs."
        )
    found += [
        f"Capacity is not an upper bound here: {line} branches on a value computed from the "
        "pixels, and other values may cost more. Measured mode follows the real ones."
        for line in data.unknown_branches
    ]
    found += [
        f"{head} received no boxes, so its cost is missing. Capacity mode counts it in full."
        for head, boxes in data.boxes.items()
        if not boxes.max
    ]
    return found + data.notes


def _split(data: ReportData) -> str:
    fixed, dependent = data.total.fixed_macs, data.total["value_dependent_macs"].mean
    return (
        f"{abbreviated(fixed)} MACs fixed (exact for any weights) + "
        f"{abbreviated(dependent)} value-dependent"
    )


def _estimate(data: ReportData) -> Iterator[tuple[str, str]]:
    if (estimate := data.estimate) is None:
        return
    if estimate.low is None or estimate.high is None:
        interval = "one sample gives no interval"
    elif (
        estimate.mean == estimate.low == estimate.high
        and not data.total["value_dependent_macs"].max
    ):
        interval = "exact"
    else:
        interval = f"95% interval {abbreviated(estimate.low)} to {abbreviated(estimate.high)}"
    mean = abbreviated(estimate.mean)
    yield "Estimate", f"{mean} MACs over all {estimate.num_images:,} images ({interval})"


def _boxes(head: str, boxes: Summary) -> str:
    spread = f" ({boxes.min:,} to {boxes.max:,})" * (boxes.min != boxes.max)
    return f"{head.rpartition('roi_heads.')[2]} {round(boxes.mean, 1):,g}{spread}"


def facts(data: ReportData) -> list[tuple[str, str]]:
    total = data.total
    found = [
        ("Parameters", f"{total.parameters:,} total, {total.trainable_parameters:,} trainable")
    ]
    if data.training:
        forward, backward = (
            abbreviated(total[f"{way}_macs"].mean) for way in ("forward", "backward")
        )
        found.append(("Passes", f"{forward} MACs forward + {backward} backward"))
    found += [("Split", _split(data)), *_estimate(data)]
    if data.input_sizes:
        several = data.num_samples > 1
        sizes = [size + f" ({n:,})" * several for size, n in data.input_sizes.items()]
        found.append(("Input HxW", listed(sizes)))
    if data.boxes:
        found.append(("Boxes", ", ".join(_boxes(*item) for item in data.boxes.items())))
    found += [(key.capitalize(), text) for key, text in data.method.items() if key != "model"]
    if data.versions:
        found.append(("Versions", ", ".join(f"{name} {v}" for name, v in data.versions.items())))
    return found
