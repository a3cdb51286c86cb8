"""`fit`: whether training fits in a GPU's memory, and the largest batch that does."""

from dataclasses import replace
from typing import Any, TextIO

from torch import nn

from d2flops.data import synthetic
from d2flops.errors import InputError, ModelError
from d2flops.families.recipes import Recipe
from d2flops.guard.randomness import same_randomness_after
from d2flops.parallel.distributed import World
from d2flops.passes.cost.notes import shape_notes, subject_notes, versions_of
from d2flops.passes.cost_report import for_memory
from d2flops.passes.fit.batch_search import extrapolated, largest_batch
from d2flops.passes.fit.training_memory import Need, Trainer, need_of
from d2flops.passes.fit.worst_batch import WorstBatches, worst_batches
from d2flops.passes.pipeline import Pipeline
from d2flops.planning.failures import NEEDS_TWO_IMAGES
from d2flops.planning.plan import Plan, planned
from d2flops.planning.saved import is_saved_report
from d2flops.reports import FitReport
from d2flops.results.cost_data import ReportData
from d2flops.results.fit_data import FitData, Origin, StepSetup
from d2flops.results.notes import BatchLimitReached, Note, TooManyTargets, UnseenMemory
from d2flops.settings import (
    LARGEST_BATCH,
    FitSettings,
    Model,
    PathName,
    Precision,
    Settings,
    as_model,
)
from d2flops.torch_utils.precision import precision_of


def fit(
    model: PathName | Model | nn.Module,
    data: PathName | None = None,
    *,
    gpu_memory: str | int,
    batch_size: int | None = None,
    ddp: bool = False,
    optimizer: str | None = None,
    precision: Precision | None = None,
    shape: tuple[int, int] | None = None,
    images: PathName | None = None,
    num_inputs: int | None = None,
    skip_unreadable: bool = False,
    seed: int | None = None,
    prompt: str | list[str] | None = None,
) -> FitReport:
    """Whether training fits on one GPU, as `d2flops fit` reports it. It needs no GPU.

    Args:
        gpu_memory: Such as "16GiB", or a number of bytes.
        batch_size: The images on one GPU. By default, the most that fit.
        ddp: Count DistributedDataParallel's buckets.
        optimizer: "sgd" or "adam". By default the config's.
        precision: By default the config's.
        shape: The size of every image. By default the largest that training makes.

    The images of `data` with the most objects make the batch. `count` describes the rest.
    """
    asked = FitSettings(gpu_memory, batch_size, ddp, optimizer, precision)
    settings = Settings.among(locals() | {"batch_size": 1, "precision": "fp32"})
    return FitReport(fit_model(as_model(model), settings, asked))


@same_randomness_after()
def fit_model(
    model: Model, settings: Settings, asked: FitSettings, terminal: TextIO | None = None
) -> FitData:
    if model.loader is not None:
        raise InputError("A loader's batches have one size, so `fit` cannot vary it. Use `data=`.")
    if is_saved_report(model.source):
        raise InputError("A saved report does not say whether training fits. Name the model.")
    # Only data that the user names is read, so a config's own stays unopened.
    for_planning = replace(settings, mode="capacity", training=True, workers=1)
    if settings.data is None and settings.shape is None and settings.images is None:
        for_planning = replace(for_planning, data=synthetic.NAME)
    with planned([model], for_planning, World()) as (plan,):
        recipe = plan.subject.recipe()
        precision: Any = asked.precision or recipe.precision or "fp32"
        settings = replace(plan.settings, data=settings.data, precision=precision)
        plan = for_memory(replace(plan, settings=settings))
        trainer = Trainer(
            asked.optimizer or recipe.optimizer or "adam", asked.ddp, recipe.keeps_an_average
        )
        steps = _Steps(plan, worst_batches(plan, recipe), trainer, Pipeline(terminal=terminal))
        return _answer(steps, recipe, asked)


