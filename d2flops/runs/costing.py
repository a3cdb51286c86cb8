"""A count with all that a reader needs beside it: the method, the notes and the estimate."""

from dataclasses import replace

from d2flops.analysis.estimate import estimate_mean
from d2flops.errors import InputError
from d2flops.results.cost_data import ReportData
from d2flops.runs.caveats import annotate, input_notes, shape_notes
from d2flops.runs.plan import Plan
from d2flops.runs.tally import Tally


def cost_report(plan: Plan, tally: Tally) -> ReportData:
    dataset, settings = plan.dataset, plan.settings
    first = next(iter(dataset.pictures), None)
    if plan.mode == "measured" and not dataset.has_pixels and first and first.draw is None:
        raise InputError(
            f"Measured mode needs the images of {dataset.description}, and none was found, "
            f'such as {first.name}. Name their folder with `images=`, or use `mode="capacity"`.'
        )
    data = tally.count(plan)
    if not data.num_samples:
        if data.partial:
            raise KeyboardInterrupt
        unreadable = f"all {data.skipped_images} images are unreadable"
        cause = unreadable if data.skipped_images else "it is empty"
        raise InputError(f"Nothing to count in {dataset.description}: {cause}.")
    data.method = plan.method() | {"mode": f"{plan.mode}, {plan.reason}"}
    annotate(data, plan.subject)
    data.notes += input_notes(plan) + shape_notes(data, plan)
    is_a_sample = data.num_samples + data.skipped_images < len(dataset.pictures)
    wants_estimate = settings.estimate and not (settings.training or tally.interrupted)
    if plan.mode == "measured" and is_a_sample and wants_estimate:
        if (everything := _every_size(data, plan, tally)) is not None:
            data.estimate = estimate_mean(data, everything)
        else:
            data.notes.append("There is no whole-dataset estimate: its fixed part was not counted.")
    return data


def _every_size(measured: ReportData, plan: Plan, tally: Tally) -> ReportData | None:
    """The whole dataset at capacity, if that agrees with the measured fixed part."""
    plan = replace(plan, mode="capacity", checks_the_bound=False)
    same_images = tally.try_count(plan, "Estimating")
    if same_images is None or tally.interrupted:
        return None
    difference = abs(same_images.total.fixed_macs - measured.total.fixed_macs)
    if difference >= 1 and not measured.skipped_images:
        return None
    every_image = replace(plan.settings, num_inputs=None)
    # Without value-dependent work the estimate is called exact, and only trials can show that.
    may_be_exact = not measured.total["value_dependent_macs"].max
    plan = replace(plan, settings=every_image, checks_the_bound=may_be_exact)
    return tally.try_count(plan, "Estimating")
