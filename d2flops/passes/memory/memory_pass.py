"""`MemoryPass`: the cost pass, with a tracker that also follows when each tensor is alive."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from d2flops.anatomy import ancestors
from d2flops.passes.cost.cost_pass import CostPass
from d2flops.passes.cost.figures import GroupFigures
from d2flops.passes.cost.structure import Structure
from d2flops.passes.cost.totals import Totals
from d2flops.passes.memory.tracker import MemoryTracker
from d2flops.planning.plan import Plan
from d2flops.recording.capacity.bound.recorder import BoundedRecorder, Recording
from d2flops.recording.capacity.matchers.recorder import probed_and_replayed, replayed
from d2flops.recording.capacity.matchers.replay import Matches
from d2flops.recording.events import MemoryUse
from d2flops.results.cost_data import MemoryData, ReportData, TrainingStep
from d2flops.results.summary import Moments
from d2flops.torch_utils.call import Call, batch_size_of


class MemoryPass(CostPass):
    """Gives a report that has `memory`. It leaves checking the bound to the count before it.

    A training step at capacity has the given `matches`, or else those that a probe of it finds.
    """

    tracker_class = MemoryTracker

    def __init__(
        self, plan: Plan, title: str = "Tracking memory", matches: Matches | None = None
    ) -> None:
        super().__init__(replace(plan, purpose="memory"), title, checks_the_bound=False)
        self.totals = _TotalsWithPeaks()
        # A family vouches only for models whose samplers cap all that they match.
        self._matches = Matches() if plan.subject.capacity_is_a_bound else matches

    def record_at_capacity(self, recorder: BoundedRecorder, call: Call) -> Recording:
        return recorded_with_matches(recorder, call, self.plan.settings.training, self._matches)


def recorded_with_matches(
    recorder: BoundedRecorder, call: Call, training: bool, matches: Matches | None
) -> Recording:
    if not training:
        return recorder.record(call)
    if matches is None:
        return probed_and_replayed(recorder, call, batch_size_of(call))
    return replayed(recorder, call, matches)


class _TotalsWithPeaks(Totals):
    """Also sums up the samples' peaks, and keeps the highest one in detail."""

    def __init__(self) -> None:
        super().__init__()
        self._peaks = Moments()
        self._highest: MemoryUse | None = None

    def add(self, group: GroupFigures) -> None:
        super().add(group)
        if (use := group.common.memory) is not None:
            self._peaks.add(use.peak, len(group))
            self._highest = max(use, self._highest or use)

    def merge(self, other: "_TotalsWithPeaks") -> None:
        super().merge(other)
        if other._highest is not None:
            self._peaks.merge(other._peaks)
            self._highest = max(other._highest, self._highest or other._highest)

    def to_data(self, structure: Structure, mode: str, training: bool) -> ReportData:
        data = super().to_data(structure, mode, training)
        if (use := self._highest) is not None:
            most_held = _with_descendants(use.most_held, structure.names)
            data.memory = MemoryData(
                peak=self._peaks.summary(self._peaks.count),
                weights=use.weights,
                gradients=use.gradients,
                activations=use.peak - use.weights - use.gradients,
                fixed_peak=use.fixed_peak,
                module=use.module,
                in_backward=use.in_backward,
                modules=_with_descendants(use.held, structure.names),
                step=TrainingStep(use.all_gradients, most_held, use.largest_convolution),
            )
        return data


def _with_descendants(own: Iterable[tuple[str, int]], modules: list[str]) -> dict[str, int]:
    """Add each module's own bytes to every module above it."""
    sizes: Counter[str] = Counter()
    for module, size in own:
        sizes.update(dict.fromkeys(ancestors(module), size))
    return {name: sizes[name] for name in modules if name in sizes}
