"""Lists the trials of a sample: the reruns in which some made-up values are given other values.

A "read" is a place where the model got such a value: a condition, a number, or a filter's length.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import combinations, pairwise

from d2flops.recording.capacity.guesses import (
    EVERY_FILTER,
    FALLING,
    RISING,
    ReadKind,
    Reads,
    Site,
    Varied,
)

#: The values that one trial changes.
Changes = dict[Varied, float]

#: The share of its elements that a filter keeps.
CLOSED, HALF_OPEN = 0.0, 0.5
_FLIP = 0.0  # any value flips a condition
# A number that is only compared may be as large as we like. Any other may become a size.
_VALUES: dict[ReadKind, tuple[float, ...]] = {
    ReadKind.COMPARED: (-1e9, 1e9),
    **dict.fromkeys((ReadKind.THRESHOLD, ReadKind.NUMBER), (-1e3, 1e3)),
    **dict.fromkeys((ReadKind.CONDITION, ReadKind.GROUPS), (_FLIP,)),
}
_MOST_READS_VARIED = 8


def sites_of(reads: Mapping[Site, Reads], *kinds: ReadKind) -> list[Site]:
    return [site for site, read in reads.items() if read.kind in kinds]


def required_trials(reads: Mapping[Site, Reads], counts: Collection[int]) -> Iterator[Changes]:
    """The trials that always run: each read by itself, and the filters all together.

    `counts` are the numbers that the model compared a filter's count with.
    """
    for site, read in reads.items():
        if read.kind is not ReadKind.NUMBER:
            yield from ({Varied(site): value} for value in _VALUES.get(read.kind, ()))
    # Pasting masks alone reads a dozen numbers, and they must agree with one another.
    if numbers := sites_of(reads, ReadKind.NUMBER):
        for value in _VALUES[ReadKind.NUMBER]:
            yield dict.fromkeys(map(Varied, numbers), value)
    if arrays := [Varied(site) for site, read in reads.items() if read.is_an_array]:
        yield from (dict.fromkeys(arrays, order) for order in (RISING, FALLING))
    if sites_of(reads, ReadKind.FILTER, ReadKind.COUNT):
        yield from ({EVERY_FILTER: amount} for amount in (CLOSED, HALF_OPEN, *_around(counts)))


def _around(numbers: Collection[float]) -> list[int]:
    return sorted({int(n) + step for n in numbers for step in (-1, 0, 1) if int(n) + step >= 1})


def further_trials(reads: Mapping[Site, Reads]) -> Iterator[Changes]:
    """Finer trials, likeliest first, to run for as long as they are cheap."""
    conditions = [Varied(site) for site in sites_of(reads, ReadKind.CONDITION)]
    filters = sites_of(reads, ReadKind.FILTER, ReadKind.COUNT)
    if len(conditions) > 1:
        yield dict.fromkeys(conditions, _FLIP)
    for site, read in reads.items():
        for number in range(min(read.count, _MOST_READS_VARIED)) if read.count > 1 else ():
            values = (CLOSED,) if read.kind is ReadKind.FILTER else _VALUES.get(read.kind, ())
            yield from ({Varied(site, number): value} for value in values)
    # A count that changes while its filter does not could skip a top-k that no image skips.
    for site in (sites_of(reads, ReadKind.FILTER) or filters) if len(filters) > 1 else ():
        yield from ({Varied(site): amount} for amount in (CLOSED, HALF_OPEN))
    for site in sites_of(reads, ReadKind.NUMBER):
        nearby = reads[site].nearby_numbers
        between = [(low + high) / 2 for low, high in pairwise(nearby)]
        tried = dict.fromkeys([*_VALUES[ReadKind.NUMBER], 0, 0.5, 1, 2, 3, *nearby, *between])
        yield from ({Varied(site): value} for value in tried if abs(value) <= 1e3)
    if filters:
        counts = _around([0, *(n for site in filters for n in reads[site].nearby_numbers)])
        yield from ({EVERY_FILTER: amount} for amount in (0.25, 0.75, *counts))
        yield from ({condition: _FLIP, EVERY_FILTER: CLOSED} for condition in conditions)
    if len(conditions) > 2:
        yield from (dict.fromkeys(pair, _FLIP) for pair in combinations(conditions, 2))
