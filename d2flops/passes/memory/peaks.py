"""The samples' peaks of memory, and the highest one in detail."""

from collections import Counter
from collections.abc import Iterable

from d2flops.anatomy import ancestors
from d2flops.recording.events import MemoryUse
from d2flops.results.cost_data import MemoryData, TrainingStep
from d2flops.results.summary import Moments


class Peaks:
    """Neither the order of the samples nor their sharing out changes the result."""

    def __init__(self) -> None:
        self._moments = Moments()
        self._highest: MemoryUse | None = None

    def add(self, use: MemoryUse, times: int) -> None:
        self._moments.add(use.peak, times)
        self._highest = max(use, self._highest or use)

    def merge(self, other: "Peaks") -> None:
        if other._highest is not None:
            self._moments.merge(other._moments)
            self._highest = max(other._highest, self._highest or other._highest)

    def to_data(self, modules: list[str]) -> MemoryData | None:
        """None if memory was not tracked."""
        if (use := self._highest) is None:
            return None
        return MemoryData(
            peak=self._moments.summary(self._moments.count),
            weights=use.weights,
            gradients=use.gradients,
            activations=use.peak - use.weights - use.gradients,
            fixed_peak=use.fixed_peak,
            module=use.module,
            in_backward=use.in_backward,
            modules=_with_descendants(use.held, modules),
            step=TrainingStep(
                use.all_gradients,
                _with_descendants(use.most_held, modules),
                use.largest_convolution,
            ),
        )


def _with_descendants(own: Iterable[tuple[str, int]], modules: list[str]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for module, size in own:
        sizes.update(dict.fromkeys(ancestors(module), size))
    return {name: sizes[name] for name in modules if name in sizes}
