"""A whole cost report: the count, its method and notes, and the further passes that were asked."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from d2flops.errors import InputError, Interrupted, converted
from d2flops.families.family import BuildOptions
from d2flops.families.registry import adopt
from d2flops.guard.randomness import same_randomness_after
from d2flops.passes.cost import notes
from d2flops.passes.cost.cost_pass import CostPass
from d2flops.passes.cost.estimate import estimate_of
from d2flops.passes.gpu.gpu_time import time_of_a_sample
from d2flops.passes.latency.latency_pass import add_latencies
from d2flops.passes.memory.memory_pass import MemoryPass
from d2flops.passes.pipeline import run_pass
from d2flops.planning.failures import naming_row
from d2flops.planning.plan import Plan, plan_for_inputs
from d2flops.planning.samples import loader_calls
from d2flops.results.cost_data import ReportData
from d2flops.results.method import Method
from d2flops.results.notes import NoEstimate, PassInterrupted
from d2flops.settings import Settings
from d2flops.torch_utils.call import require_module


def cost_reports(
    planning: AbstractContextManager[list[Plan]],
    after_each: Callable[[ReportData], None] = lambda _: None,
) -> list[ReportData]:
    """A report for each plan. Latencies come last, so that the models can take turns.

    `after_each` gets each report before that. Ctrl-C raises `Interrupted` with the reports so far,
    of which the last may be partial.
    """
    reports: list[ReportData] = []
    try:
        with same_randomness_after(), planning as plans:
            for plan in plans:
                with naming_row(plan.row_name):
                    _add_report(plan, reports)
                after_each(reports[-1])
            timed = [pair for pair in zip(plans, reports, strict=True) if pair[0].settings.latency]
            with _noting_ctrl_c("latency", [data for _, data in timed]):
                add_latencies(timed)
    except KeyboardInterrupt:
        raise Interrupted(reports) if reports else KeyboardInterrupt() from None
    return reports


def report_on_inputs(model: nn.Module, samples: Iterable[Any], settings: Settings) -> ReportData:
    """The report on a model that the caller built, over the caller's own inputs."""
    require_module(model)
    subject = adopt(model, BuildOptions(training=settings.training, has_own_inputs=True))
    plan = plan_for_inputs(subject, settings, samples, "samples", subject.own_call)
    return converted(lambda reports: reports[0], cost_reports, nullcontext([plan]))


def require_images(plan: Plan) -> None:
    """Refuse to measure a dataset that has only the sizes of its images."""
    dataset, first = plan.dataset, next(iter(plan.dataset.images), None)
    if plan.mode == "measured" and not dataset.has_pixels and first and first.draw is None:
        raise InputError(
            f"Measured mode needs the images of {dataset.description}, and none was found, "
            f'such as {first.name}. Name their folder with `images=`, or use `mode="capacity"`.'
        )


def _add_report(plan: Plan, reports: list[ReportData]) -> None:
    """Append the report as soon as it has a sample, so that Ctrl-C loses nothing, and finish it."""
    dataset, settings = plan.dataset, plan.settings
    require_images(plan)
    if dataset.loader is not None and (settings.memory or settings.latency or settings.gpu):
        with same_randomness_after():  # each pass must see the same samples
            dataset.loader = list(loader_calls(plan))
    try:
        data = run_pass(CostPass(plan))
    except Interrupted as stop:
        if stop.report.num_samples:
            reports.append(_described(stop.report, plan))
        raise
    if not data.num_samples:
        unreadable = f"all {data.skipped_images} images are unreadable"
        cause = unreadable if data.skipped_images else "it is empty"
        raise InputError(f"Nothing to count in {dataset.description}: {cause}.")
    reports.append(_described(data, plan))
    if settings.memory:
        # A peak over only some of the samples would pass for that of all, so Ctrl-C leaves none.
        with _noting_ctrl_c("memory", [data]):
            _add_memory(data, plan)
    if settings.gpu:
        with _noting_ctrl_c("gpu_time", [data]):
            data.gpu_time = time_of_a_sample(plan, data.batch_size)
    is_a_subset = data.num_samples + data.skipped_images < len(dataset.images)
    is_by_image = settings.batch_size == 1 and not (settings.training or settings.sequence)
    if settings.estimate and plan.mode == "measured" and is_a_subset and is_by_image:
        with _noting_ctrl_c("the whole dataset", [data]):
            data.estimate = estimate_of(data, plan)
        if data.estimate is None:
            data.notes.append(NoEstimate())


def _described(data: ReportData, plan: Plan) -> ReportData:
    """Add the method, the versions and the notes to a count's figures."""
    data.method, data.versions = plan.method(), notes.versions_of(plan.subject)
    data.notes += notes.figure_notes(data, plan.subject)
    if not plan.has_own_inputs:
        data.method.mode = plan.mode_choice
        data.notes += [*notes.input_notes(plan), *notes.shape_notes(data, plan)]
    return data


def _add_memory(data: ReportData, plan: Plan) -> None:
    tracked = run_pass(MemoryPass(plan))
    data.memory = tracked.memory
    data.notes += [note for note in tracked.notes if note not in data.notes]
    if isinstance(data.method, Method) and plan.device.type == "cpu":
        data.method.cpu_memory_precision = data.precision


@contextmanager
def _noting_ctrl_c(figure: str, reports: list[ReportData]) -> Iterator[None]:
    """If Ctrl-C ends the block, say in these reports which figure they lack."""
    try:
        yield
    except KeyboardInterrupt:
        for data in reports:
            if getattr(data, figure, None) is None:
                data.notes.append(PassInterrupted(figure))
        raise
