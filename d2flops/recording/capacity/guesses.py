"""The values that Python gets when it reads an unknown tensor, and where it read them."""

import enum
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import NamedTuple, cast

from torch import Tensor

from d2flops.errors import CapacityError
from d2flops.recording.calls import Scopes
from d2flops.recording.capacity import bytecode
from d2flops.recording.event_log import EventLog
from d2flops.recording.taint.storage_table import StorageTable
from d2flops.torch_utils.source_lines import SourceLine, line_of, model_frames

# A loop over a detector's boxes reads one line thousands of times; an endless one does not stop.
_MOST_READS = 100_000
_MOST_READS_IN_A_WHILE = 2_000
_MOST_READS_AROUND_WORK = 2_500
# A helper that reads a value is another site for each of its callers, and for theirs.
_FRAMES_OF_A_SITE = 3


def cannot_go_on(line: SourceLine, reason: str) -> CapacityError:
    return CapacityError(f'Capacity mode cannot go on at {line}: {reason}. Use `mode="measured"`.')


class Kind(enum.Enum):
    """What was made up, which says how it can be varied."""

    #: True or false.
    CONDITION = enum.auto()
    #: How many distinct values a loop sees.
    GROUPS = enum.auto()
    #: A number that could be used for anything.
    NUMBER = enum.auto()
    #: A number that goes into one `<` or `>`, and nowhere else.
    COMPARED = enum.auto()
    #: The k-th best score, which was then used as a threshold for those scores.
    THRESHOLD = enum.auto()
    #: How many elements a filter keeps.
    FILTER = enum.auto()
    #: The same, where they are only counted and never selected.
    TALLY = enum.auto()
    #: A value that follows from the other guesses, and so is never varied by itself.
    DERIVED = enum.auto()


class Site(NamedTuple):
    """One read in the model's code. Two reads on a line, or in two modules, are two sites."""

    line: SourceLine
    module: str
    instructions: tuple[tuple[int, int], ...]


@dataclass
class Reads:
    """What happened at one site in one run."""

    kind: Kind
    #: The numbers written in the function, which the value may be compared with.
    nearby_numbers: list[float]
    #: `Ledger.contractions` at the first read, and at the latest.
    contractions_at_first: int
    contractions_at_last: int
    count: int = 0
    count_around_work: int = 0
    #: It handed over several numbers at once, as `tolist` and `numpy` do.
    is_an_array: bool = False


class Choice(NamedTuple):
    """The reads that a trial changes: one of a site's by its number, or else all of them."""

    #: None means every filter.
    site: Site | None
    read: int | None = None


EVERY_FILTER = Choice(None)
#: In place of one value for all the elements of an array: each its own, rising or falling.
RISING, FALLING = math.inf, -math.inf


@dataclass(frozen=True)
class Variation:
    """How one run's made-up values differ from the usual ones."""

    #: Conditions that read the other way, because the usual way leads to an exception.
    negated: frozenset[Site] = frozenset()
    #: A trial's values. A condition is flipped whatever its value. A filter keeps that share of
    #: its elements for a value below 1, and else that many.
    changes: Mapping[Choice, float] = field(default_factory=dict)
    #: Masks keep all their elements, whatever is known of them.
    ignores_caps: bool = False


