"""Remembering what containers, slots and NumPy arrays hold, and putting that back."""

import operator
from collections import OrderedDict, deque
from itertools import accumulate, chain, repeat
from typing import Any

import numpy as np

from d2flops.torch_utils.objects import EMPTY_SLOT, slots_of

# Nothing announces a write to an array, so each is copied beforehand, and compared after each run.
_MOST_ARRAY_BYTES = 64 << 20


def _plain_class(container: Any) -> Any:
    """Its built-in base. A subclass's own methods may convert values or forbid writing."""
    return next(c for c in (OrderedDict, dict, list, set, deque) if isinstance(container, c))


def _members(container: Any) -> list[Any]:
    """What it holds, as a flat list. A dict's keys and values alternate."""
    cls = _plain_class(container)
    return [*chain(*cls.items(container))] if issubclass(cls, dict) else [*cls.__iter__(container)]


def _are_the_same(these: list[Any], those: list[Any]) -> bool:
    """Compare by identity, since `==` would compare the values of tensors."""
    return len(these) == len(those) and all(map(operator.is_, these, those))


class ContainerContents:
    """What some dicts, lists, sets and deques held."""

    def __init__(self, containers: list[Any]) -> None:
        self._empty = [container for container in containers if not len(container)]
        self._filled = [(c, _members(c)) for c in containers if len(c)]
        self._dicts = [c for c, _ in self._filled if isinstance(c, dict)]
        self._others = [c for c, _ in self._filled if not isinstance(c, dict)]
        self._everything = self._current()

    def _current(self) -> list[Any]:
        """The members of all the filled containers in one list, which is quick to compare."""
        keys, values = map(dict.keys, self._dicts), map(dict.values, self._dicts)
        # A None ends each one, or an item that moved from one list to the next would not show.
        others = chain.from_iterable(zip(self._others, repeat([None]), strict=False))
        return [*chain(*keys, *values, *others)]

    def restore(self) -> None:
        for container in filter(len, self._empty):
            _plain_class(container).clear(container)
        if not _are_the_same(self._current(), self._everything):
            for container, members in self._filled:
                if not _are_the_same(_members(container), members):
                    _refill(container, members)


def _refill(container: Any, members: list[Any]) -> None:
    cls = _plain_class(container)
    cls.clear(container)
    if issubclass(cls, dict):
        for key, value in zip(members[::2], members[1::2], strict=True):
            cls.__setitem__(container, key, value)
    else:
        (cls.update if cls is set else cls.extend)(container, members)


class SlotContents:
    """What some objects held in their `__slots__`."""

    def __init__(self, objects: list[Any]) -> None:
        self._saved = [(owner, slots_of(owner)) for owner in objects]

    def restore(self) -> None:
        for owner, saved in self._saved:
            for slot, value in slots_of(owner).items():
                if value is saved.get(slot, value):
                    continue
                if saved[slot] is EMPTY_SLOT:
                    slot.__delete__(owner)
                else:
                    slot.__set__(owner, saved[slot])


class ArrayContents:
    """The values of some NumPy arrays: the smallest ones, up to a total size."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        writable = (a for a in arrays if a.flags.writeable and not isinstance(a, np.memmap))
        views = sorted((a.view(np.ndarray) for a in writable), key=lambda view: view.nbytes)
        totals = accumulate(view.nbytes for view in views)
        self._saved = [
            (view, view.copy())
            for view, total in zip(views, totals, strict=True)
            if total <= _MOST_ARRAY_BYTES
        ]

    def restore(self) -> None:
        for view, saved in self._saved:
            if view.tobytes() != saved.tobytes():
                view[...] = saved
