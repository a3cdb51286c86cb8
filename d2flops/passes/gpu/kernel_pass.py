"""`KernelPass`: listing the kernels and waits of a few samples that stand for all the others."""

import math
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from d2flops.data.dataset import UnreadableImage
from d2flops.families.inputs import pixel_arguments
from d2flops.families.registry import isolated_libraries
from d2flops.gpus.kernels import Launches
from d2flops.guard.model_guard import ModelGuard
from d2flops.passes.gpu.tracker import KernelTracker
from d2flops.passes.memory.memory_pass import recorded_with_matches
from d2flops.passes.pipeline import Pass, run_optional_pass, run_pass
from d2flops.planning.plan import Plan
from d2flops.planning.samples import Sample, inputs_for, samples_of
from d2flops.recording.capacity.bound.recorder import BoundedRecorder
from d2flops.recording.capacity.matchers.replay import Matches
from d2flops.recording.events import Event, FilledCache
from d2flops.recording.recorder import Recorder
from d2flops.recording.taint.table import StorageTable
from d2flops.torch_utils.call import Call

_MOST_SAMPLES = 5
# A real run is slow, so measured mode repeats no more than one in this many.
_ONE_MEASURED_IN = 3


def launches_of(plan: Plan, matches: Matches | None = None) -> list[Launches]:
    """The kernels and waits of each sample that was chosen. `matches` are as in `MemoryPass`."""
    if plan.device.type == "cpu":
        with suppress(Exception):  # the branch that a model has for CUDA may need the real thing
            if runs := run_optional_pass(KernelPass(plan, matches, claims_cuda=True)):
                return runs
    return run_pass(KernelPass(plan, matches, claims_cuda=False))


class KernelPass(Pass[list[Launches]]):
    """Runs the model with a GPU's kernels and types, and with none of its family's shortcuts."""

    title = "Listing kernels"

    def __init__(self, plan: Plan, matches: Matches | None, claims_cuda: bool) -> None:
        super().__init__(replace(plan, purpose="memory", as_on_a_gpu=plan.mode == "capacity"))
        self._tracker_class = partial(KernelTracker, on_gpu=StorageTable(), claims_cuda=claims_cuda)
        self._matches = Matches() if plan.subject.capacity_is_a_bound else matches
        self.totals: list[Launches] = []

    def jobs(self) -> Iterable[Sample]:
        """Samples from the smallest to the largest, at even steps. A sequence needs every one."""
        samples, plan = list(samples_of(self.plan)), self.plan
        if plan.settings.sequence:
            return samples
        most = len(samples) // _ONE_MEASURED_IN if plan.mode == "measured" else len(samples)
        count = min(max(most, 1), _MOST_SAMPLES)
        in_order = sorted(samples, key=self._size_of) if count < len(samples) else samples
        return [in_order[len(samples) * (2 * n + 1) // (2 * count)] for n in range(count)]

    def _size_of(self, sample: Sample) -> int:
        """Its pixels, once resized. The family cannot tell for a mapper or a fixed shape."""
        plan = self.plan
        if plan.has_own_pipeline or plan.settings.shape:
            return 0
        with suppress(UnreadableImage):
            sizes = (plan.dataset.images[position].size() for position in sample.positions)
            return max(math.prod(plan.subject.input_size(size)) for size in sizes)
        return 0

    def start(self, guards: list[ModelGuard], stack: ExitStack) -> None:
        (guard,), plan = guards, self.plan
        self._recorder = Recorder(
            guard,
            plan.settings.training,
            plan.subject.anatomy,
            isolated_libraries,
            tracker_class=self._tracker_class,
        )
        self._guard = guard
        self._recorder.pixels.stated = pixel_arguments(plan.inputs)
        self._at_capacity = BoundedRecorder(self._recorder, guard, needs_trials=False)
        stack.callback(self._at_capacity.evict_unknowns)

    def run(self, job: Sample) -> list[Launches]:
        with self.plan.explaining(lambda: job.name(self.plan)):
            call, _ = inputs_for(self.plan, job)
            if call is None:
                return []
            events = self._record(call)
            if FilledCache() in events:
                with self._guard.keeping_state():  # only a first call does that work
                    self._record(call)
                    self._guard.model.zero_grad()
                    events = self._record(call)
        return [event for event in events if type(event) is Launches]

    def _record(self, call: Call) -> list[Event]:
        if self.plan.mode == "measured":
            return self._recorder.record(call)
        training = self.plan.settings.training
        return recorded_with_matches(self._at_capacity, call, training, self._matches).events

    def add(self, found: list[Launches]) -> None:
        self.totals += found

    def finish(self, totals: list[list[Launches]], partial: bool) -> list[Launches]:
        return [launches for of_a_rank in totals for launches in of_a_rank]
