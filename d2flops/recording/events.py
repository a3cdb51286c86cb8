"""The events that one run of a model yields, and the log that collects them in order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from d2flops.costs import CountedOp, non_contractions
from d2flops.gpus.kernels import Launches
from d2flops.torch_utils.source_lines import SourceLine


class UncountedOp(NamedTuple):
    """Work that may be costly and has no formula. It makes the totals a lower bound."""

    module: str
    operator: str


class InputSize(NamedTuple):
    """The height and width of the image, resized and padded."""

    height: int
    width: int


class BoxCount(NamedTuple):
    """How many boxes reached an ROI head."""

    module: str
    boxes: int


class OutputShapes(NamedTuple):
    """Each module that returned tensors, with their distinct shapes."""

    by_module: tuple[tuple[str, tuple[tuple[int, ...], ...]], ...]


class UnknownBranch(NamedTuple):
    """A line where capacity mode made a value up, and where another value may cost more."""

    line: SourceLine


class OpenFilter(NamedTuple):
    """A filter, such as `x[mask]`, that no top-k or slice limits before counted work."""

    line: SourceLine
    kept: int


@dataclass(frozen=True)
class Decided:
    """The pixels decided a shape or a branch, whether or not counted work followed."""


@dataclass(frozen=True)
class EveryAnchorMatched:
    """How many anchors a training step matches could not be measured, so all were taken to."""


@dataclass(frozen=True)
class LayerRanPerChannel:
    """The first convolution ran on one image for each channel of the input."""


@dataclass(frozen=True)
class ChangedState:
    """An attribute in which the model left something for its next run."""

    attribute: str


@dataclass(frozen=True)
class FilledCache:
    """The run left something in the model that is no state, such as anchors for its size."""


class Unused(NamedTuple):
    """The names of the parameters that a run never read, and the modules that it never called."""

    names: frozenset[str]


class Mergeable(NamedTuple):
    """A module that sums parallel convolutions, which can be merged for deployment."""

    module: str


class MemoryUse(NamedTuple):
    """A run's memory, in bytes. The first fields describe its peak."""

    peak: int
    weights: int
    gradients: int
    #: The peak before the pixels first decide a shape or a branch.
    fixed_peak: int
    #: The module that is running at the peak.
    module: str
    in_backward: bool
    #: The activations, by the module whose own work made them.
    held: tuple[tuple[str, int], ...]
    #: The gradients at the run's end.
    all_gradients: int
    #: As `held`, but when the activations alone take the most.
    most_held: tuple[tuple[str, int], ...]
    #: The most that one convolution's input, weight and output take together.
    largest_convolution: int


@dataclass(frozen=True, order=True)  # as a tuple, it would equal an `UnknownBranch`
class WeightBranch:
    """A line where the weights themselves decided a shape or a branch."""

    line: SourceLine


_Size = InputSize | BoxCount | OutputShapes | MemoryUse | Launches
_Caveat = UnknownBranch | WeightBranch | OpenFilter | Mergeable | Decided | EveryAnchorMatched
_OfTheModel = LayerRanPerChannel | ChangedState | FilledCache | Unused
Event = CountedOp | UncountedOp | _Size | _Caveat | _OfTheModel


def is_work(event: Event) -> bool:
    """Whether it has MACs, or may have."""
    return type(event) is UncountedOp or (type(event) is CountedOp and event.cost.macs > 0)


def _is_forward_contraction(event: Event) -> bool:
    """An empty one counts, since its size may be made up. An uncounted operator may be one."""
    if type(event) is CountedOp:
        return not event.backward and event.cost.operator not in non_contractions.NAMES
    return type(event) is UncountedOp


def _macs(events: Iterable[Event]) -> int:
    return sum(event.cost.macs for event in events if type(event) is CountedOp)


class EventLog:
    """A run's events so far. A `start` is what `len(log)` was at some earlier moment."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self.macs = 0
        #: How many forward contractions were ever added. It serves as a clock, so it never falls.
        self.contractions = 0

    def __len__(self) -> int:
        return len(self._events)

    def add(self, *events: Event) -> None:
        self._events += events
        self.macs += _macs(events)
        self.contractions += sum(map(_is_forward_contraction, events))

    def since(self, start: int) -> list[Event]:
        return self._events[start:]

    def has_work_since(self, start: int) -> bool:
        return any(map(is_work, self._events[start:]))

    def take_back(self, start: int, is_unwanted: Callable[[Event], bool]) -> list[Event]:
        """Remove and return the unwanted events from `start` on."""
        recent = self._events[start:]
        removed = [event for event in recent if is_unwanted(event)]
        self._events[start:] = [event for event in recent if not is_unwanted(event)]
        self.macs -= _macs(removed)
        return removed
