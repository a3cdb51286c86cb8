"""Checking that a count at capacity is an upper bound, by trying the other way at each guess."""

from collections.abc import Callable

from d2flops.costs import Charge, non_contractions
from d2flops.errors import CapacityError
from d2flops.recording.entries import Entry, Gap, Guess, GuessKind
from d2flops.runtime.source_lines import SourceLine

_OTHER_NUMBERS = (-1000, 1000)
_MOST_TRIALS = 24  # for one line; past that it is named unexamined

#: The lines to vary in one run, each with the number that it then reads.
_Variation = dict[SourceLine, int]
#: Runs the sample again with a variation, and with its filters closed or not.
Trial = Callable[[_Variation, bool], tuple[list[Entry], Exception | None]]


def _is_forward_contraction(entry: Entry) -> bool:
    """An empty one too: its size may be the number that was made up."""
    if type(entry) is Charge:
        return not entry.backward and entry.cost.operator not in non_contractions.NAMES
    return type(entry) is Gap


def _sort_out(
    entries: list[Entry], known: set[SourceLine]
) -> tuple[list[SourceLine], list[_Variation]]:
    """The new lines: those beyond checking, and the variations that check the others."""
    last = max((at for at, e in enumerate(entries) if _is_forward_contraction(e)), default=-1)
    first_reads: dict[SourceLine, tuple[GuessKind, int]] = {}
    for at, entry in enumerate(entries):
        if type(entry) is Guess and entry.line not in known:
            first_reads.setdefault(entry.line, (entry.kind, at))
    numbers = {line: at for line, (kind, at) in first_reads.items() if kind == "number"}
    variations = [{line: 0} for line in first_reads if line not in numbers]
    # No work followed these numbers, but with another value some might have.
    if late := [line for line, at in numbers.items() if at > last]:
        variations += [dict.fromkeys(late, other) for other in _OTHER_NUMBERS]
    return [line for line, at in numbers.items() if at < last], variations


def _lines(entries: list[Entry]) -> set[SourceLine]:
    return {entry.line for entry in entries if type(entry) is Guess}


def _macs(entries: list[Entry]) -> int:
    return sum(entry.cost.macs for entry in entries if type(entry) is Charge)


class BoundCheck:
    """Finds the lines at which another value could change the count."""

    def __init__(self) -> None:
        self._examined: set[SourceLine] = set()
        self._tried_closed_filters = False
        self._trials_left = 0

    def examine(
        self, entries: list[Entry], first_filter: SourceLine | None, trial: Trial
    ) -> list[SourceLine]:
        first_filter = None if self._tried_closed_filters else first_filter
        macs = _macs(entries)
        lines, variations = _sort_out(entries, self._examined)
        self._examined |= _lines(entries)
        for variation in variations:
            self._trials_left = _MOST_TRIALS
            if self._differs(trial, variation, macs, self._examined):
                lines += variation
        if first_filter is not None:
            self._tried_closed_filters = True
            if not lines and _macs(trial({}, True)[0]) > macs:
                lines.append(first_filter)
        return lines

    def _differs(self, trial: Trial, varied: _Variation, macs: int, known: set[SourceLine]) -> bool:
        self._trials_left -= 1
        entries, error = trial(varied, False)
        if isinstance(error, CapacityError) or self._trials_left < 0:
            return True
        if error is not None:  # an assertion costs nothing more; work done before it still tells
            return _macs(entries) > macs
        # One early exit may hide another.
        unchecked, further = _sort_out(entries, known)
        known = known | _lines(entries)
        return (
            _macs(entries) != macs
            or bool(unchecked)
            or any(self._differs(trial, varied | more, macs, known) for more in further)
        )
