"""`LatencyPass`: timing real runs of the samples that were counted, and summing the times up."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch

from d2flops.data.synthetic import with_pixels
from d2flops.families.registry import isolated_libraries
from d2flops.guard.model_guard import ModelGuard
from d2flops.guard.snapshot import Snapshot
from d2flops.passes.cost.cost_pass import CostPass
from d2flops.passes.latency.stopwatch import Stopwatch
from d2flops.passes.pipeline import Pass, run_pass
from d2flops.planning.failures import naming_row
from d2flops.planning.plan import Plan
from d2flops.planning.samples import inputs_for, samples_of
from d2flops.results.cost_data import LatencyData, ReportData
from d2flops.results.notes import UnrealLatency
from d2flops.torch_utils.call import Call, batch_size_of
from d2flops.torch_utils.devices import cuda_settings, device_name
from d2flops.torch_utils.objects import tensors_in

_WARM_UP_RUNS = 2
# Few samples, or quick ones, are repeated until there are this many runs and this much time.
_LEAST_RUNS = 10
_LEAST_SECONDS = 1.0
_MOST_RUNS = 1000
_RUNS_BY_MODULE = 5


def add_latencies(counted: list[tuple[Plan, ReportData]]) -> None:
    """Time the models, and fill in their reports. Those with equally many samples take turns."""
    for num_samples in dict.fromkeys(data.num_samples for _, data in counted):
        timers = [_Timer(plan, data) for plan, data in counted if data.num_samples == num_samples]
        run_pass(LatencyPass(timers, num_samples))


class LatencyPass(Pass[None]):
    """Times models in turn, run by run, so that a busy or a hot machine slows them all alike.

    A job is one sample for each model. The last job has none, and times the modules.
    """

    title = "Timing"

    def __init__(self, timers: "list[_Timer]", num_samples: int) -> None:
        super().__init__(*(timer.plan for timer in timers))
        self._timers, self._num_samples, self._repeats = timers, num_samples, 0
        self.expected = num_samples + 1

    def jobs(self) -> Iterable[tuple[Call, ...]]:
        return chain(zip(*(timer.calls() for timer in self._timers), strict=False), [()])

    def start(self, guards: list[ModelGuard], stack: ExitStack) -> None:
        for timer, guard in zip(self._timers, guards, strict=True):
            stack.enter_context(guard.undisturbed(isolated_libraries))
            timer.stopwatch = Stopwatch(guard, timer.plan.settings.training, timer.has_state)
            if timer.plan.settings.sequence:
                timer.first_state = timer.stopwatch.saved_state()

    def run(self, job: tuple[Call, ...]) -> None:
        """The jobs are no list, so they never go to a worker, and the timers can keep the times."""
        if not job:
            for timer in self._timers:
                timer.fill_in_report()
            return
        pairs = list(zip(self._timers, job, strict=True))
        seconds = statistics.fmean(timer.warm_up(call) for timer, call in pairs)
        if not self._repeats:  # the same for every sample, so that each has the same weight
            runs = min(max(_LEAST_RUNS, _LEAST_SECONDS / max(seconds, 1e-9)), _MOST_RUNS)
            self._repeats = math.ceil(runs / self._num_samples)
        for _ in range(self._repeats):
            for timer, call in pairs:
                timer.times[_size_of(call)].append(timer.seconds(call))
        for timer, call in pairs:
            if timer.plan.settings.sequence:
                timer.seconds(call, keeps_state=True)  # to go on to the next frame

    def finish(self, totals: list[None], partial: bool) -> None:
        """The timers have filled in the reports, unless Ctrl-C came first."""


class _Timer:
    """One model's timed runs, and the report that they go into."""

    stopwatch: Stopwatch
    #: For a sequence, the model as it was before the first frame.
    first_state: Snapshot | None = None

    def __init__(self, plan: Plan, data: ReportData) -> None:
        dataset = plan.dataset
        if not dataset.has_pixels:  # scenes are drawn at the sizes that the data gives
            dataset = replace(dataset, images=with_pixels(dataset.images))
        self.plan = replace(plan.in_mode("measured"), dataset=dataset, purpose="time")
        self._data = timed = data
        # A real run may do less than capacity allows, and must not be credited with more.
        if data.mode == "capacity" and data.total["value_dependent_macs"].max:
            with naming_row(plan.row_name):
                counting = replace(self.plan, purpose="count")
                timed = run_pass(CostPass(counting, "Counting what is timed"))
        self.has_state = plan.settings.sequence or bool(data.changed_state or timed.changed_state)
        self._macs = timed.total["macs"].mean
        #: The seconds of each run, by the size of its images.
        self.times: defaultdict[Hashable, list[float]] = defaultdict(list)

    def calls(self) -> Iterator[Call]:
        """Make the samples' inputs afresh, outside the timing."""
        yield from filter(None, (inputs_for(self.plan, s)[0] for s in samples_of(self.plan)))

    def seconds(self, call: Call, keeps_state: bool = False) -> float:
        model = self.plan.model
        whose = f" of {model.label or model.name}" if self.plan.row_name else ""
        with self.plan.explaining(lambda: f"a timed run{whose}"):
            return self.stopwatch.seconds(call, keeps_state)

    def warm_up(self, call: Call) -> float:
        """Run a new size a few times, and return the last run's seconds. 0 for a warm size."""
        if self.times[_size_of(call)]:
            return 0
        return [self.seconds(call) for _ in range(_WARM_UP_RUNS)][-1]

    def fill_in_report(self) -> None:
        """Sum the times up, and time each module in a few more runs."""
        data, weights, is_real = self._data, self.plan.subject.weights, self.plan.dataset.has_pixels
        seconds = [time for times in self.times.values() for time in times]
        median, allocator_peak = statistics.median(seconds), self.stopwatch.allocator_peak
        batch_size = data.batch_size
        if not batch_size and len(sizes := set(map(batch_size_of, self.calls()))) == 1:
            batch_size = sizes.pop()
        modules, backward_ms = self._by_module()
        typical = statistics.fmean(seconds) if data.sequence else median  # with its key frames
        data.latency = LatencyData(
            median_ms=1000 * median,
            p90_ms=1000 * float(np.percentile(seconds, 90)),
            fps=batch_size / typical if batch_size else None,
            macs_per_second=self._macs / statistics.fmean(seconds),
            spread=self._spread(),
            runs=len(seconds),
            device=device_name(self.stopwatch.device),
            threads=torch.get_num_threads(),
            modules=modules,
            backward_ms=backward_ms,
            allocator_peak=allocator_peak,
            cuda_settings=cuda_settings() if self.stopwatch.device.type == "cuda" else None,
        )
        # Filters pass on next to nothing, or everything, unless weights and images are both real.
        if data.depends_on_values and not (is_real and weights.trained):
            note = UnrealLatency(not is_real, not weights.trained, weights.from_user_code)
            data.notes.append(note)
            data.method.codes = replace(data.method.codes, latency_kind="unrealistic")

    def _spread(self) -> float:
        """The interquartile range of the times, each as a share of its own size's median."""
        groups = [times for times in self.times.values() if len(times) > 2]
        relative = [time / statistics.median(times) for times in groups for time in times]
        low, high = np.percentile(relative or [1], [25, 75])
        return float(high - low)

    def _by_module(self) -> tuple[dict[str, float], float | None]:
        """The mean milliseconds of each module and of the backward pass.

        They are over the first samples, or over a whole sequence, whose frames differ.
        """
        calls: Iterable[Call] = self.calls()
        if self.first_state is None:
            first = list(islice(calls, _RUNS_BY_MODULE))
            calls = first * (_RUNS_BY_MODULE // len(first))
        else:
            self.first_state.restore()
        totals, backward = self.stopwatch.time_modules(), []
        for call in calls:
            self.seconds(call, keeps_state=self.first_state is not None)
            backward.append(self.stopwatch.backward_seconds)
        scale = 1000 / len(backward)
        return {name: sum_ * scale for name, sum_ in totals.items()}, sum(backward) * scale or None


def _size_of(call: Call) -> Hashable:
    """The heights and widths of a call's images. Boxes differ too, but choose no kernel."""
    return tuple(tensor.shape[-2:] for tensor in tensors_in(call) if tensor.ndim > 2)
