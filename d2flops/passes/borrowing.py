"""Setting a subject up for the counting core, and leaving it as it was found."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from d2flops.data.dataset import Size
from d2flops.families.registry import isolated_libraries
from d2flops.families.subject import Subject
from d2flops.guard.model_guard import borrowed
from d2flops.passes.cost.sample_counter import SampleCounter
from d2flops.passes.latency.stopwatch import Stopwatch
from d2flops.passes.memory.tracker import MemoryRun, SparingMemoryRun
from d2flops.passes.unused.probe import Probe
from d2flops.recording.tracker import Run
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
    anatomy, kind_of_run = subject.anatomy, Run
    if tracks_memory:
        kind_of_run = SparingMemoryRun if subject.capacity_is_a_bound else MemoryRun
    with borrowed(subject.runnable, training) as loan:
        # The steps that a family skips at capacity are free, but they do take memory.
        subject.adjust("measured" if tracks_memory else mode, shape)
        autocast_forward(subject.model, precision)
        yield SampleCounter(
            loan, mode, training, anatomy, isolated_libraries, needs_trials, kind_of_run
        )


@contextmanager
def stopwatch_for(
    subject: Subject, training: bool, shape: Size | None = None, precision: str = "fp32"
) -> Iterator[Stopwatch]:
    with borrowed(subject.runnable, training, is_eager=False) as loan:
        subject.adjust("measured", shape)
        autocast_forward(subject.model, precision)
        with loan.undisturbed(isolated_libraries):
            yield Stopwatch(loan, training)


@contextmanager
def probe_for(
    subject: Subject, loss: Callable[[Any], Any] | None, shape: Size | None = None
) -> Iterator[Probe]:
    with borrowed(subject.runnable, training=True) as loan:
        subject.adjust("measured", shape)
        yield Probe(loan, loss, isolated_libraries)
