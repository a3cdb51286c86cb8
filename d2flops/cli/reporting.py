"""A count with all that a reader needs beside it: the method, remarks, and the estimate."""

import argparse
from dataclasses import replace
from typing import TextIO

from d2flops.analysis.estimate import estimate_mean
from d2flops.cli.counting import Count
from d2flops.cli.plan import Plan, method_of, target_notes
from d2flops.cli.team import Team
from d2flops.errors import InputError
from d2flops.results.data import ReportData
from d2flops.sources.models.subject import Subject

RANDOM_HEADS = (
    "The heads have random weights, so the boxes that they pass on, and the cost of those, are "
    "not a trained model's. Load a trained checkpoint, or use --mode capacity."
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
        data.notes.append(RANDOM_HEADS)
    is_a_sample = data.num_samples + data.skipped_images < len(plan.dataset.pictures)
    if plan.mode == "measured" and is_a_sample:
        if not (arguments.training or arguments.no_estimate or data.partial):
            _add_estimate(data, count)
    return data


def _fixed_macs(data: ReportData) -> float:
    return data.total["macs"].mean - data.total["value_dependent_macs"].mean


def _add_estimate(data: ReportData, count: Count) -> None:
    by_size = replace(count, mode="capacity", label="Estimating")
    check = by_size.run(may_fail=True)
    # The estimate rests on both modes agreeing about the fixed part.
    agrees = check and (data.skipped_images or abs(_fixed_macs(check) - _fixed_macs(data)) < 1)
    everything = (
        replace(by_size, limit=None).run(may_fail=True)
        if check and agrees and not check.partial
        else None
    )
    if everything is None or everything.partial:
        data.notes.append(
            "There is no estimate for the whole dataset: its sizes could not all be counted."
        )
    else:
        data.estimate = estimate_mean(data, everything)
