"""Infers how many of the boxes that a training sampler picks can be foreground.

A sampler takes some positions where `labels == background`, and a limited number of others. When
the labels at those positions are later tested for foreground, only the others can pass.
"""

import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from d2flops.costs.table import OperatorTable
from d2flops.recording.capacity.caps.facts import Cap, Facts, is_whole
from d2flops.recording.capacity.caps.masks import alike_masks, keeps_its_values, positions_written
from d2flops.torch_utils.operators import MASK_TYPES

INFERENCES = OperatorTable()


class Test(NamedTuple):
    """A comparison with a constant, such as `== 0`."""

    comparison: str
    constant: float

    def accepts(self, value: float) -> bool:
        return bool(getattr(operator, self.comparison)(value, self.constant))

    def excludes(self, other: "Test") -> bool:
        """Whether no value passes both tests."""
        low, high = sorted((self.constant, other.constant))
        regions = (-float("inf"), low, (low + high) / 2, high, float("inf"))
        return not any(self.accepts(value) and other.accepts(value) for value in regions)


class PointsTo(NamedTuple):
    """A tensor is a list of indices, or a mask, that picks from the labels with this identity."""

    labels: Hashable
    #: For each test, the most picked labels that can fail it.
    exceptions: dict[Test, int]


class Mostly(NamedTuple):
    """A tensor holds labels. For each test, no more than so many of them fail it."""

    exceptions: dict[Test, int]


def _pointer(facts: Facts, tensor: Any) -> PointsTo | None:
    """Its `PointsTo`, if any. A mask points by position, so a part of a mask has none."""
    fact = facts.get(tensor, PointsTo)
    return fact if fact and (tensor.dtype not in MASK_TYPES or is_whole(tensor)) else None


@INFERENCES.handles("eq ne ge gt le lt")
def _compare(facts: Facts, name: str, args: list[Any]) -> Iterator[PointsTo | Cap]:
    labels, constant = args[:2]
    if type(constant) not in (int, float) or labels.ndim != 1:
        return
    test = Test(name.removeprefix("aten::"), constant)
    yield PointsTo(facts.identity(labels), {test: 0})
    if fact := facts.get(labels, Mostly):
        yield from (Cap(most) for known, most in fact.exceptions.items() if known.excludes(test))


@INFERENCES.handles("nonzero")
def _positions(facts: Facts, name: str, args: list[Any]) -> Iterator[PointsTo]:
    if args[0].ndim == 1 and args[0].dtype in MASK_TYPES and (fact := _pointer(facts, args[0])):
        yield fact


@INFERENCES.handles("index")
def _pick(facts: Facts, name: str, args: list[Any]) -> Iterator[PointsTo | Mostly]:
    source, (index, *more) = args[:2]
    if more or source.ndim != 1:
        return
    if (picker := _pointer(facts, index)) and picker.labels == facts.identity(source):
        yield Mostly(picker.exceptions)
    if source.dtype not in MASK_TYPES and (fact := facts.get(source, PointsTo)):
        # An index may pick one exception many times, so only the tests with none still hold.
        yield PointsTo(fact.labels, {test: 0 for test, n in fact.exceptions.items() if not n})


def _joined(pointers: list[PointsTo | None], sizes: list[int]) -> Iterator[PointsTo]:
    """The fact for a union of parts of these `sizes`. What is not known to pass a test fails it."""
    labels = next((pointer.labels for pointer in reversed(pointers) if pointer), None)
    known = [p.exceptions if p and p.labels == labels else {} for p in pointers]
    tests = {test for exceptions in known for test in exceptions}
    parts = list(zip(known, sizes, strict=True))
    if tests:
        yield PointsTo(labels, {t: sum(min(e.get(t, n), n) for e, n in parts) for t in tests})


@INFERENCES.handles("cat")
def _concatenate(facts: Facts, name: str, args: list[Any]) -> Iterator[PointsTo]:
    lists = args[0]
    if all(indices.ndim == 1 and indices.dtype not in MASK_TYPES for indices in lists):
        yield from _joined([_pointer(facts, i) for i in lists], [i.numel() for i in lists])


@INFERENCES.handles("bitwise_or logical_or")
def _either(facts: Facts, name: str, args: list[Any]) -> Iterator[PointsTo]:
    masks = alike_masks(name, args)
    if any(pointers := [_pointer(facts, mask) for mask in masks]):
        yield from _joined(pointers, list(map(facts.most_true, masks)))


@INFERENCES.handles("index_put_ index_put scatter_ scatter index_fill_ index_fill")
def _set_by_index(facts: Facts, name: str, args: list[Any]) -> Iterator[PointsTo]:
    mask = args[0]
    if mask.ndim == 1 and (places := positions_written(name, args)):
        pointers = [_pointer(facts, mask), _pointer(facts, places[0])]
        if any(pointers):
            yield from _joined(pointers, [facts.most_true(mask), places[0].numel()])


@INFERENCES.handles("clone _to_copy")
def _copy(facts: Facts, name: str, args: list[Any]) -> Iterator[PointsTo | Mostly]:
    is_same_type = name == "aten::clone" or args[1] in (None, args[0].dtype)
    if is_same_type and (pointer := _pointer(facts, args[0])):
        yield pointer
    if keeps_its_values(name, args) and (fact := facts.get(args[0], Mostly)):
        yield fact
