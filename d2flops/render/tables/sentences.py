"""The sentences around one cost report's tables: its name, conditions, warnings and footer."""

from os.path import commonprefix

from d2flops.render.document import formatted
from d2flops.render.method import labelled, method_text
from d2flops.render.notes import note_text
from d2flops.render.tables import resources
from d2flops.render.words import listed, plural
from d2flops.results.cost_data import Estimate, ReportData, SequenceCost
from d2flops.results.notes import SkippedImages
from d2flops.results.summary import Summary


def model_name(data: ReportData) -> str:
    return method_text(data.method).get("model", "model")


def has_label(data: ReportData) -> bool:
    return "source" in method_text(data.method)


def variant_name(data: ReportData) -> str:
    """The model's name among others. Unless it has a label, its overrides tell it apart."""
    method = method_text(data.method)
    if "overrides" in method and not has_label(data):
        return f"{model_name(data)} [{method['overrides']}]"
    return model_name(data)


def conditions(data: ReportData) -> str:
    """The line under the title, such as "capacity mode, inference, 100 samples"."""
    samples = plural(data.num_samples, "sample")
    if (data.batch_size or 1) > 1:
        samples += f" of {data.batch_size:,} images"
    work = "training (forward and backward)" if data.training else "inference"
    text = f"{data.mode} mode, {work}{in_precision(data)}, {samples}"
    text += " in sequence" if data.sequence else ""
    return f"{text}, PARTIAL" if data.partial else text


def in_precision(data: ReportData) -> str:
    """Such as " in fp16". Full precision goes without saying."""
    return "" if data.precision in (None, "fp32") else f" in {data.precision}"


def method_in_brief(data: ReportData) -> list[str]:
    """The method as short items, for a model among several."""
    left_out = ("model", "run", "mode")
    items = [(key, text) for key, text in method_text(data.method).items() if key not in left_out]
    items += [(label.lower(), text) for label, text in resources.footer(data)]
    return [conditions(data), *map(": ".join, items)]


def warnings(data: ReportData) -> list[str]:
    """All that qualifies the report: first what follows from its figures, and then its notes."""
    found = []
    if data.partial:
        found.append(f"Partial: the run was interrupted after {data.num_samples:,} samples.")
    if data.skipped_images:
        found.append(note_text(SkippedImages(data.skipped_images)))
    for operator, count in data.uncounted.items():
        calls = plural(count, "call")
        if modules := data.uncounted_modules.get(operator):
            calls += f", in {listed([name or 'the model itself' for name in modules])}"
        target = repr(operator) if "::" in operator else operator
        found.append(
            f"The totals are a lower bound: {operator} is uncounted ({calls}). Price it with "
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
    return [*found, *resources.warnings(data), *map(note_text, data.notes)]


def footer(data: ReportData) -> list[tuple[str, str]]:
    """The labelled lines under the tables: further figures, the method and the versions."""
    total = data.total
    counts = f"{total.parameters:,} total, {total.trainable_parameters:,} trainable"
    used = f", {total.used_parameters:,} used" if data.has_unused_parameters else ""
    lines = [("Parameters", counts + used)]
    if idle := _never_ran(data):
        lines.append(("Never ran", listed(idle)))
    if data.sequence:
        lines.append(("Sequence", _sequence(data.sequence)))
    if data.training:
        forward, backward = total["forward_macs"].mean, total["backward_macs"].mean
        text = f"{formatted(forward)} MACs forward + {formatted(backward)} backward"
        lines.append(("Passes", text))
    lines.append(("Split", _fixed_and_value_dependent(data)))
    if data.estimate:
        lines.append(("Estimate", _estimate(data, data.estimate)))
    if data.input_sizes:
        sizes = [f"{size} ({samples:,})" for size, samples in data.input_sizes.items()]
        lines.append(("Input HxW", listed(sizes if data.num_samples > 1 else [*data.input_sizes])))
    if data.boxes:
        lines.append(("Boxes", _boxes(data.boxes)))
    lines += [*resources.footer(data), *labelled(method_text(data.method))]
    if data.versions:
        lines.append(("Versions", ", ".join(map(" ".join, data.versions.items()))))
    return lines


def _never_ran(data: ReportData) -> list[str]:
    """The outermost modules that used none of their parameters, largest first, with their sizes."""
    rows = data.modules.items()
    idle = {name: row.parameters for name, row in rows if name and row.used_parameters == 0}
    outermost = [name for name in idle if idle[name] and name.rpartition(".")[0] not in idle]
    outermost.sort(key=idle.__getitem__, reverse=True)
    return [f"{name} ({formatted(idle[name])})" for name in outermost]


def _sequence(cost: SequenceCost) -> str:
    text = f"{formatted(cost.first)} MACs for the first frame"
    if cost.growth:
        last, growth = formatted(cost.last), formatted(cost.growth)
        return f"{text} and {last} for the last, still growing by {growth} with each"
    if cost.steady is None:
        return f"{text}, which is the only one"
    is_known = cost.growth is not None
    return f"{text}, and {formatted(cost.steady)} for {'a steady one' if is_known else 'the next'}"


def _fixed_and_value_dependent(data: ReportData) -> str:
    fixed, dependent = data.total.fixed_macs, data.total["value_dependent_macs"].mean
    claim = "exact for any weights"
    if data.uncounted:
        claim = "without the uncounted work"
    elif data.weight_branches:
        claim = f"for these weights, which may decide a shape at {listed(data.weight_branches, 1)}"
    return f"{formatted(fixed)} MACs fixed ({claim}) + {formatted(dependent)} value-dependent"


def _estimate(data: ReportData, estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        interval = "no interval, as the samples show no spread"
    elif estimate.low == estimate.high and not data.total["value_dependent_macs"].max:
        interval = "without the uncounted work" if data.uncounted else "exact"
    else:
        interval = f"95% interval {formatted(estimate.low)} to {formatted(estimate.high)}"
    return f"{formatted(estimate.mean)} MACs over all {estimate.num_images:,} images ({interval})"


def _boxes(by_head: dict[str, Summary]) -> str:
    """Each head's boxes. Their common parent is left out, unless only a number would remain."""
    paths = [head.split(".") for head in by_head]
    parents = [path[: -2 if path[-1].isdigit() else -1] for path in paths]
    shared = len(commonprefix(parents))
    return ", ".join(
        f"{'.'.join(path[shared:])} {round(boxes.mean, 1):,g}"
        + (f" ({boxes.min:,} to {boxes.max:,})" if boxes.min != boxes.max else "")
        for path, boxes in zip(paths, by_head.values(), strict=True)
    )