class _Steps:
    """Counts the worst batch of any size, once."""

    def __init__(
        self, plan: Plan, batches: WorstBatches, trainer: Trainer, pipeline: Pipeline
    ) -> None:
        self.plan, self.batches, self.trainer, self._tally = plan, batches, trainer, pipeline
        self._counted: dict[int, ReportData] = {}

    def counted(self, batch_size: int) -> ReportData:
        if batch_size not in self._counted:
            plan = self.batches.plan_for(self.plan, batch_size)
            self._counted[batch_size] = self._tally.count(plan, f"A batch of {batch_size}")
            if self._tally.interrupted:
                raise KeyboardInterrupt
        return self._counted[batch_size]

    def need(self, batch_size: int) -> Need:
        return need_of(self.counted(batch_size), self.trainer)

    def notes_on_dropped_targets(self, sizes: set[int], available: int) -> list[Note]:
        """If the count of one of these sizes may be too high, say what the exact ones suggest."""
        exact = [n for n, data in self._counted.items() if TooManyTargets() not in data.notes]
        if sizes & self._counted.keys() <= set(exact):
            return []
        if len(exact) < 2:
            return [TooManyTargets()]
        guess = extrapolated({size: self.need(size).total for size in exact}, available)
        return [TooManyTargets(guess)]

    def can_train_on_one_image(self) -> bool:
        try:
            self.counted(1)
        except ModelError as error:
            if NEEDS_TWO_IMAGES not in str(error):
                raise
            return False
        return True


def _answer(steps: _Steps, recipe: Recipe, asked: FitSettings) -> FitData:
    def total(size: int) -> int:
        is_possible = size > 1 or steps.can_train_on_one_image()
        return steps.need(size if is_possible else 2).total

    first = max(asked.batch_size or 2, 2)
    largest = largest_batch(total, asked.gpu_bytes, first, LARGEST_BATCH)
    size = asked.batch_size or largest or (1 if steps.can_train_on_one_image() else 2)
    need, data, batches = steps.need(size), steps.counted(size), steps.batches
    plan = batches.plan_for(steps.plan, size)
    notes = [*subject_notes(plan), *plan.dataset.notes, *shape_notes(data, plan)]
    if data.uncounted:
        notes.append(UnseenMemory(list(data.uncounted)))
    notes += steps.notes_on_dropped_targets({size, largest + 1}, asked.gpu_bytes)
    if largest == LARGEST_BATCH:
        notes.append(BatchLimitReached(LARGEST_BATCH))
    return FitData(
        fits=need.total <= asked.gpu_bytes,
        batch_size=size,
        largest_batch_size=largest,
        gpu_memory=asked.gpu_bytes,
        split=need.split,
        allowance=need.allowance,
        reserve=need.reserve,
        largest_consumers=need.largest_consumers,
        images=[] if batches.is_made_up else [image.name for image in batches.images_of(size)],
        method=replace(
            plan.method(),
            weights=None,
            shape=None,
            data=plan.dataset.source if plan.settings.data else None,
        ),
        step=_setup(steps, plan, recipe, asked),
        versions=versions_of(plan.subject),
        notes=notes,
    )


def _setup(steps: _Steps, plan: Plan, recipe: Recipe, asked: FitSettings) -> StepSetup:
    def origin(by_user: object, by_recipe: object) -> Origin:
        return Origin.USER if by_user else Origin.RECIPE if by_recipe else Origin.ASSUMED

    batches, batch_size = steps.batches, plan.settings.batch_size
    images = [] if batches.is_made_up else batches.images_of(batch_size)
    return StepSetup(
        size=batches.size_for(batch_size),
        size_origin=batches.size_origin,
        is_padded=batches.size_for(batch_size) != batches.size,
        takes_targets=plan.subject.takes_targets or plan.mapper is not None,
        crowded_images=[(image.name, len(image.objects())) for image in images if image.objects],
        images_in_one=recipe.images_in_one,
        precision=precision_of(plan.subject.model, plan.settings.precision),
        precision_origin=origin(asked.precision, recipe.precision),
        optimizer=steps.trainer.optimizer,
        optimizer_origin=origin(asked.optimizer, recipe.optimizer),
    )
