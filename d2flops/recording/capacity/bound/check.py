"""Finds the lines where another value than capacity mode made up would cost more.

It reruns the model in "trials" with other values, and compares each with the usual run. It looks
at one sample alone, so neither the order of the samples nor the workers change what it finds.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from d2flops.recording.capacity.bound import trials
from d2flops.recording.capacity.bound.trials import HALF_OPEN, Changes
from d2flops.recording.capacity.guesses import EVERY_FILTER, ReadKind, Reads, Site, Varied
from d2flops.torch_utils.source_lines import SourceLine

# The most trials of the reads that one trial uncovers. Past that, its line is reported unchecked.
_MOST_NESTED_TRIALS = 24
# The further trials stop when all the trials of a sample have run this many operators.
_SPARE_OPERATORS = 3_000
_OPERATORS_TO_START_A_RUN = 10


class RunSummary(NamedTuple):
    """What one run did, up to its end or its exception."""

    macs: int
    contractions: int
    operators: int
    reads: Mapping[Site, Reads]
    compared_counts: Collection[int]
    #: It was stopped, for an endless loop or for its length. What it would cost is not known.
    was_stopped: bool = False

    def uncheckable(self, sites: Collection[Site]) -> list[Site]:
        """The sites that read an arbitrary number before counted work. No trials can clear them."""
        numbers = (site for site in sites if self.reads[site].kind is ReadKind.NUMBER)
        return [s for s in numbers if self.reads[s].contractions_at_first < self.contractions]


class BoundCheck:
    """The trials of one sample. `run` runs it again with some values changed."""

    def __init__(self, usual: RunSummary, run: Callable[[Changes], RunSummary]) -> None:
        self._usual, self._run = usual, run
        self._summaries: dict[frozenset[tuple[Varied, float]], RunSummary] = {}
        self._operators_spent = 0
        self._nested_trials_left = 0

    def lines_that_may_cost_more(self, raising: Collection[Site]) -> set[SourceLine]:
        """Run the trials. `raising` are conditions whose other way is known to raise."""
        usual = self._usual
        named = {site.line for site in usual.uncheckable(usual.reads)}
        reads = {
            site: read
            for site, read in usual.reads.items()
            if site not in raising and (read.kind is not ReadKind.NUMBER or site.line not in named)
        }
        for changes in trials.required_trials(reads, usual.compared_counts):
            named |= self._blame(changes, named)
        for changes in trials.further_trials(reads):
            if named or self._operators_spent > _SPARE_OPERATORS:
                break
            named |= self._blame(changes, named)
        return named

    def filters_decide_the_cost(self) -> bool:
        """Whether half as many elements would cost less, as they would not behind a cap."""
        return self._summary({EVERY_FILTER: HALF_OPEN}).macs < self._usual.macs

    def _blame(self, changes: Changes, named: set[SourceLine]) -> set[SourceLine]:
        """The lines to report for a trial: none, unless it may cost more than the usual run."""
        lines = {varied.site.line for varied in changes if varied.site}
        if (lines and lines <= named) or not self._may_cost_more(changes):
            return set()
        if lines:
            return lines
        filters = trials.sites_of(self._usual.reads, ReadKind.FILTER, ReadKind.COUNT)
        alone = (s for s in filters if self._may_cost_more({Varied(s): changes[EVERY_FILTER]}))
        return {next(alone, filters[0]).line}

    def _may_cost_more(self, changes: Changes) -> bool:
        self._nested_trials_left = _MOST_NESTED_TRIALS
        return self._explore(changes, set(self._usual.reads))

    def _explore(self, changes: Changes, known: set[Site]) -> bool:
        """Run a trial, and trials of the reads that it uncovers: an early exit may hide another."""
        self._nested_trials_left -= 1
        if self._nested_trials_left < 0:
            return True
        trial = self._summary(changes)
        new = {site: read for site, read in trial.reads.items() if site not in known}
        if trial.was_stopped or trial.macs > self._usual.macs or trial.uncheckable(new):
            return True
        return any(
            self._explore(changes | more, known | new.keys())
            for more in trials.required_trials(new, trial.compared_counts)
            if more.keys().isdisjoint(changes)
        )

    def _summary(self, changes: Changes) -> RunSummary:
        key = frozenset(changes.items())
        if key not in self._summaries:
            self._summaries[key] = self._run(changes)
            self._operators_spent += self._summaries[key].operators + _OPERATORS_TO_START_A_RUN
        return self._summaries[key]
