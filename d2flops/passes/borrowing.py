"""Setting a subject up for the counting core, and leaving it as it was found."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from d2flops.data.dataset import Size
from d2flops.families.registry import isolated_libraries
from d2flops.families.subject import Subject
from d2flops.guard.model_guard import guarded
from d2flops.passes.cost.sample_counter import SampleCounter
from d2flops.passes.latency.stopwatch import Stopwatch
from d2flops.passes.memory.tracker import MemoryTracker, SparingMemoryTracker
from d2flops.passes.unused.probe import Probe
from d2flops.recording.tracker import OpTracker
from d2flops.torch_utils.precision import autocast_forward


@contextmanager
def counter_for(
    subject: Subject,
    mode: str,
    training: bool,
    shape: Size | None = None,
    checks_the_bound: bool = True,
    precision: str = "fp32",
    tracks_memory: bool = False,
) -> Iterator[SampleCounter]:
    # Asked first: once the model is set up for recording, it no longer looks stock to its family.
    needs_trials = mode == "capacity" and checks_the_bound and not subject.capacity_is_a_bound
    anatomy, tracker_class = subject.anatomy, OpTracker
    if tracks_memory:
        tracker_class = SparingMemoryTracker if subject.capacity_is_a_bound else MemoryTracker
    with guarded(subject.runnable, training) as guard:
        # The steps that a family skips at capacity are free, but they do take memory.
        subject.adjust("measured" if tracks_memory else mode, shape)
        autocast_forward(subject.model, precision)
        yield SampleCounter(
            guard, mode, training, anatomy, isolated_libraries, needs_trials, tracker_class
        )


@contextmanager
def stopwatch_for(
    subject: Subject, training: bool, shape: Size | None = None, precision: str = "fp32"
) -> Iterator[Stopwatch]:
    with guarded(subject.runnable, training, is_eager=False) as guard:
        subject.adjust("measured", shape)
        autocast_forward(subject.model, precision)
        with guard.undisturbed(isolated_libraries):
            yield Stopwatch(guard, training)


@contextmanager
def probe_for(
    subject: Subject, loss: Callable[[Any], Any] | None, shape: Size | None = None
) -> Iterator[Probe]:
    with guarded(subject.runnable, training=True) as guard:
        subject.adjust("measured", shape)
        yield Probe(guard, loss, isolated_libraries)
