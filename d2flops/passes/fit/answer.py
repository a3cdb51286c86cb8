"""Answering whether training fits in a GPU's memory, and what the largest batch is that does."""

from dataclasses import replace

from d2flops.errors import CapacityError, InputError, Interrupted
from d2flops.gpus.cards import known_cards
from d2flops.guard.randomness import same_randomness_after
from d2flops.passes.cost.notes import versions_of
from d2flops.passes.fit.remedies import remedies_for
from d2flops.passes.fit.search import largest_batch
from d2flops.passes.fit.steps import ImageSteps, LoaderSteps, Steps, planned_for_fit
from d2flops.planning.datasets import with_data_of
from d2flops.results.fit_data import FitData
from d2flops.results.notes import BatchLimitReached
from d2flops.results.saved import is_saved_report
from d2flops.settings import LARGEST_BATCH, Model, Settings

_MEASURE_INSTEAD = (
    "To measure a real step, use `analyze` with `training=True`, `memory=True` and "
    '`mode="measured"`.'
)


@same_randomness_after()
def fit_answer(model: Model, settings: Settings) -> FitData:
    """Count the worst batch that training can make, at as many sizes as the answer needs."""
    gpu_memory = settings.gpu_memory
    if gpu_memory is None and settings.gpu is not None:
        gpu_memory = known_cards().cards[settings.gpu].memory_gib << 30
    if gpu_memory is None:
        raise InputError(
            "`gpu_memory=` or `gpu=` is required. Give the memory of one GPU, as in 16GiB, or "
            "its name, as in rtx4090."
        )
    if is_saved_report(model.source):
        raise InputError("A saved report does not say whether training fits. Name the model.")
    with planned_for_fit(model, with_data_of(model, settings)) as plan:
        try:
            if model.loader is None:
                return _searched(ImageSteps(plan), gpu_memory)
            steps = LoaderSteps(plan)
            return _answer(steps, steps.batch_size, None, gpu_memory)
        except Interrupted:  # half a search answers nothing
            raise KeyboardInterrupt from None
        except CapacityError as error:
            raise CapacityError(error.args[0], _MEASURE_INSTEAD) from error.__cause__


def _searched(steps: Steps, gpu_memory: int) -> FitData:
    asked, _ = steps.choose("batch_size", None)
    first = max(asked or 2, 2)
    largest = largest_batch(
        lambda size: steps.need(steps.trainable(size)).total,
        gpu_memory,
        first,
        most=LARGEST_BATCH,
        fixed=steps.need(first).fixed,
    )
    return _answer(steps, asked or largest or steps.trainable(1), largest, gpu_memory)


def _answer(steps: Steps, size: int, largest: int | None, gpu_memory: int) -> FitData:
    need, plan = steps.need(size), steps.plan
    fits, notes = need.total <= gpu_memory, steps.notes_on(size)
    if largest == LARGEST_BATCH:
        notes.append(BatchLimitReached(LARGEST_BATCH))
    source = plan.dataset.source if plan.settings.data or plan.model.loader else None
    return FitData(
        **vars(need),
        fits=fits,
        batch_size=size,
        largest_batch_size=largest,
        gpu_memory=gpu_memory,
        method=replace(plan.method(), data=source, shape=None, resizing="", weights=None),
        versions=versions_of(plan.subject),
        notes=notes,
        step=steps.setup(size),
        remedies=[] if fits else remedies_for(steps, size, largest, gpu_memory),
        gpu_time=steps.gpu_time(size) if plan.settings.gpu else None,
    )
