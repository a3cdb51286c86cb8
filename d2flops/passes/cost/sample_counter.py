"""Counting many samples on one borrowed model."""

from collections import Counter
from collections.abc import Hashable, Iterable

from d2flops.anatomy import Anatomy
from d2flops.guard.model_guard import Isolation, ModelGuard
from d2flops.passes.cost.figures import Samples, figures_of
from d2flops.passes.cost.structure import Structure
from d2flops.passes.cost.totals import Totals
from d2flops.recording.capacity.bound.recorder import BoundedRecorder, Recording
from d2flops.recording.capacity.signature import signature_of
from d2flops.recording.events import Event
from d2flops.recording.recorder import Recorder
from d2flops.recording.tracker import OpTracker
from d2flops.results.cost_data import ReportData
from d2flops.torch_utils.call import Call

_MOST_REMEMBERED = 256


class SampleCounter:
    """Turns samples into figures."""

    def __init__(
        self,
        guard: ModelGuard,
        mode: str,
        training: bool,
        anatomy: Anatomy,
        libraries: Isolation,
        needs_trials: bool,
        tracker_class: type[OpTracker] = OpTracker,
    ) -> None:
        self._mode, self._training = mode, training
        self._structure = Structure(guard.model, anatomy)
        self._recorder = Recorder(
            guard,
            training,
            anatomy,
            libraries,
            after_run=self._structure.count_parameters,
            tracker_class=tracker_class,
        )
        self._recorder.lists_outputs = True
        self.generators = guard.generators
        self._at_capacity = None
        if mode == "capacity":
            self._at_capacity = BoundedRecorder(self._recorder, guard, needs_trials)
        self._by_signature: dict[Hashable, Recording] = {}

    def record(self, call: Call) -> Recording:
        recording = self._recording_of(call)
        self._recorder.lists_outputs = False  # a report has the first sample's alone
        return recording

    def _recording_of(self, call: Call) -> Recording:
        if self._at_capacity is None:
            return Recording(self._recorder.record(call), is_repeatable=False)
        signature = signature_of(call, self._recorder.pixels)
        if signature in self._by_signature:
            return self._by_signature[signature]
        recording = self._at_capacity.record(call)
        if signature is not None and recording.is_repeatable:
            if len(self._by_signature) >= _MOST_REMEMBERED:
                del self._by_signature[next(iter(self._by_signature))]
            self._by_signature[signature] = recording
        return recording

    def one_sample(self, recording: Recording) -> Samples:
        return Samples(figures_of(recording.events, self._structure))

    def like_samples(self, first: Recording, own_events: list[tuple[Event, ...]]) -> Samples | None:
        """Samples whose runs differ only in their `own_events`, from the first one's recording.

        None if the recording does not bear that out, and each must be run.
        """
        common = _without(first.events, own_events[0]) if first.is_repeatable else None
        if common is None:
            return None
        variants = [(figures_of(own, self._structure), n) for own, n in Counter(own_events).items()]
        return Samples(figures_of(common, self._structure), variants)

    def report(self, totals: Totals) -> ReportData:
        data = totals.to_data(self._structure, self._mode, self._training)
        if self._at_capacity is not None:
            data.notes += self._at_capacity.finish()
        return data


def _without(events: list[Event], unwanted: Iterable[Event]) -> list[Event] | None:
    """None if one of the unwanted is not there."""
    rest = events.copy()
    for event in unwanted:
        if event not in rest:
            return None
        rest.remove(event)
    return rest
