"""`Steps`: counts the memory of one model's worst training step, at any batch size."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from d2flops.data import synthetic
from d2flops.errors import SingleImageError
from d2flops.passes.cost import notes as cost_notes
from d2flops.passes.fit.forward_checks import ForwardChecks, check_forward
from d2flops.passes.fit.own_pipelines import first_batches, image_size
from d2flops.passes.fit.training_memory import need_of
from d2flops.passes.fit.worst_batch import worst_batches
from d2flops.passes.gpu.gpu_time import time_of_a_step
from d2flops.passes.memory.memory_pass import MemoryPass
from d2flops.passes.pipeline import run_pass
from d2flops.planning.plan import Plan, planned
from d2flops.recording.capacity.matchers.replay import Matches
from d2flops.results import notes
from d2flops.results.cost_data import ReportData
from d2flops.results.fit_data import Need, Origin, StepSetup
from d2flops.results.gpu_data import GpuTime
from d2flops.settings import Model, Settings
from d2flops.torch_utils.call import Call, batch_size_of
from d2flops.torch_utils.precision import precision_of

# Each trial of the bound matches the objects again, which is slow for a crowd.
_OBJECTS_IN_A_TRIAL = 3
# They suit a count of MACs, or `StepSetup` says the same.
_NOT_FOR_FIT = (
    notes.FullForeground,
    notes.BlankImages,
    notes.MadeUpGroundTruth,
    notes.WholeBatches,
)


@contextmanager
def planned_for_fit(model: Model, settings: Settings) -> Iterator[Plan]:
    """Build the model for training. Only data that the user names is read, never a config's own."""
    for_planning = replace(settings, mode="capacity", training=True, workers=1)
    if not (settings.data or settings.shape or settings.images or model.loader):
        for_planning = replace(for_planning, data=synthetic.NAME)
    with planned([model], for_planning) as (plan,):
        yield plan.with_settings(data=settings.data)


class Steps:
    """Runs the memory pass once for each batch size. A subclass makes the batches."""

    def __init__(self, plan: Plan) -> None:
        self.recipe, self.asked = plan.subject.recipe(), plan.settings
        precision, self._precision_origin = self.choose("precision", "fp32")
        self._optimizer, self._optimizer_origin = self.choose("optimizer", "adam")
        self.plan = replace(plan, as_on_a_gpu=True).with_settings(precision=precision)
        self._is_vouched_for = plan.subject.capacity_is_a_bound
        self._has_targets = plan.subject.takes_targets or plan.has_own_pipeline
        self._counted: dict[int, ReportData] = {}

    def choose(self, name: str, assumed: Any) -> tuple[Any, Origin]:
        """A setting as the user gave it, or else as the model is trained, or else `assumed`."""
        if name in self.asked.given:
            return getattr(self.asked, name), Origin.USER
        as_trained = getattr(self.recipe, name)
        return (as_trained, Origin.RECIPE) if as_trained else (assumed, Origin.ASSUMED)

    def changed(self, **changes: Any) -> "Steps":
        """The same batches with other fields of the plan, which leave the matches as they are."""
        other = copy.copy(self)
        other.plan, other._counted = replace(self.plan, **changes), {}
        return other

    def _worst_step(self, size: int) -> tuple[Plan, Matches | None]:
        """The plan of the batch that needs the most, and its matches if they are known."""
        raise NotImplementedError

    def _count(self, size: int) -> ReportData:
        plan, matches = self._worst_step(size)
        return run_pass(MemoryPass(plan, f"A batch of {size}", matches))

    def gpu_time(self, size: int) -> GpuTime:
        gradients = self.need(size).split["gradients"]
        plan, matches = self._worst_step(size)
        return time_of_a_step(plan, size, matches, self._optimizer, gradients)

    @cached_property
    def _checks(self) -> ForwardChecks:
        raise NotImplementedError

    def need(self, size: int) -> Need:
        if size not in self._counted:
            self._counted[size] = self._count(size)
        return self._need_of(self._counted[size])

    def _need_of(self, data: ReportData) -> Need:
        averages = self.recipe.keeps_an_average
        return need_of(data, self._optimizer, self.asked.ddp, averages, self._has_targets)

    def trainable(self, size: int) -> int:
        """The batch size itself, or 2 for a single image that batch norm cannot train on."""
        try:
            self.need(size)
        except SingleImageError:
            if size > 1:
                raise
            return 2
        return size

    def notes_on(self, size: int) -> list[notes.Note]:
        """All that qualifies the need at a size that has been counted."""
        data, plan = self._counted[size], self.plan
        found = [*cost_notes.input_notes(plan), *cost_notes.figure_notes(data, plan.subject)]
        if data.uncounted:
            found.append(notes.UnseenMemory(list(data.uncounted)))
        if data.depends_on_values and not self._is_vouched_for:
            found += self._checks.notes
        found += [note for counted in self._counted.values() for note in counted.notes]
        distinct = (note for at, note in enumerate(found) if note not in found[:at])
        return [note for note in distinct if not isinstance(note, _NOT_FOR_FIT)]

    def setup(self, size: int) -> StepSetup:
        return StepSetup(
            precision=precision_of(self.plan.subject.model, self.plan.settings.precision),
            precision_origin=self._precision_origin,
            optimizer=self._optimizer,
            optimizer_origin=self._optimizer_origin,
        )


