"""The sentences around a report's tables: its conditions, its warnings and its method."""

from collections.abc import Iterator
from os.path import commonprefix

from d2flops.render.document import abbreviated, listed
from d2flops.render.tables import resources as resource_tables
from d2flops.results.cost_data import ReportData
from d2flops.results.summary import Summary


def model_name(data: ReportData) -> str:
    return data.method.get("model", "model")


def variant_name(data: ReportData) -> str:
    """Beside other models, one that has no label goes by its overrides too."""
    is_labelled, overrides = "source" in data.method, data.method.get("overrides")
    return model_name(data) + (f" [{overrides}]" if overrides and not is_labelled else "")


def conditions(data: ReportData) -> str:
    samples = f"{data.num_samples:,} sample{'s' * (data.num_samples != 1)}"
    if (data.batch_size or 1) > 1:
        samples += f" of {data.batch_size:,} images"
    passes = "training (forward and backward)" if data.training else "inference"
    precision = f" in {data.precision}" * (data.precision not in (None, "fp32"))
    return f"{data.mode} mode, {passes}{precision}, {samples}" + ", PARTIAL" * data.partial


def method_in_brief(data: ReportData) -> list[str]:
    """For a model among several."""
    left_out = ("model", "run", "mode")
    stated = [f"{key}: {text}" for key, text in data.method.items() if key not in left_out]
    stated += [f"{name.lower()}: {text}" for name, text in resource_tables.facts(data)]
    return [conditions(data), *stated]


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
    return found + resource_tables.warnings(data) + data.notes


def _split(data: ReportData) -> str:
    fixed, dependent = data.total.fixed_macs, data.total["value_dependent_macs"].mean
    claim = "exact for any weights"
    if data.uncounted:
        claim = "without the uncounted work"
    elif data.weight_branches:
        claim = f"for these weights, which may decide a shape at {listed(data.weight_branches, 1)}"
    return f"{abbreviated(fixed)} MACs fixed ({claim}) + {abbreviated(dependent)} value-dependent"


def _estimate(data: ReportData) -> Iterator[tuple[str, str]]:
    if (estimate := data.estimate) is None:
        return
    if estimate.low is None or estimate.high is None:
        interval = "no interval, as the samples show no spread"
    elif (
        estimate.mean == estimate.low == estimate.high
        and not data.total["value_dependent_macs"].max
    ):
        interval = "without the uncounted work" if data.uncounted else "exact"
    else:
        interval = f"95% interval {abbreviated(estimate.low)} to {abbreviated(estimate.high)}"
    mean = abbreviated(estimate.mean)
    yield "Estimate", f"{mean} MACs over all {estimate.num_images:,} images ({interval})"


def _boxes(by_head: dict[str, Summary]) -> str:
    """The heads go without the parent that they all share, unless only a number would be left."""
    paths = [head.split(".") for head in by_head]
    parents = [path[: -2 if path[-1].isdigit() else -1] for path in paths]
    shared = len(commonprefix(parents))
    return ", ".join(
        f"{'.'.join(path[shared:])} {round(boxes.mean, 1):,g}"
        + (f" ({boxes.min:,} to {boxes.max:,})" if boxes.min != boxes.max else "")
        for path, boxes in zip(paths, by_head.values(), strict=True)
    )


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
        found.append(("Boxes", _boxes(data.boxes)))
    found += resource_tables.facts(data)
    found += [(key.capitalize(), text) for key, text in data.method.items() if key != "model"]
    if data.versions:
        found.append(("Versions", ", ".join(f"{name} {v}" for name, v in data.versions.items())))
    return found
