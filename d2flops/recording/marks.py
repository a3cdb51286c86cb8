"""Which memory derives from the pixels. A mark sits on the storage, so views share it."""

import enum
import weakref
from typing import Any

import torch

from d2flops.runtime.objects import memory_of


class Mark(enum.IntEnum):
    """What is known of a tensor that derives from the pixels."""

    #: Derived from the pixels. In capacity mode its memory means nothing.
    UNKNOWN = 1
    # The others are for capacity mode.
    #: An unknown condition, cast to numbers.
    MASK = 2
    #: What `unique` returned.
    DISTINCT = 3
    #: A few stand-in values, kept consistent by real arithmetic.
    ASSUMED = 4
    #: How many elements pass a filter that keeps them all, or a value that follows from that.
    COUNT = 5
    #: An unknown condition and a known one. The memory holds the known one.
    LIMITED = 6
    #: Zeros, but for at most `Marks.caps` elements at unknown places.
    CAPPED = 7


HOLDS_VALUES = (Mark.ASSUMED, Mark.COUNT, Mark.LIMITED)


class Marks:
    """The mark of each storage that has one. A tensor without a mark is real."""

    def __init__(self) -> None:
        #: By the id of a storage, for as long as it lives.
        self.by_key: dict[int, Mark] = {}
        self.caps: dict[int, int] = {}
        self._watchers: dict[int, Any] = {}

    def of(self, tensor: torch.Tensor) -> Mark | None:
        return self.by_key.get(id(memory_of(tensor)))

    def set(self, tensor: torch.Tensor, mark: Mark = Mark.UNKNOWN) -> None:
        memory = memory_of(tensor)
        key = id(memory)
        if key not in self.by_key:
            self._watchers[key] = weakref.ref(memory, lambda _: self.forget(key))
        self.by_key[key] = mark

    def cap(self, tensor: torch.Tensor, most: int) -> None:
        self.set(tensor, Mark.CAPPED)
        self.caps[id(memory_of(tensor))] = most

    def forget(self, key: int) -> None:
        self.caps.pop(key, None)
        self.by_key.pop(key, None)
        self._watchers.pop(key, None)
