"""Checking that a count at capacity is an upper bound, by trying the other way at each guess."""

from collections.abc import Callable

from d2flops.costs import non_contractions
from d2flops.errors import CapacityError
from d2flops.recording.capacity.execution import Capacity
from d2flops.recording.entries import Charge, Entry, Gap, Guess, GuessKind, total_macs
from d2flops.runtime.call import Call
from d2flops.runtime.source_lines import SourceLine

_OTHER_NUMBERS = (-1000, 1000)
_MOST_TRIALS = 24  # for one line; past that it is named unexamined

#: The lines to vary in one run, each with the number that it then reads.
_Variation = dict[SourceLine, int]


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


class BranchCheck:
    """Adds to `named`, once each, the lines at which another value could change the count."""

    def __init__(
        self, execution: Capacity, run: Callable[[Call], object], named: list[str]
    ) -> None:
        self._execution, self._run, self._named = execution, run, named
        self._examined: set[SourceLine] = set()
        self._tried_closed_filters = False
        self._trials_left = 0

    def examine(self, call: Call, entries: list[Entry]) -> None:
        first_filter = None if self._tried_closed_filters else self._execution.guesses.first_filter
        if first_filter is None and _lines(entries) <= self._examined:
            return
        macs = total_macs(entries)
        lines, variations = _sort_out(entries, self._examined)
        self._examined |= _lines(entries)
        for variation in variations:
            self._trials_left = _MOST_TRIALS
            if self._differs(call, variation, macs, self._examined):
                lines += variation
        if first_filter is not None:
            self._tried_closed_filters = True
            if not lines and total_macs(self._trial(call, {}, starved=True)[0]) > macs:
                lines.append(first_filter)
        self._named += [text for text in dict.fromkeys(map(str, lines)) if text not in self._named]

    def _differs(self, call: Call, varied: _Variation, macs: int, known: set[SourceLine]) -> bool:
        self._trials_left -= 1
        entries, error = self._trial(call, varied)
        if isinstance(error, CapacityError) or self._trials_left < 0:
            return True
        if error is not None:  # an assertion costs nothing more; work done before it still tells
            return total_macs(entries) > macs
        # One early exit may hide another.
        unchecked, further = _sort_out(entries, known)
        known = known | _lines(entries)
        return (
            total_macs(entries) != macs
            or bool(unchecked)
            or any(self._differs(call, varied | more, macs, known) for more in further)
        )

    def _trial(
        self, call: Call, varied: _Variation, starved: bool = False
    ) -> tuple[list[Entry], Exception | None]:
        guesses = self._execution.guesses
        guesses.varied, guesses.starved = varied, starved
        try:
            self._run(call)
        except Exception as error:
            return self._execution.entries, error.with_traceback(None)
        finally:
            guesses.varied, guesses.starved = {}, False
        return self._execution.entries, None
