"""A count with all that a reader needs beside it: the method, remarks, and the estimate."""

import argparse
from dataclasses import replace
from typing import TextIO

from d2flops.analysis.estimate import estimate_mean
from d2flops.cli.counting import Count
from d2flops.cli.plan import Plan, method_of, target_notes
from d2flops.cli.team import Team
from d2flops.errors import InputError
from d2flops.results.cost_data import ReportData
from d2flops.sources.models.subject import Subject

RANDOM_HEADS = (
    "The heads have random weights, so the boxes that they pass on, and the cost of those, are "
    "not a trained model's. Load a trained checkpoint, or use --mode capacity."
)
_UNKNOWN_HEADS = (
    "Part of the cost depends on the weights. If the function leaves them random, it is not a "
    "trained model's: pass --weights, or use --mode capacity."
)


def count_subject(
    subject: Subject, plan: Plan, arguments: argparse.Namespace, team: Team, messages: TextIO
) -> ReportData:
    first = next(iter(plan.dataset.pictures), None)
    if plan.mode == "measured" and not plan.dataset.has_pixels and first and first.draw is None:
        raise InputError(
            f"Measured mode needs the images of {plan.dataset.description}, and none was found, "
            f"such as {first.name}. Name their folder with --images, or use --mode capacity."
        )
    count = Count(subject, plan.dataset, plan.mode, arguments.num_inputs, arguments, team, messages)
    data = count.run()
    assert data is not None
    if not data.num_samples:
        if data.partial:
            raise KeyboardInterrupt
        cause = (
            f"all {data.skipped_images} images are unreadable"
            if data.skipped_images
            else "it is empty"
        )
        raise InputError(f"Nothing to count in {plan.dataset.description}: {cause}.")
    data.method = {**method_of(subject, plan, arguments), "mode": f"{plan.mode}, {plan.reason}"}
    data.notes += subject.notes + target_notes(subject, plan.dataset) * arguments.training
    depends_on_values = data.boxes or data.total["value_dependent_macs"].max
    if plan.mode == "measured" and depends_on_values and not subject.weights.trained:
        data.notes.append(_UNKNOWN_HEADS if subject.weights.from_user_code else RANDOM_HEADS)
    is_a_sample = data.num_samples + data.skipped_images < len(plan.dataset.pictures)
    wants_estimate = not (arguments.training or arguments.no_estimate or data.partial)
    if plan.mode == "measured" and is_a_sample and wants_estimate:
        if (everything := _every_size(data, count)) is not None:
            data.estimate = estimate_mean(data, everything)
        else:
            data.notes.append("There is no whole-dataset estimate: its fixed part was not counted.")
    return data


def _every_size(data: ReportData, count: Count) -> ReportData | None:
    """The whole dataset at capacity, if that agrees with the measured fixed part."""
    by_size = replace(count, mode="capacity", label="Estimating")
    same_images = by_size.run(may_fail=True)
    if same_images is None or same_images.partial:
        return None
    if not data.skipped_images and abs(same_images.total.fixed_macs - data.total.fixed_macs) >= 1:
        return None
    everything = replace(by_size, limit=None).run(may_fail=True)
    return None if everything is None or everything.partial else everything
