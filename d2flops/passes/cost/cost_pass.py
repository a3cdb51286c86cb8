"""`CostPass`: recording the model on each sample, and adding the recorded operators up."""

from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

from d2flops.families.inputs import pixel_arguments
from d2flops.families.registry import isolated_libraries
from d2flops.guard.model_guard import ModelGuard
from d2flops.passes.cost.figures import GroupFigures, figures_of
from d2flops.passes.cost.grouping import Group, groups_of, smallest_and_largest
from d2flops.passes.cost.sequence import sequence_cost
from d2flops.passes.cost.structure import Structure
from d2flops.passes.cost.totals import Totals
from d2flops.passes.pipeline import Pass
from d2flops.planning.plan import Plan
from d2flops.planning.samples import inputs_for
from d2flops.recording.capacity.bound.recorder import BoundedRecorder, Recording
from d2flops.recording.recorder import Recorder
from d2flops.recording.tracker import OpTracker
from d2flops.results.cost_data import ReportData
from d2flops.results.notes import ChannelsAsFrames, WholeBatches
from d2flops.torch_utils.call import Call, batch_size_of
from d2flops.torch_utils.precision import precision_of

_MOST_REMEMBERED = 256


class Counted(NamedTuple):
    """What one group of samples cost."""

    figures: list[GroupFigures]
    skipped_images: int
    #: The images in a loader's sample, where its inputs show that.
    batch_size: int | None


class CostPass(Pass[ReportData]):
    """Counts MACs, activations and parameters. A job is a group of samples that cost the same.

    At capacity, `checks_the_bound` has trials test that no other values would cost more. Among
    a dataset's images they are for the smallest, the largest and any that takes a new path.
    """

    tracker_class = OpTracker

    def __init__(self, plan: Plan, title: str = "Counting", checks_the_bound: bool = True) -> None:
        super().__init__(plan)
        self.title, self.totals, self._anatomy = title, Totals(), plan.subject.anatomy
        # Asked now: once the model is set up for recording, it no longer looks stock to its family.
        is_unchecked = plan.mode == "capacity" and checks_the_bound
        self._needs_trials = is_unchecked and not plan.subject.capacity_is_a_bound
        self._by_signature: dict[Hashable, Recording] = {}
        self._extremes: set[int] = set()
        self._macs_of_frames: list[int] = []

    def jobs(self) -> Iterable[Group]:
        groups = groups_of(self.plan)
        if self._needs_trials and isinstance(groups, list):
            self._extremes = smallest_and_largest(self.plan, groups)
        return groups

    def size(self, job: Group) -> int:
        return len(job.samples)

    def start(self, guards: list[ModelGuard], stack: ExitStack) -> None:
        (guard,) = guards
        self._structure = Structure(guard.model, self._anatomy)
        self._recorder = Recorder(
            guard,
            self.plan.settings.training,
            self._anatomy,
            isolated_libraries,
            after_run=self._structure.count_parameters,
            tracker_class=self.tracker_class,
        )
        self._recorder.lists_outputs = True
        self._recorder.pixels.stated = pixel_arguments(self.plan.inputs)
        self._at_capacity = None
        if self.plan.mode == "capacity":
            self._at_capacity = BoundedRecorder(self._recorder, guard, self._needs_trials)
            stack.callback(self._at_capacity.evict_unknowns)  # a sequence leaves that to its end

    def run(self, job: Group) -> Counted:
        plan, first, figures, skipped = self.plan, job.samples[0], [], 0
        with plan.explaining(lambda: sample.name(plan)):
            for sample in job.samples:
                call, unreadable = inputs_for(plan, sample)
                skipped += unreadable
                if call is None:
                    continue
                recording = self._record(
                    call, not sample.positions or sample.number in self._extremes
                )
                self._recorder.lists_outputs = False  # a report has the first sample's alone
                # Nothing is known of what a mapper does, so each of its samples is run.
                may_stand_for_all = sample is first and plan.mapper is None
                if may_stand_for_all and (whole := self._shared(recording, job)):
                    figures = [whole]
                    break
                figures.append(GroupFigures(figures_of(recording.events, self._structure)))
        return Counted(figures, skipped, batch_size_of(first.call) if first.call else None)

    def _record(self, call: Call, repeats_trials: bool) -> Recording:
        """Record one run. At capacity, inputs of the same shapes as earlier ones need none."""
        if self._at_capacity is None:
            return Recording(self._recorder.record(call), is_repeatable=False)
        signature = self._recorder.pixels.signature_of(call)
        if signature in self._by_signature:
            return self._by_signature[signature]
        self._at_capacity.repeats_trials = repeats_trials
        recording = self.record_at_capacity(self._at_capacity, call)
        if signature is not None and recording.is_repeatable and not self.plan.settings.sequence:
            if len(self._by_signature) >= _MOST_REMEMBERED:
                del self._by_signature[next(iter(self._by_signature))]
            self._by_signature[signature] = recording
        return recording

    def record_at_capacity(self, recorder: BoundedRecorder, call: Call) -> Recording:
        return recorder.record(call)

    def _shared(self, first: Recording, group: Group) -> GroupFigures | None:
        """The whole group's figures, from its first sample's recording.

        None if that cannot stand for the others: the model drew random numbers, or the run lacks an
        event that the family expected.
        """
        if not first.is_repeatable:
            return None
        common = first.events.copy()
        for event in group.own_events[0]:
            if event not in common:
                return None
            common.remove(event)
        variants = Counter(group.own_events).items()
        own = [(figures_of(events, self._structure), times) for events, times in variants]
        return GroupFigures(figures_of(common, self._structure), own)

    def add(self, found: Counted) -> None:
        for figures in found.figures:
            self.totals.add(figures)
            if self.plan.settings.sequence:
                self._macs_of_frames += [macs for macs, _ in figures.values(("module", "", "macs"))]
        self.totals.skipped_images += found.skipped_images
        self.totals.batch_sizes.add(found.batch_size)

    def finish(self, totals: list[Totals], partial: bool) -> ReportData:
        plan, (whole, *others) = self.plan, totals
        for other in others:
            whole.merge(other)
        data = whole.to_data(self._structure, plan.mode, plan.settings.training)
        data.partial = partial
        data.sequence = sequence_cost(self._macs_of_frames) if self._macs_of_frames else None
        if plan.has_own_pipeline or plan.model.inputs:  # the user has said what the model takes
            data.notes = [note for note in data.notes if not isinstance(note, ChannelsAsFrames)]
        data.precision = precision_of(plan.subject.model, plan.settings.precision)
        if self._at_capacity is not None:
            data.notes += self._at_capacity.finish()
        if plan.dataset.loader is None:
            images = (spec for spec in plan.inputs if spec.holds_pixels or not plan.uses_images)
            in_one_call = next((int(spec.shape[0]) for spec in images), 1)
            data.batch_size = plan.settings.batch_size * in_one_call
        elif plan.has_own_inputs:
            data.batch_size = whole.batch_sizes.pop() if len(whole.batch_sizes) == 1 else None
        elif any(size and size > 1 for size in whole.batch_sizes):
            data.notes.append(WholeBatches())  # a figure for 16 images must not pass for one's
        return data
