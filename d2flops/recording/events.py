"""What a run leaves behind, in the order that it happened."""

from dataclasses import dataclass
from typing import NamedTuple

from d2flops.costs import CountedOp, non_contractions
from d2flops.torch_utils.source_lines import SourceLine


class UncountedOp(NamedTuple):
    """Work that may be costly and has no price."""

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
    """A line where another value than the made-up one may cost more."""

    line: SourceLine


class OpenFilter(NamedTuple):
    """A filter that nothing caps, whose elements went on into counted work."""

    line: SourceLine
    kept: int


@dataclass(frozen=True)
class Decided:
    """The pixels decided a shape or a branch, whether or not counted work followed."""


@dataclass(frozen=True)
class TargetsDropped:
    """Real tensors grew too large for this machine, and were taken as unknown."""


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
    #: The module that is running.
    module: str
    in_backward: bool
    #: The activations, by the module whose own work made them.
    held: tuple[tuple[str, int], ...]
    #: The gradients at the run's end.
    all_gradients: int
    #: As `held`, but when the activations alone take the most.
    most_held: tuple[tuple[str, int], ...]
    #: Its input, weight and output together.
    largest_convolution: int


@dataclass(frozen=True, order=True)  # as a tuple, it would equal an `UnknownBranch`
class WeightBranch:
    """A line where the weights themselves decided a shape or a branch."""

    line: SourceLine


Event = (
    CountedOp
    | UncountedOp
    | InputSize
    | BoxCount
    | OutputShapes
    | UnknownBranch
    | OpenFilter
    | Mergeable
    | WeightBranch
    | MemoryUse
    | Decided
    | TargetsDropped
)


def is_work(event: Event) -> bool:
    return type(event) is UncountedOp or (type(event) is CountedOp and event.cost.macs > 0)


def is_forward_contraction(event: Event) -> bool:
    """An empty one too, since its size may be a number that was made up. A gap may be one."""
    if type(event) is CountedOp:
        return not event.backward and event.cost.operator not in non_contractions.NAMES
    return type(event) is UncountedOp
