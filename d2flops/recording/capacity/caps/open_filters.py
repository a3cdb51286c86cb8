"""Finds filters, such as `x[mask]`, whose elements reach counted work with no top-k or slice.

Capacity mode lets such a filter keep everything, which no real image comes near.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from d2flops.recording.calls import KernelCall
from d2flops.recording.events import OpenFilter
from d2flops.recording.taint.table import StorageTable
from d2flops.torch_utils.source_lines import running_line

_CAPPED: Literal["capped"] = "capped"
#: The filter that set a tensor's length, unless a cap has limited it since.
_Origin = OpenFilter | Literal["capped"]


class OpenFilters:
    """Follows what each filter kept, until a top-k or a slice limits it."""

    def __init__(self) -> None:
        self._origins = StorageTable[_Origin]()
        #: The filters whose elements reached a priced operator with no cap on the way.
        self.before_work: set[OpenFilter] = set()

    def saw_filter(self, ids: list[int], result: Any, kept: int, is_capped: bool) -> None:
        """Start to follow a filter's result. One that filters another's has that one's origin."""
        origin = _CAPPED if is_capped else self._inherited(ids)
        self._origins.set_all(result, origin or OpenFilter(running_line(), kept))

    def saw_kernel(self, kernel: KernelCall, result: Any) -> None:
        operator, ids = kernel.operator, kernel.storage_ids
        if operator.name == "aten::topk":
            self._origins.set_all(result, _CAPPED)
            return
        if not self._origins.has_any(ids):
            return
        if isinstance(result, Tensor) and result.dtype is torch.bool:
            # A mask is as long as its largest operand, whatever its threshold or flags came from.
            operands = zip(ids, kernel.tensors, strict=True)
            ids = [key for key, tensor in operands if tensor.numel() >= result.numel()]
        if origin := self._inherited(ids):
            self._origins.set_all(result, origin)
            if origin != _CAPPED and operator.formula is not None:
                self.before_work.add(origin)

    def saw_slice(self, tensor: Tensor, index: Any) -> None:
        """Note `tensor[index]`. `kept[:k]` and `order[:k]` are caps, even if they cut nothing."""
        origin = self._origins.of(tensor)
        parts = index if isinstance(index, tuple) else (index,)
        for dim, (part, size) in enumerate(zip(parts, tensor.shape, strict=False)):
            if isinstance(part, slice) and part.stop is not None:
                cuts_kept = isinstance(origin, OpenFilter) and (dim == 0 or size == origin.kept)
                if cuts_kept or (origin is None and not tensor.is_floating_point()):
                    self._origins.set(tensor, _CAPPED)

    def _inherited(self, ids: list[int]) -> _Origin | None:
        origins = self._origins.among(ids)
        return _CAPPED if _CAPPED in origins else next(iter(origins), None)