class Guesses:
    """Makes up the values of one run, and remembers each site."""

    def __init__(self, event_log: EventLog, scopes: Scopes, variation: Variation) -> None:
        self._event_log, self._scopes, self._variation = event_log, scopes, variation
        self.reads: dict[Site, Reads] = {}
        #: The latest site at which Python read a value, and whether that was true or false.
        self.last_read: Site | None = None
        self.last_was_a_condition = False
        #: The numbers that a filter's count was compared with.
        self.compared_counts: set[int] = set()
        self._site_of_mask = StorageTable[Choice]()

    def _note(self, kind: Kind) -> Choice:
        frames = list(islice(model_frames(), _FRAMES_OF_A_SITE))
        scope, contractions = self._scopes.innermost, self._event_log.contractions
        site = Site(
            line_of(frames[0] if frames else None),
            scope.name if scope else "",
            tuple((id(frame.f_code), bytecode.running_instruction(frame)) for frame in frames),
        )
        if site not in self.reads:
            numbers = bytecode.numbers_in(frames[0].f_code) if frames else []
            self.reads[site] = Reads(kind, numbers, contractions, contractions)
        reads = self.reads[site]
        if reads.kind is Kind.DERIVED:  # a helper may be given a count once and pixels later
            reads.kind = kind
        reads.count += 1
        reads.count_around_work += contractions > reads.contractions_at_last
        reads.contractions_at_last = contractions
        _stop_an_endless_loop(site.line, reads)
        if kind not in (Kind.FILTER, Kind.TALLY):
            self.last_read, self.last_was_a_condition = site, False
        return Choice(site, reads.count - 1)

    def _change(self, choice: Choice) -> float | None:
        changes = self._variation.changes
        return changes.get(choice, changes.get(Choice(choice.site))) if changes else None

    def condition(self, value: bool = True, is_derived: bool = False) -> bool:
        choice = self._note(Kind.DERIVED if is_derived else Kind.CONDITION)
        self.last_was_a_condition = True
        is_flipped = not is_derived and self._change(choice) is not None
        return value ^ (choice.site in self._variation.negated) ^ is_flipped

    def derived(self) -> None:
        """Python read a number that follows from a filter's count."""
        self._note(Kind.DERIVED)

    def groups(self) -> int:
        """How many distinct values a loop sees. In one group, a mask for it keeps everything."""
        return 1 if self._change(self._note(Kind.GROUPS)) is None else 2

    def number(self, value: float, is_returned: bool = False) -> float:
        """`is_returned` says that the number is the result of the call that the model made."""
        frame: FrameType | None = next(model_frames(), None) if is_returned else None
        is_compared = frame is not None and bytecode.result_is_only_compared(frame)
        changed = self._change(self._note(Kind.COMPARED if is_compared else Kind.NUMBER))
        return value if changed is None or math.isinf(changed) else type(value)(changed)

    def array(self) -> float | None:
        """What a trial gives an array's elements: a value, `RISING` or `FALLING`. Else None."""
        choice = self._note(Kind.NUMBER)
        self.reads[cast(Site, choice.site)].is_an_array = True
        return self._change(choice)

    @contextmanager
    def discarded(self) -> Iterator[None]:
        """For code whose results are thrown away, so that what it reads cannot matter."""
        reads, last_read, self.reads = self.reads, self.last_read, {}
        try:
            yield
        finally:
            self.reads, self.last_read = reads, last_read

    def was_used_as_a_threshold(self, site: Site) -> None:
        reads = self.reads[site]
        reads.kind = Kind.DERIVED if reads.kind in (Kind.COMPARED, Kind.DERIVED) else Kind.THRESHOLD

    def kept(self, most: int, mask: Tensor | None = None, kind: Kind = Kind.FILTER) -> int:
        """How many elements pass a filter on unknown values. All uses of one mask agree."""
        choice = self._note(kind)
        if mask is not None:
            choice = self._site_of_mask.of(mask) or choice
            self._site_of_mask.set(mask, choice)
        if kind is Kind.FILTER and choice.site in self.reads:
            self.reads[choice.site].kind = kind
        amount = self._change(choice)
        if amount is None:
            amount = self._variation.changes.get(EVERY_FILTER, most)
        return math.ceil(most * amount) if amount < 1 else min(most, int(amount))


def _stop_an_endless_loop(line: SourceLine, reads: Reads) -> None:
    if (
        reads.count > _MOST_READS
        or reads.count_around_work > _MOST_READS_AROUND_WORK
        or (reads.count == _MOST_READS_IN_A_WHILE and "(`while " in str(line))
    ):
        raise cannot_go_on(line, "this loop ends on a value computed from the pixels")
