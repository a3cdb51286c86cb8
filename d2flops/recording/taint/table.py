"""Attaches values, such as taints, to the storage of tensors, so that views share them."""

import enum
import weakref
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor

from d2flops.torch_utils.objects import memory_of
from d2flops.torch_utils.operators import flat_tensors

Value = TypeVar("Value")


class StorageTable(Generic[Value]):
    """A value for each storage that was given one, for as long as the storage lives."""

    def __init__(self) -> None:
        #: By the id of the storage, which is `id(memory_of(tensor))`.
        self.by_id: dict[int, Value] = {}
        self._references: dict[int, Any] = {}

    def of(self, tensor: Tensor) -> Value | None:
        return self.by_id.get(id(memory_of(tensor)))

    def set(self, tensor: Tensor, value: Value) -> None:
        memory = memory_of(tensor)
        key = id(memory)
        if key not in self.by_id:
            # The callback runs no Python code, where a Ctrl-C would be swallowed. It is called
            # with the reference, which serves as `pop`'s default.
            self._references[key] = weakref.ref(memory, partial(self.by_id.pop, key))
        self.by_id[key] = value

    def set_all(self, result: Any, value: Value) -> None:
        for tensor in flat_tensors([result]):
            self.set(tensor, value)

    def forget(self, storage_id: int) -> None:
        self.by_id.pop(storage_id, None)

    def has_any(self, storage_ids: list[int]) -> bool:
        return not self.by_id.keys().isdisjoint(storage_ids) if self.by_id else False

    def among(self, storage_ids: list[int]) -> list[Value]:
        """The values of those storages that have one, in order."""
        return list(filter(None, map(self.by_id.get, storage_ids)))


class Taint(enum.IntEnum):
    """What is known of a tensor that was computed from the pixels. Measured mode uses the first."""

    #: Nothing. In capacity mode its memory does not hold its values.
    UNKNOWN = 1
    #: It is an unknown condition, cast to numbers.
    MASK = 2
    #: It is what `unique` returned.
    DISTINCT = 3
    #: Its memory holds made-up values, which real arithmetic keeps consistent.
    ASSUMED = 4
    #: It holds how many elements pass a filter, or a value that follows from that alone.
    COUNT = 5
    #: It is `unknown_mask & real_mask`, and its memory holds the real mask.
    LIMITED = 6


#: A tensor without a taint is "real": it is the same whatever the pixels are.
TaintTable = StorageTable[Taint]
