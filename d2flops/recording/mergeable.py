"""Notices parallel convolutions that are merged into one for deployment, as RepVGG's are.

They read the same tensor, and their outputs are summed with nothing but scaling in between.
"""

import re
from typing import Any, NamedTuple

from torch import Tensor

from d2flops.recording.calls import KernelCall
from d2flops.recording.taint.table import StorageTable, TaintTable

_SUMS = frozenset({"aten::add", "aten::add_"})
_SCALING = re.compile(r"aten::(\w*batch_norm\w*|(mul|div|sub)_?)")


class _Branch(NamedTuple):
    """A tensor that is still linear in a convolution's output."""

    #: Equal for convolutions that read the same tensor in the same way.
    source: tuple[Any, ...]
    kernel_size: tuple[int, ...]


class MergeableBranches:
    """Follows the convolutions of one run to where their outputs stop being linear."""

    def __init__(self, taints: TaintTable) -> None:
        self._taints = taints
        self._branches = StorageTable[_Branch]()
        #: A token for each convolution's input, since the id of freed memory is used again.
        self._inputs = StorageTable[object]()

    def are_summed_by(self, kernel: KernelCall, result: Any) -> bool:
        """Whether it adds up two branches that would cost less as one. Call it for each kernel."""
        operator, ids = kernel.operator, kernel.storage_ids
        if operator.name == "aten::convolution":
            self._saw_convolution(kernel.args, result)
            return False
        branches = self._branches.among(ids)
        if operator.may_write and ids:
            self._inputs.forget(ids[0])
            self._branches.forget(ids[0])
        if not branches or not self._is_linear(operator.name, kernel.tensors):
            return False
        first, last = branches[0], branches[-1]
        output = result if isinstance(result, Tensor) else result[0]
        if len(branches) == 1 or first is last or first.source != last.source:
            self._branches.set(output, last)
            return False
        merged = tuple(map(max, first.kernel_size, last.kernel_size))
        self._branches.set(output, _Branch(first.source, merged))
        # 1x3 and 3x1 would cost more as one 3x3.
        return merged in (first.kernel_size, last.kernel_size)

    def _is_linear(self, name: str, tensors: list[Tensor]) -> bool:
        """Whether it is a sum, or scales one tensor that was computed from the pixels."""
        if _SCALING.fullmatch(name):
            return sum(bool(self._taints.of(tensor)) for tensor in tensors) == 1
        return name in _SUMS

    def _saw_convolution(self, args: Any, result: Tensor) -> None:
        features, weight, _, stride, _, dilation, transposed, _, groups = args
        if transposed or max(dilation) > 1:
            return
        if (token := self._inputs.of(features)) is None:
            self._inputs.set(features, token := object())
        view = features.storage_offset(), features.shape, features.stride()
        source = token, view, result.shape, tuple(stride), groups
        self._branches.set(result, _Branch(source, tuple(weight.shape[2:])))
