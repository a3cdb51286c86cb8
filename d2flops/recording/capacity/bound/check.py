"""Checking that a count at capacity is an upper bound, by running it again with other guesses.

The check looks at one sample alone, so neither the samples' order nor their sharing out among
processes changes what it finds.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from d2flops.recording.capacity.bound.trials import (
    HALF_OPEN,
    Changes,
    further_trials,
    required_trials,
    sites_of,
)
from d2flops.recording.capacity.guesses import EVERY_FILTER, Choice, Kind, Reads, Site
from d2flops.torch_utils.source_lines import SourceLine

# For what one trial uncovers. Past that, its line is named without being cleared.
_MOST_NESTED_TRIALS = 24
# The further trials stop when all the trials of a sample have run this many operators.
_SPARE_OPERATORS = 3_000
_OPERATORS_TO_START_A_RUN = 10


class Outcome(NamedTuple):
    """What one run did, up to its end or its exception."""

    macs: int
    contractions: int
    operators: int
    reads: Mapping[Site, Reads]
    compared_counts: Collection[int]
    #: It was stopped, for an endless loop or for its length. What it would cost is not known.
    was_stopped: bool = False

    def uncheckable(self, sites: Collection[Site]) -> list[Site]:
        """Those that gave an arbitrary number to code that went on to do counted work."""
        numbers = (site for site in sites if self.reads[site].kind is Kind.NUMBER)
        return [s for s in numbers if self.reads[s].contractions_at_first < self.contractions]


class BoundCheck:
    """The trials of one sample. `run` runs it again with some changes."""

    def __init__(self, usual: Outcome, run: Callable[[Changes], Outcome]) -> None:
        self._usual, self._run = usual, run
        self._outcomes: dict[frozenset[tuple[Choice, float]], Outcome] = {}
        self._operators_spent = 0
        self._nested_trials_left = 0

    def lines_that_may_cost_more(self, guards: Collection[Site]) -> set[SourceLine]:
        """`guards` are conditions whose other way is known to raise."""
        usual = self._usual
        named = {site.line for site in usual.uncheckable(usual.reads)}
        reads = {
            site: read
            for site, read in usual.reads.items()
            if site not in guards and (read.kind is not Kind.NUMBER or site.line not in named)
        }
        for changes in required_trials(reads, usual.compared_counts):
            named |= self._blame(changes, named)
        for changes in further_trials(reads):
            if named or self._operators_spent > _SPARE_OPERATORS:
                break
            named |= self._blame(changes, named)
        return named

    def filters_decide_the_cost(self) -> bool:
        """Whether half as many elements would cost less, as they would not behind a cap."""
        return self._outcome({EVERY_FILTER: HALF_OPEN}).macs < self._usual.macs

    def _blame(self, changes: Changes, named: set[SourceLine]) -> set[SourceLine]:
        lines = {choice.site.line for choice in changes if choice.site}
        if (lines and lines <= named) or not self._may_cost_more(changes):
            return set()
        if lines:
            return lines
        filters = sites_of(self._usual.reads, Kind.FILTER, Kind.TALLY)
        alone = (s for s in filters if self._may_cost_more({Choice(s): changes[EVERY_FILTER]}))
        return {next(alone, filters[0]).line}

    def _may_cost_more(self, changes: Changes) -> bool:
        self._nested_trials_left = _MOST_NESTED_TRIALS
        return self._explore(changes, set(self._usual.reads))

    def _explore(self, changes: Changes, known: set[Site]) -> bool:
        """Also tries the reads that the changes uncover: one early exit may hide another."""
        self._nested_trials_left -= 1
        if self._nested_trials_left < 0:
            return True
        outcome = self._outcome(changes)
        new = {site: read for site, read in outcome.reads.items() if site not in known}
        if outcome.was_stopped or outcome.macs > self._usual.macs or outcome.uncheckable(new):
            return True
        return any(
            self._explore(changes | more, known | new.keys())
            for more in required_trials(new, outcome.compared_counts)
            if more.keys().isdisjoint(changes)
        )

    def _outcome(self, changes: Changes) -> Outcome:
        key = frozenset(changes.items())
        if key not in self._outcomes:
            self._outcomes[key] = self._run(changes)
            self._operators_spent += self._outcomes[key].operators + _OPERATORS_TO_START_A_RUN
        return self._outcomes[key]
