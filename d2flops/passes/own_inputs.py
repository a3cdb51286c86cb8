"""`analyze` and `analyze_dataset`: counting a model that the user built, on their own inputs."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import nn

from d2flops.errors import InputError
from d2flops.families.family import BuildOptions
from d2flops.families.registry import adopt
from d2flops.families.subject import Subject
from d2flops.guard.randomness import same_randomness_after
from d2flops.passes.borrowing import counter_for, stopwatch_for
from d2flops.passes.cost.totals import Totals
from d2flops.passes.cost_report import annotate, note_unreal_latency
from d2flops.passes.latency.timing import Timing, may_do_less, time_in_turn
from d2flops.passes.progress import progress
from d2flops.planning.parts import choose_parts
from d2flops.reports import DatasetReport, Report
from d2flops.results.cost_data import ReportData
from d2flops.settings import Mode, Parts, check_mode, check_num_inputs, check_switch
from d2flops.torch_utils.call import Call, as_call, batch_size_of, require_module
from d2flops.torch_utils.precision import precision_of


def analyze(
    model: nn.Module,
    inputs: Any,
    *,
    mode: Mode = "measured",
    training: bool = False,
    parts: Parts | None = None,
    memory: bool = False,
    latency: bool = False,
) -> Report:
    """Count one call of `model`, which is left as it was found.

    `inputs`: a plain tuple is the argument list, `Call(*args, **kwargs)` adds keywords, and
    anything else is the only argument. `mode="measured"` runs the model for real;
    `mode="capacity"` does no arithmetic and lets every filter keep all that the model allows.
    Counting is in eval mode without gradients; `training=True` counts forward plus backward.
    `parts` puts modules in a part, as in {"neck": ["fusion"]}. `memory=True` also finds the peak
    of live tensor bytes, and `latency=True` also times the real model.
    """
    return Report(count_inputs(model, [inputs], mode, training, parts, memory, latency))


def analyze_dataset(
    model: nn.Module,
    samples: Iterable[Any],
    *,
    num_inputs: int | None = 100,
    mode: Mode = "measured",
    training: bool = False,
    parts: Parts | None = None,
    memory: bool = False,
    latency: bool = False,
) -> DatasetReport:
    """Count the first `num_inputs` of `samples`, or all of them for None, one at a time.

    Each sample is what `analyze` takes as `inputs`, so a detectron2 test loader will do.
    """
    check_num_inputs(num_inputs)
    require_stream(samples, "samples")
    expected = min(filter(None, (num_inputs, _length(samples))), default=None)
    with progress("Counting", expected) as advance:
        first = _first(samples, num_inputs, advance)
        data = count_inputs(model, first, mode, training, parts, memory, latency)
    if not data.num_samples:
        raise InputError("The dataset is empty. Pass at least one sample.")
    return DatasetReport(data)


def _first(samples: Any, limit: int | None, advance: Callable[[int], None]) -> Iterator[Any]:
    """A generator, so that a loader starts, and draws its seed, only once the model is borrowed."""
    for sample in islice(samples, limit):
        yield sample
        advance(1)


def count_inputs(
    model: nn.Module,
    samples: Iterable[Any],
    mode: Mode,
    training: bool,
    parts: Parts | None = None,
    memory: bool = False,
    latency: bool = False,
) -> ReportData:
    check_mode(mode)
    check_switch("memory", memory)
    check_switch("latency", latency)
    require_module(model)
    subject = adopt(model, BuildOptions(training=training, has_own_inputs=True))
    choose_parts([subject], parts)
    calls: Iterable[Call] = (subject.own_call(as_call(sample)) for sample in samples)
    if memory or latency:
        with same_randomness_after():  # each pass must see the same samples
            calls = list(calls)
    data = _one_pass(subject, calls, mode, training)
    if memory:
        tracked = _one_pass(subject, calls, mode, training, tracks_memory=True)
        data.memory = tracked.memory
        data.notes += [note for note in tracked.notes if note not in data.notes]
    annotate(data, subject)
    if latency and data.num_samples:
        _add_latency(data, subject, list(calls))
    return data


def _one_pass(
    subject: Subject, calls: Iterable[Call], mode: Mode, training: bool, tracks_memory: bool = False
) -> ReportData:
    totals, batch_sizes = Totals(), set()
    with counter_for(
        subject, mode, training, checks_the_bound=not tracks_memory, tracks_memory=tracks_memory
    ) as counter:
        for call in calls:
            totals.add(counter.one_sample(counter.record(call)))
            batch_sizes.add(batch_size_of(call))
        data = counter.report(totals)
    data.batch_size = batch_sizes.pop() if len(batch_sizes) == 1 else None
    data.precision = precision_of(subject.model)
    return data


def _add_latency(data: ReportData, subject: Subject, calls: list[Call]) -> None:
    timed = _one_pass(subject, calls, "measured", data.training) if may_do_less(data) else data
    with stopwatch_for(subject, data.training) as stopwatch:
        timing = Timing(stopwatch, calls.copy)
        time_in_turn([timing], len(calls), lambda _: None)
        data.latency = timing.summary(timed.total["macs"].mean, data.batch_size)
    note_unreal_latency(data, subject, has_real_images=True)


def require_stream(items: Any, name: str) -> None:
    iterable = isinstance(items, Iterable) or hasattr(items, "__getitem__")
    if not iterable or isinstance(items, str | bytes | Mapping):
        raise InputError(
            f"`{name}` must be a list, data loader or generator of the model's inputs, "
            f"not {type(items).__name__}. Put a single one in a list."
        )


def _length(samples: Any) -> int:
    try:
        return operator.length_hint(samples)
    except NotImplementedError:
        return 0
