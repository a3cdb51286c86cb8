"""The latency of the planned models, on the samples that were counted."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from d2flops.data.synthetic import with_pixels
from d2flops.passes.borrowing import stopwatch_for
from d2flops.passes.cost_report import note_unreal_latency
from d2flops.passes.latency.timing import Timing, may_do_less, time_in_turn
from d2flops.passes.pipeline import Pipeline
from d2flops.passes.progress import progress
from d2flops.planning.failures import naming
from d2flops.planning.plan import Plan
from d2flops.planning.rows import naming_row
from d2flops.planning.samples import batch_for, batches_of, loader_samples
from d2flops.results.cost_data import ReportData
from d2flops.torch_utils.call import Call, common_batch_size


def add_latencies(reports: list[ReportData], plans: list[Plan], pipeline: Pipeline) -> None:
    """For the plans that ask. Those with equally many samples take turns."""
    asked = [at for at, plan in enumerate(plans) if plan.settings.latency]
    for samples in dict.fromkeys(reports[at].num_samples for at in asked):
        together = [at for at in asked if reports[at].num_samples == samples]
        _time_together([reports[at] for at in together], [plans[at] for at in together], pipeline)


def _time_together(reports: list[ReportData], plans: list[Plan], pipeline: Pipeline) -> None:
    plans = list(map(_for_real, plans))
    macs = [_timed_macs(data, plan, pipeline) for data, plan in zip(reports, plans, strict=True)]
    if pipeline.interrupted:
        return
    with ExitStack() as stack:
        timings = [_timing(plan, stack) for plan in plans]
        with progress("Timing", reports[0].num_samples, pipeline.terminal) as advance:
            time_in_turn(timings, reports[0].num_samples, advance)
        for data, plan, timing, timed_macs in zip(reports, plans, timings, macs, strict=True):
            data.latency = timing.summary(
                timed_macs, data.batch_size or common_batch_size(_samples(plan))
            )
            note_unreal_latency(data, plan.subject, plan.dataset.has_pixels)


def _for_real(plan: Plan) -> Plan:
    """Where the data has sizes alone, scenes of those sizes stand in."""
    dataset = plan.dataset
    if not dataset.has_pixels:
        dataset = replace(dataset, images=with_pixels(dataset.images))
    return replace(plan, mode="measured", dataset=dataset, purpose="time")


def _timed_macs(data: ReportData, plan: Plan, pipeline: Pipeline) -> float:
    with naming_row(plan.place):
        timed = pipeline.count(plan, "Counting what is timed") if may_do_less(data) else data
    return timed.total["macs"].mean


def _timing(plan: Plan, stack: ExitStack) -> Timing:
    settings = plan.settings
    stopwatch = stack.enter_context(
        stopwatch_for(plan.subject, settings.training, settings.shape, settings.precision)
    )
    sample = "a timed run" + f" of {plan.model.label or plan.model.name}" * bool(plan.place)
    explaining = partial(naming, lambda: sample, we_made_it=not plan.has_own_pipeline)
    return Timing(stopwatch, partial(_samples, plan), explaining)


def _samples(plan: Plan) -> Iterator[Call]:
    if plan.dataset.loader is not None:
        return loader_samples(plan, plan.settings.num_inputs)
    return filter(None, (batch_for(plan, positions)[0] for positions in batches_of(plan)))
