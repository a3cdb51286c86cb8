"""Counting many samples on one borrowed model."""

import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from torch import nn

import d2flops
from d2flops.analysis.structure import Structure
from d2flops.analysis.totals import Totals
from d2flops.errors import InputError
from d2flops.recording.capacity.bounded_recorder import BoundedRecorder
from d2flops.recording.entries import Entry
from d2flops.recording.recorder import Recorder
from d2flops.results.cost_data import ReportData
from d2flops.runtime.call import Call
from d2flops.runtime.guard import borrowed, randomness
from d2flops.runtime.interrupts import uninterrupted

_MOST_REMEMBERED_RUNS = 256


class SampleCounter:
    def __init__(self, model: nn.Module, mode: str, training: bool) -> None:
        self._mode, self._training = mode, training
        self._structure = Structure(model)
        recorder = Recorder(
            model, training, self._structure.anatomy, self._structure.count_parameters
        )
        self._recorder = BoundedRecorder(recorder) if mode == "capacity" else recorder
        self._totals = Totals()
        self.unknown_branches = getattr(self._recorder, "unknown_branches", [])
        # At capacity many samples give the same run, which is added up once, at the end.
        self._runs: dict[tuple[Entry, ...], int] = {}
        self._run_of: dict[Hashable, int] = {}
        self._times: Counter[int] = Counter()

    def add(self, call: Call, times: int = 1) -> None:
        """Count a sample, or `times` samples like it."""
        recorder = self._recorder
        if not isinstance(recorder, BoundedRecorder):
            entries = recorder.record(call)
            with uninterrupted():
                self._totals.add(entries, self._structure, times)
            return
        signature = recorder.signature(call)
        number = self._run_of.get(signature)
        if number is None:
            drawn = randomness()
            run = tuple(recorder.record(call))
            if len(self._runs) >= _MOST_REMEMBERED_RUNS:
                self._add_up_runs()
            number = self._runs.setdefault(run, len(self._runs))
            if signature is not None and randomness() == drawn:  # else it may differ next time
                self._run_of[signature] = number
        self._times[number] += times

    def _add_up_runs(self) -> None:
        with uninterrupted():
            for run, number in self._runs.items():
                if self._times[number]:
                    self._totals.add(run, self._structure, self._times[number])
            for memory in (self._runs, self._run_of, self._times):
                memory.clear()

    def totals(self) -> Totals:
        """The samples finished so far."""
        self._add_up_runs()
        return self._totals

    def report(self, totals: Totals | None = None) -> ReportData:
        data = (totals or self.totals()).to_data(self._structure, self._mode, self._training)
        data.unknown_branches = list(self.unknown_branches)
        if isinstance(self._recorder, BoundedRecorder):
            data.notes = self._recorder.finish()
        if self._mode == "capacity" and self._training and data.boxes:
            data.notes.append(
                "At capacity every sampled proposal counts as foreground, which overstates mask "
                "and keypoint heads. Measured mode gives the cost of a real step."
            )
        if self._training and (idle := _without_gradients(data)):
            data.notes.append(
                f"{idle[0]}{f' and {len(idle) - 1} more' * (len(idle) > 1)} ran, but the loss that "
                "the model returned does not depend on it, so no backward pass is counted there."
            )
        data.versions = {"d2flops": d2flops.__version__} | {
            name: str(getattr(sys.modules[name], "__version__", "unknown"))
            for name in ("torch", "torchvision", "detectron2", "timm", "transformers")
            if name in sys.modules
        }
        return data


def _without_gradients(data: ReportData) -> list[str]:
    """The outermost trainable modules that did work in the forward pass only."""
    idle = {
        name: None
        for name, row in data.modules.items()
        if name
        and row.trainable_parameters == row.parameters > 0
        and row["forward_macs"].max
        and not row["backward_macs"].max
    }
    return [name for name in idle if name.rpartition(".")[0] not in idle]


@contextmanager
def counting(model: nn.Module, mode: str, training: bool) -> Iterator[SampleCounter]:
    if mode not in ("measured", "capacity"):
        raise InputError(f"Unknown mode {mode!r}. Use 'measured' or 'capacity'.")
    with borrowed(model, training):
        yield SampleCounter(model, mode, training)