class LoaderSteps(Steps):
    """The step that needs the most memory, of those on the first batches of a project's loader."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._calls = first_batches(plan)
        self.batch_size = max(batch_size_of(call) or 1 for call in self._calls)

    def _plan_of(self, call: Call) -> Plan:
        return replace(self.plan, dataset=replace(self.plan.dataset, loader=[call]))

    def _count(self, size: int) -> ReportData:
        """Every batch is counted, as a small one with many objects may need the most."""
        counts = {
            call: run_pass(MemoryPass(self._plan_of(call), f"Batch {number} of the loader"))
            for number, call in enumerate(self._calls, 1)
        }
        self._worst = max(counts, key=lambda call: self._need_of(counts[call]).peak)
        return counts[self._worst]

    def _worst_step(self, size: int) -> tuple[Plan, Matches | None]:
        return self._plan_of(self._worst), None

    @cached_property
    def _checks(self) -> ForwardChecks:
        return check_forward(self._plan_of(self._worst))

    def setup(self, size: int) -> StepSetup:
        size_of_worst, count = image_size(self._worst), len(self._calls)
        return replace(super().setup(size), size=size_of_worst, loader_batches=count)


class ImageSteps(Steps):
    """The steps on the worst batches that the data's images, or made-up ones, can make."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._batches = worst_batches(self.plan, self.recipe)

    @cached_property
    def _checks(self) -> ForwardChecks:
        batches, plan = self._batches, self.plan
        objects = batches.objects_to_probe() if self._has_targets else []
        with_objects = partial(batches.plan_to_probe, plan)
        return check_forward(with_objects(_OBJECTS_IN_A_TRIAL, copies=2), objects, with_objects)

    def _worst_step(self, size: int) -> tuple[Plan, Matches | None]:
        may_match = self._has_targets and not self._is_vouched_for
        matches = self._checks.matches(self._batches.objects_in(size)) if may_match else Matches()
        return self._batches.plan_for(self.plan, size), matches

    def notes_on(self, size: int) -> list[notes.Note]:
        plan = self._batches.plan_for(self.plan, size)
        found = [*super().notes_on(size), *cost_notes.shape_notes(self._counted[size], plan)]
        if self.recipe.unread_keys and self._batches.size_origin in (Origin.RECIPE, Origin.ASSUMED):
            found.append(notes.UnreadSizeKeys(self.recipe.unread_keys))
        return found

    def setup(self, size: int) -> StepSetup:
        batches = self._batches
        images = [] if batches.is_made_up else batches.images[:size]
        return replace(
            super().setup(size),
            size=batches.size_for(size) if self.plan.uses_images else None,
            size_origin=batches.size_origin,
            is_padded=batches.size_for(size) != batches.size,
            takes_targets=self._has_targets,
            crowded_images=[(one.name, len(one.objects())) for one in images if one.objects],
            images_in_one=batches.images_in_one,
        )
