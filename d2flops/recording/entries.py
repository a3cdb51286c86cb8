"""What a run leaves behind, in the order that it happened."""

from typing import Literal, NamedTuple

from d2flops.costs import Charge
from d2flops.runtime.source_lines import SourceLine


class Gap(NamedTuple):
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


GuessKind = Literal["condition", "count", "groups", "number"]


class Guess(NamedTuple):
    """Capacity mode handed Python a value that it had made up."""

    line: SourceLine
    kind: GuessKind


class UnknownBranch(NamedTuple):
    """A line where another value than the made-up one may cost more."""

    line: SourceLine


Entry = Charge | Gap | InputSize | BoxCount | Guess | UnknownBranch


def is_work(entry: Entry) -> bool:
    return type(entry) is Gap or (type(entry) is Charge and entry.cost.macs > 0)
