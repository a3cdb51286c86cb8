"""Timing models in turn on the same samples, and summing the times up."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

from d2flops.passes.latency.stopwatch import Stopwatch
from d2flops.results.cost_data import LatencyData, ReportData
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.devices import device_name
from d2flops.torch_utils.objects import tensors_in

_WARM_UP_RUNS = 2
# Few samples, or quick ones, are repeated until there are this many runs and this much time.
_LEAST_RUNS = 10
_LEAST_SECONDS = 1.0
_MOST_RUNS = 1000
_RUNS_BY_MODULE = 5


@dataclass
class Timing:
    """One model's timed runs."""

    stopwatch: Stopwatch
    #: Makes its samples afresh, and outside the timing.
    samples: Callable[[], Iterable[Call]]
    #: Entered around whatever runs the model, to explain its failures.
    explaining: Callable[[], AbstractContextManager[Any]] = nullcontext
    #: The seconds of each run, by the size of its images.
    _seconds: defaultdict[Hashable, list[float]] = field(default_factory=lambda: defaultdict(list))

    def warm_up(self, call: Call) -> float | None:
        """The seconds of the last run. None if this size is warm already."""
        if self._seconds[_size_of(call)]:
            return None
        with self.explaining():
            return [self.stopwatch.seconds(call) for _ in range(_WARM_UP_RUNS)][-1]

    def run(self, call: Call) -> None:
        with self.explaining():
            self._seconds[_size_of(call)].append(self.stopwatch.seconds(call))

    def summary(self, macs: float, batch_size: int | None) -> LatencyData:
        """Ends with the pass that times each module. `macs` is the mean of the timed samples."""
        seconds = [time for times in self._seconds.values() for time in times]
        median, allocator_peak = statistics.median(seconds), self.stopwatch.allocator_peak
        modules, backward = self._by_module()
        return LatencyData(
            median_ms=1000 * median,
            p90_ms=1000 * float(np.percentile(seconds, 90)),
            fps=batch_size / median if batch_size else None,
            macs_per_second=macs / statistics.fmean(seconds),
            spread=self._spread(),
            runs=len(seconds),
            device=device_name(self.stopwatch.device),
            threads=torch.get_num_threads(),
            modules=modules,
            backward_ms=backward,
            allocator_peak=allocator_peak,
        )

    def _spread(self) -> float:
        """Each time is set against those of its own size, since sizes differ by right."""
        groups = [times for times in self._seconds.values() if len(times) > 2]
        relative = [time / statistics.median(times) for times in groups for time in times]
        low, high = np.percentile(relative or [1], [25, 75])
        return float(high - low)

    def _by_module(self) -> tuple[dict[str, float], float | None]:
        """Mean milliseconds, over the first samples."""
        calls = list(islice(self.samples(), _RUNS_BY_MODULE))
        calls *= _RUNS_BY_MODULE // len(calls)
        totals, backward = self.stopwatch.time_modules(), 0.0
        for call in calls:
            with self.explaining():
                self.stopwatch.seconds(call)
            backward += self.stopwatch.backward_seconds
        scale = 1000 / len(calls)
        return {name: total * scale for name, total in totals.items()}, backward * scale or None


def may_do_less(data: ReportData) -> bool:
    """Whether a real run may cost less than this count, and so must not be credited with it."""
    return data.mode == "capacity" and data.total["value_dependent_macs"].max > 0


def _size_of(call: Call) -> Hashable:
    """Boxes and masks differ from one image to the next, but choose no kernel."""
    return tuple(tensor.shape[-2:] for tensor in tensors_in(call) if tensor.ndim > 2)


def time_in_turn(timings: Sequence[Timing], samples: int, advance: Callable[[int], None]) -> None:
    """The models alternate run by run, so that a busy or a hot machine slows them all alike."""
    repeats = 0
    for calls in zip(*(timing.samples() for timing in timings), strict=False):
        warm = [timing.warm_up(call) for timing, call in zip(timings, calls, strict=True)]
        repeats = repeats or _repeats(samples, sum(filter(None, warm)) / len(warm))
        for _ in range(repeats):
            for timing, call in zip(timings, calls, strict=True):
                timing.run(call)
        advance(1)


def _repeats(samples: int, seconds: float) -> int:
    """The same for every sample, so that each has the same weight."""
    runs = min(max(_LEAST_RUNS, _LEAST_SECONDS / max(seconds, 1e-9)), _MOST_RUNS)
    return math.ceil(runs / samples)
