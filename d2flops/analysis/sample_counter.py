"""Counting many samples on one borrowed model."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import nn

from d2flops.analysis.figures import Figures, figures_of
from d2flops.analysis.structure import Structure
from d2flops.analysis.totals import Totals
from d2flops.anatomy import Anatomy
from d2flops.recording.capacity.bounded_recorder import BoundedRecorder
from d2flops.recording.capacity.signature import signature_of
from d2flops.recording.recorder import Recorder
from d2flops.results.cost_data import ReportData
from d2flops.runtime.call import Call
from d2flops.runtime.guard import Isolation

_MOST_REMEMBERED = 256


class Counted(NamedTuple):
    """One sample's result."""

    figures: Figures
    #: Another sample of the same shapes must give the same figures.
    is_repeatable: bool


class SampleCounter:
    """Turns samples into figures. Make it inside `borrowed`, which undoes its changes."""

    def __init__(
        self, model: nn.Module, mode: str, training: bool, anatomy: Anatomy, libraries: Isolation
    ) -> None:
        self._mode, self._training = mode, training
        self._structure = Structure(model, anatomy)
        self._recorder = Recorder(
            model, training, anatomy, libraries, after_run=self._structure.count_parameters
        )
        self.generators = self._recorder.generators()
        self._at_capacity = None
        if mode == "capacity":
            self._at_capacity = BoundedRecorder(self._recorder, self.generators, True)
        self._by_signature: dict[Hashable, Counted] = {}

    def count(self, call: Call) -> Counted:
        if self._at_capacity is None:
            return Counted(figures_of(self._recorder.record(call), self._structure), False)
        signature = signature_of(call, self._recorder.pixels)
        if signature in self._by_signature:
            return self._by_signature[signature]
        entries, is_repeatable = self._at_capacity.record(call)
        counted = Counted(figures_of(entries, self._structure), is_repeatable)
        if signature is not None and counted.is_repeatable:
            if len(self._by_signature) >= _MOST_REMEMBERED:
                del self._by_signature[next(iter(self._by_signature))]
            self._by_signature[signature] = counted
        return counted

    def report(self, totals: Totals) -> ReportData:
        data = totals.to_data(self._structure, self._mode, self._training)
        if self._at_capacity is not None:
            data.notes += self._at_capacity.finish()
        return data
