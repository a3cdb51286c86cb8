"""Stores facts about tensors whose values are unknown, such as "at most 100 elements are true".

The other files here each have a table of `INFERENCES`. An inference takes the `Facts`, an
operator's name and its arguments in order, and yields the facts that hold for the first result.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from d2flops.recording.taint.table import StorageTable, Taint, TaintTable
from d2flops.torch_utils.objects import is_plain, memory_of

Fact = TypeVar("Fact")


class Cap(NamedTuple):
    """No more than this many of a tensor's elements are other than zero."""

    most: int


class CopyOf(NamedTuple):
    """A tensor holds the same values as the one with this `Facts.identity`."""

    source: Hashable


class _Contents:
    """Stands for what a storage holds, until it is written to."""


def is_whole(tensor: Tensor) -> bool:
    """Whether the tensor covers all of its storage, in order."""
    size = tensor.numel() * tensor.element_size()
    return is_plain(tensor) and tensor.is_contiguous() and size == memory_of(tensor).nbytes()


def _repeats_elements(tensor: Tensor) -> bool:
    """Whether it sees an element twice, as an expanded view or overlapping windows do."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


class Facts:
    """The facts of one run. Each sits on a storage, and holds for the views that repeat nothing."""

    def __init__(self, taints: TaintTable) -> None:
        self.taints = taints
        self._table = StorageTable[dict[type, Any]]()

    def get(self, tensor: Any, kind: type[Fact]) -> Fact | None:
        known = self._table.of(tensor) if isinstance(tensor, Tensor) else None
        if known is None or kind not in known or _repeats_elements(tensor):
            return None
        return known[kind]

    def add(self, tensor: Tensor, fact: Any) -> None:
        if not is_plain(tensor):
            return
        known = self._table.of(tensor) or {}
        if isinstance(fact, Cap) and Cap in known:
            fact = min(fact, known[Cap])
        self._table.set(tensor, known | {type(fact): fact})

    def forget(self, tensor: Tensor) -> None:
        """Drop the facts of a tensor that is being written to."""
        self._table.forget(id(memory_of(tensor)))

    def identity(self, tensor: Tensor) -> Hashable:
        """A key that two tensors share only if they hold the same values in the same order."""
        if (copy := self.get(tensor, CopyOf)) and is_whole(tensor):
            return copy.source
        contents = self.get(tensor, _Contents) or _Contents()
        self.add(tensor, contents)
        if not is_plain(tensor):
            return contents
        layout = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
        return contents, tensor.storage_offset(), layout

    def most_true(self, mask: Tensor) -> int:
        """The most elements of a tensor that can be other than zero."""
        holds_a_limit = self.taints.of(mask) in (None, Taint.LIMITED)
        most = int(mask.count_nonzero()) if holds_a_limit else mask.numel()
        return min(most, cap.most) if (cap := self.get(mask, Cap)) else most
