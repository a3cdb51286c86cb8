"""Infers that a threshold at the k-th best score keeps k elements. Ties are left out."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from d2flops.costs.table import OperatorTable
from d2flops.recording.capacity.caps.facts import Cap, Facts, is_whole
from d2flops.recording.capacity.caps.masks import keeps_its_values

INFERENCES = OperatorTable()


class Ranked(NamedTuple):
    """A tensor's values were picked by rank from each row of `scores`. The largest has rank 1."""

    scores: Hashable
    rows: int
    row_length: int
    #: The ranks that each row holds, in order.
    ranks: range
    #: False for an unsorted top-k, where any place may hold any of the ranks.
    in_order: bool = True

    def of_column(self, view: Tensor) -> "Ranked | None":
        """The fact for a view that takes one column, or None for any other view."""
        width = len(self.ranks)
        steps = [step for size, step in zip(view.shape, view.stride(), strict=True) if size > 1]
        if not width or view.numel() != self.rows or any(step % width for step in steps):
            return None
        column = view.storage_offset() % width
        return self._replace(ranks=self.ranks[column : column + 1]) if self.in_order else self


def _all_ranks(facts: Facts, scores: Tensor, dim: int | None, descending: bool) -> Iterator[Ranked]:
    """The fact for scores sorted along `dim`, if that is the last, or all together if None."""
    if scores.ndim and scores.numel() and dim in (None, -1, scores.ndim - 1):
        length = scores.numel() if dim is None else scores.shape[-1]
        ranks = range(1, length + 1) if descending else range(length, 0, -1)
        yield Ranked(facts.identity(scores), scores.numel() // length, length, ranks)


@INFERENCES.handles("sort")
def _sorted(facts: Facts, name: str, args: list[Any]) -> Iterator[Ranked]:
    dim, descending = args[-2:]  # the stable overload has one more argument before them
    if len(args) <= 4:
        yield from _all_ranks(facts, args[0], dim, descending)


@INFERENCES.handles("topk")
def _top(facts: Facts, name: str, args: list[Any]) -> Iterator[Ranked]:
    scores, k, dim, largest, is_sorted = args[:5]
    for fact in _all_ranks(facts, scores, dim, largest):
        yield fact._replace(ranks=fact.ranks[:k], in_order=is_sorted)


@INFERENCES.handles("kthvalue")
def _kth_smallest(facts: Facts, name: str, args: list[Any]) -> Iterator[Ranked]:
    scores, k, dim = args[:3]
    for fact in _all_ranks(facts, scores, dim, descending=False):
        yield fact._replace(ranks=fact.ranks[k - 1 : k])


@INFERENCES.handles("median")
def _median(facts: Facts, name: str, args: list[Any]) -> Iterator[Ranked]:
    for fact in _all_ranks(facts, args[0], args[1] if len(args) > 1 else None, descending=False):
        k = (fact.row_length + 1) // 2
        yield fact._replace(ranks=fact.ranks[k - 1 : k])


@INFERENCES.handles("min max")
def _extreme(facts: Facts, name: str, args: list[Any]) -> Iterator[Ranked]:
    fact = facts.get(args[0], Ranked)
    if fact and fact.ranks and fact.rows == 1 and len(args) == 1 and is_whole(args[0]):
        rank = (max if name == "aten::min" else min)(fact.ranks[0], fact.ranks[-1])
        yield fact._replace(ranks=range(rank, rank + 1), in_order=True)


@INFERENCES.handles("clone _to_copy")
def _copy(facts: Facts, name: str, args: list[Any]) -> Iterator[Ranked]:
    fact = facts.get(args[0], Ranked)
    if fact and keeps_its_values(name, args):
        yield from filter(None, [fact if is_whole(args[0]) else fact.of_column(args[0])])


def cap_at(facts: Facts, comparison: str, scores: Tensor, threshold: Ranked) -> Cap | None:
    """How many scores can pass a comparison with a threshold, if it was picked from them."""
    if facts.identity(scores) != threshold.scores:
        return None
    best, worst = sorted((threshold.ranks[0], threshold.ranks[-1]))
    each = worst if comparison in ("aten::ge", "aten::gt") else threshold.row_length - best + 1
    is_strict = comparison in ("aten::gt", "aten::lt")
    return Cap(threshold.rows * (each - 1 if is_strict else each))


_MIRRORED = {"aten::ge": "aten::le", "aten::gt": "aten::lt"}
_MIRRORED |= {right: left for left, right in _MIRRORED.items()}
ORDERINGS = frozenset(_MIRRORED)


@INFERENCES.handles("ge gt le lt")
def _against_a_tensor(facts: Facts, name: str, args: list[Any]) -> Iterator[Cap]:
    left, right = args[:2]
    for comparison, scores, threshold in ((name, left, right), (_MIRRORED[name], right, left)):
        fact = facts.get(threshold, Ranked)
        column = fact.of_column(threshold) if fact and isinstance(scores, Tensor) else None
        if column and (column.rows == 1 or threshold.shape == (*scores.shape[:-1], 1)):
            yield from filter(None, [cap_at(facts, comparison, scores, column)])
