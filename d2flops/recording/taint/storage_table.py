"""Attaching values to tensors' memory, so that views share them."""

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor

from d2flops.torch_utils.objects import memory_of

Value = TypeVar("Value")


class StorageTable(Generic[Value]):
    """A value for each storage that was given one, for as long as the storage lives."""

    def __init__(self) -> None:
        #: By the id of the storage.
        self.by_key: dict[int, Value] = {}
        self._references: dict[int, Any] = {}

    def of(self, tensor: Tensor) -> Value | None:
        return self.by_key.get(id(memory_of(tensor)))

    def set(self, tensor: Tensor, value: Value) -> None:
        memory = memory_of(tensor)
        key = id(memory)
        if key not in self.by_key:
            # The callback runs no Python code, where a Ctrl-C would be swallowed. It is called
            # with the reference, which serves as `pop`'s default.
            self._references[key] = weakref.ref(memory, partial(self.by_key.pop, key))
        self.by_key[key] = value

    def forget(self, key: int) -> None:
        self.by_key.pop(key, None)

    def has_any(self, keys: list[int]) -> bool:
        return not self.by_key.keys().isdisjoint(keys) if self.by_key else False
