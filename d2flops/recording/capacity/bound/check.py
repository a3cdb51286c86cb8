"""Finds the lines where another value than capacity mode made up would cost more.

A "read" is a place where the model got such a value: a condition, a number, or a filter's length.
A "trial" reruns the model with other values at some reads, and is compared with the usual run.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import combinations, pairwise
from typing import NamedTuple

from d2flops.recording.capacity.guesses import EVERY_FILTER, RAMPS, ReadKind, Reads, Site, Varied
from d2flops.torch_utils.source_lines import SourceLine

#: The values that one trial changes.
Changes = dict[Varied, float]

#: The share of its elements that a filter keeps.
_CLOSED, _HALF_OPEN = 0.0, 0.5
_FLIP = 0.0  # any value flips a condition
# A number that is only compared may be as large as we like. Any other may become a size.
_VALUES: dict[ReadKind, tuple[float, ...]] = {
    ReadKind.COMPARED: (-1e9, 1e9),
    **dict.fromkeys((ReadKind.THRESHOLD, ReadKind.NUMBER), (-1e3, 1e3)),
    **dict.fromkeys((ReadKind.CONDITION, ReadKind.GROUPS), (_FLIP,)),
}
_MOST_READS_VARIED = 8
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
        self.operators_spent = 0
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
        for changes in _required_trials(reads, usual.compared_counts):
            named |= self._blame(changes, named)
        for changes in _further_trials(reads):
            if named or self.operators_spent > _SPARE_OPERATORS:
                break
            named |= self._blame(changes, named)
        return named

    def filters_decide_the_cost(self) -> bool:
        """Whether half as many elements would cost less, as they would not behind a cap."""
        return self._summary({EVERY_FILTER: _HALF_OPEN}).macs < self._usual.macs

    def _blame(self, changes: Changes, named: set[SourceLine]) -> set[SourceLine]:
        """The lines to report for a trial: none, unless it may cost more than the usual run."""
        lines = {varied.site.line for varied in changes if varied.site}
        if (lines and lines <= named) or not self._may_cost_more(changes):
            return set()
        if lines:
            return lines
        filters = _sites_of(self._usual.reads, ReadKind.FILTER, ReadKind.COUNT)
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
            for more in _required_trials(new, trial.compared_counts)
            if more.keys().isdisjoint(changes)
        )

    def _summary(self, changes: Changes) -> RunSummary:
        key = frozenset(changes.items())
        if key not in self._summaries:
            self._summaries[key] = self._run(changes)
            self.operators_spent += self._summaries[key].operators + _OPERATORS_TO_START_A_RUN
        return self._summaries[key]


def _sites_of(reads: Mapping[Site, Reads], *kinds: ReadKind) -> list[Site]:
    return [site for site, read in reads.items() if read.kind in kinds]


def _required_trials(reads: Mapping[Site, Reads], counts: Collection[int]) -> Iterator[Changes]:
    """The trials that always run: each read by itself, and the filters all together.

    `counts` are the numbers that the model compared a filter's count with.
    """
    for site, read in reads.items():
        if read.kind is not ReadKind.NUMBER:
            yield from ({Varied(site): value} for value in _VALUES.get(read.kind, ()))
    # Pasting masks alone reads a dozen numbers, and they must agree with one another.
    if numbers := _sites_of(reads, ReadKind.NUMBER):
        for value in _VALUES[ReadKind.NUMBER]:
            yield dict.fromkeys(map(Varied, numbers), value)
    if arrays := [Varied(site) for site, read in reads.items() if read.is_an_array]:
        yield from (dict.fromkeys(arrays, order) for order in RAMPS)
    if _sites_of(reads, ReadKind.FILTER, ReadKind.COUNT):
        yield from ({EVERY_FILTER: amount} for amount in (_CLOSED, _HALF_OPEN, *_around(counts)))


def _around(numbers: Collection[float]) -> list[int]:
    return sorted({int(n) + step for n in numbers for step in (-1, 0, 1) if int(n) + step >= 1})


def _further_trials(reads: Mapping[Site, Reads]) -> Iterator[Changes]:
    """Finer trials, likeliest first, to run for as long as they are cheap."""
    conditions = [Varied(site) for site in _sites_of(reads, ReadKind.CONDITION)]
    filters = _sites_of(reads, ReadKind.FILTER, ReadKind.COUNT)
    if len(conditions) > 1:
        yield dict.fromkeys(conditions, _FLIP)
    for site, read in reads.items():
        for number in range(min(read.count, _MOST_READS_VARIED)) if read.count > 1 else ():
            values = (_CLOSED,) if read.kind is ReadKind.FILTER else _VALUES.get(read.kind, ())
            yield from ({Varied(site, number): value} for value in values)
    # A count that changes while its filter does not could skip a top-k that no image skips.
    for site in (_sites_of(reads, ReadKind.FILTER) or filters) if len(filters) > 1 else ():
        yield from ({Varied(site): amount} for amount in (_CLOSED, _HALF_OPEN))
    for site in _sites_of(reads, ReadKind.NUMBER):
        nearby = reads[site].nearby_numbers
        between = [(low + high) / 2 for low, high in pairwise(nearby)]
        tried = dict.fromkeys([*_VALUES[ReadKind.NUMBER], 0, 0.5, 1, 2, 3, *nearby, *between])
        yield from ({Varied(site): value} for value in tried if abs(value) <= 1e3)
    if filters:
        counts = _around([0, *(n for site in filters for n in reads[site].nearby_numbers)])
        yield from ({EVERY_FILTER: amount} for amount in (0.25, 0.75, *counts))
        yield from ({condition: _FLIP, EVERY_FILTER: _CLOSED} for condition in conditions)
    if len(conditions) > 2:
        yield from (dict.fromkeys(pair, _FLIP) for pair in combinations(conditions, 2))
