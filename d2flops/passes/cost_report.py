"""A count with all that a reader needs beside it: the method, the notes and the estimate."""

from dataclasses import replace

from d2flops.errors import InputError
from d2flops.families.subject import Subject
from d2flops.guard.randomness import same_randomness_after
from d2flops.passes.cost.estimate import estimate_mean
from d2flops.passes.cost.notes import figure_notes, input_notes, shape_notes, versions_of
from d2flops.passes.pipeline import Pipeline
from d2flops.planning.plan import Plan
from d2flops.planning.samples import loader_samples
from d2flops.results.cost_data import ReportData
from d2flops.results.method import Method, ModeChoice
from d2flops.results.notes import NoEstimate, PassInterrupted, UnrealLatency
from d2flops.torch_utils.call import first_float_weight
from d2flops.torch_utils.precision import precision_of


def require_images(plan: Plan) -> None:
    dataset, first = plan.dataset, next(iter(plan.dataset.images), None)
    if plan.mode == "measured" and not dataset.has_pixels and first and first.draw is None:
        raise InputError(
            f"Measured mode needs the images of {dataset.description}, and none was found, "
            f'such as {first.name}. Name their folder with `images=`, or use `mode="capacity"`.'
        )


def cost_report(plan: Plan, pipeline: Pipeline) -> ReportData:
    dataset, settings = plan.dataset, plan.settings
    require_images(plan)
    if dataset.loader is not None and (settings.memory or settings.latency):
        with same_randomness_after():  # each pass must see the same batches
            dataset.loader = list(loader_samples(plan, settings.num_inputs))
    data = pipeline.count(plan)
    if not data.num_samples:
        if data.partial:
            raise KeyboardInterrupt
        unreadable = f"all {data.skipped_images} images are unreadable"
        cause = unreadable if data.skipped_images else "it is empty"
        raise InputError(f"Nothing to count in {dataset.description}: {cause}.")
    data.method = replace(
        plan.method(), mode=ModeChoice(plan.mode, plan.reason, plan.shares_its_mode)
    )
    data.batch_size = settings.batch_size if dataset.loader is None else None
    data.precision = precision_of(plan.subject.model, settings.precision)
    if settings.memory and not pipeline.interrupted:
        _add_memory(data, plan, pipeline)
    annotate(data, plan.subject)
    data.notes += [*input_notes(plan), *shape_notes(data, plan)]
    is_a_sample = data.num_samples + data.skipped_images < len(dataset.images)
    is_of_images = settings.batch_size == 1 and not settings.training
    wants_estimate = settings.estimate and is_of_images and not pipeline.interrupted
    if plan.mode == "measured" and is_a_sample and wants_estimate:
        if (everything := _every_size(data, plan, pipeline)) is not None:
            data.estimate = estimate_mean(data, everything)
        else:
            data.notes.append(NoEstimate())
    return data


def annotate(data: ReportData, subject: Subject) -> None:
    if data.memory is not None and first_float_weight(subject.model).is_cpu:
        assert isinstance(data.method, Method)
        data.method.cpu_memory_precision = data.precision
    data.notes += figure_notes(data, subject)
    data.versions = versions_of(subject)


def note_unreal_latency(data: ReportData, subject: Subject, has_real_images: bool) -> None:
    weights = subject.weights
    if data.depends_on_values and not (has_real_images and weights.trained):
        data.notes.append(
            UnrealLatency(not has_real_images, not weights.trained, weights.from_user_code)
        )
        data.method.codes = replace(data.method.codes, latency_kind="unrealistic")


def for_memory(plan: Plan) -> Plan:
    """The count has already checked the bound."""
    return replace(plan, purpose="memory", checks_the_bound=False)


def _add_memory(data: ReportData, plan: Plan, pipeline: Pipeline) -> None:
    """A peak over part of the samples would pass for that of all."""
    tracked = pipeline.count(for_memory(plan), "Tracking memory")
    if tracked.partial:
        data.notes.append(PassInterrupted("memory"))
    else:
        data.memory = tracked.memory
        data.notes += [note for note in tracked.notes if note not in data.notes]


def _every_size(measured: ReportData, plan: Plan, pipeline: Pipeline) -> ReportData | None:
    """The whole dataset at capacity, if that agrees with the measured fixed part."""
    plan = replace(plan, mode="capacity", checks_the_bound=False)
    same_images = pipeline.try_count(plan, "Estimating")
    if same_images is None or pipeline.interrupted:
        return None
    difference = abs(same_images.total.fixed_macs - measured.total.fixed_macs)
    if difference >= 1 and not measured.skipped_images:
        return None
    every_image = replace(plan.settings, num_inputs=None)
    # Without value-dependent work the estimate is called exact, and only trials can show that.
    may_be_exact = not measured.total["value_dependent_macs"].max
    plan = replace(plan, settings=every_image, checks_the_bound=may_be_exact)
    return pipeline.try_count(plan, "Estimating")
