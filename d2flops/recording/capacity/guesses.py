"""The values that Python gets when it reads an unknown tensor, and where it read them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from d2flops.errors import CapacityError
from d2flops.recording.entries import Guess, GuessKind
from d2flops.recording.ledger import Ledger
from d2flops.runtime.source_lines import SourceLine, running_line

# A loop over a detector's boxes reads one line thousands of times; an endless one does not stop.
_MOST_READS = 100_000
_MOST_READS_AROUND_WORK = 2_500


def cannot_go_on(line: SourceLine, reason: str) -> CapacityError:
    return CapacityError(f'Capacity mode cannot go on at {line}: {reason}. Use `mode="measured"`.')


@dataclass(frozen=True)
class Variation:
    """How one run's made-up values differ from the usual ones."""

    #: Lines whose condition reads as false, because true leads to an exception.
    negated: frozenset[SourceLine] = frozenset()
    #: Lines that get another value, to see whether the count depends on it.
    varied: Mapping[SourceLine, int] = field(default_factory=dict)
    #: Filters keep nothing, to see whether that could cost more.
    starved: bool = False


class Guesses:
    """Makes up the values of one run, and notes each in the ledger."""

    def __init__(self, ledger: Ledger, variation: Variation) -> None:
        self._ledger, self._variation = ledger, variation
        self.first_filter: SourceLine | None = None
        self._reads: Counter[SourceLine] = Counter()
        self._reads_around_work: Counter[SourceLine] = Counter()
        self._last_read: dict[SourceLine, int] = {}

    def note(self, kind: GuessKind) -> SourceLine:
        line = running_line()
        worked = self._ledger.has_work_since(self._last_read.get(line, 0))
        if worked or line not in self._last_read:
            self._ledger.add(Guess(line, kind))
        self._last_read[line] = len(self._ledger)
        self._reads[line] += 1
        self._reads_around_work[line] += worked
        most = _MOST_READS // 50 if "(`while " in str(line) else _MOST_READS
        if self._reads[line] > most or self._reads_around_work[line] > _MOST_READS_AROUND_WORK:
            raise cannot_go_on(line, "this loop ends on a value computed from the pixels")
        return line

    def kept(self, most: int) -> int:
        """How many elements a filter on unknown values lets through."""
        self.first_filter = self.first_filter or running_line()
        return 0 if self._variation.starved else most

    def condition(self, value: bool = True) -> bool:
        line = self.note("condition")
        return value ^ (line in self._variation.negated) ^ (line in self._variation.varied)

    def count(self, value: float) -> float:
        """How many elements passed a filter. The other extreme is none."""
        return type(value)(0) if self.note("count") in self._variation.varied else value

    def groups(self) -> int:
        """How many distinct values a loop sees. In one group, a mask for it keeps everything."""
        return 2 if self.note("groups") in self._variation.varied else 1

    def number(self, value: float) -> float:
        return type(value)(self._variation.varied.get(self.note("number"), value))
