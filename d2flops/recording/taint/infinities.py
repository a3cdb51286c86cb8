"""Follows the infinities that a model writes on purpose, to mask scores out.

A test for infinity or NaN is otherwise a check for divergence, which decides nothing.
"""

import math
import re
from typing import Any

from torch import Tensor

from d2flops.recording.calls import KernelCall
from d2flops.recording.taint.table import StorageTable, TaintTable
from d2flops.torch_utils import private
from d2flops.torch_utils.operators import flat_tensors

_WRITES = {
    f"aten::{name}{suffix}"
    for name in ("masked_fill", "index_fill", "index_put", "scatter", "where")
    for suffix in ("", "_")
}
_MAKES_FINITE = re.compile(r"aten::\w*(softmax|sigmoid|exp|tanh|clamp|nan_to_num)\w*")


class Infinities:
    """The tensors that were computed from the pixels and may hold such an infinity."""

    def __init__(self, taints: TaintTable) -> None:
        self._taints, self._holders = taints, StorageTable[bool]()

    def are_in(self, tensor: Tensor) -> bool:
        return bool(self._holders.of(tensor))

    def saw_kernel(self, kernel: KernelCall, result: Any) -> None:
        operator = kernel.operator
        if self._holders.has_any(kernel.storage_ids):
            holds_one = operator.formula is None and not _MAKES_FINITE.fullmatch(operator.name)
        else:
            holds_one = operator.name in _WRITES and any(map(self._is_infinite, kernel.args[1:]))
        for output in flat_tensors([result]) if holds_one else ():
            if output.is_floating_point() and self._taints.of(output):
                self._holders.set(output, True)

    def _is_infinite(self, value: Any) -> bool:
        is_a_scalar_tensor = isinstance(value, Tensor) and value.ndim == 0 and value.is_cpu
        if is_a_scalar_tensor and not self._taints.of(value):
            with private.no_dispatch():
                value = None if private.under_vmap() else value.item()
        return type(value) is float and not math.isfinite(value)
