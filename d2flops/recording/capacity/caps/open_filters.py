"""Finding the filters that nothing caps before counted work. Capacity is far from real there."""

from typing import Any, Literal

import torch
from torch import Tensor

from d2flops.recording.events import OpenFilter
from d2flops.recording.taint.storage_table import StorageTable
from d2flops.torch_utils.operators import Operator, flat_tensors
from d2flops.torch_utils.source_lines import running_line

_CAPPED: Literal["capped"] = "capped"


class OpenFilters:
    """Follows what each filter kept, until a top-k or a slice limits it."""

    def __init__(self) -> None:
        self._origins = StorageTable[OpenFilter | Literal["capped"]]()
        #: The filters whose elements reached a priced operator with no cap on the way.
        self.before_work: set[OpenFilter] = set()

    def saw_filter(self, keys: list[int], result: Any, kept: int, is_capped: bool) -> None:
        """A filter on the result of another has that one's origin."""
        origin = _CAPPED if is_capped else self._inherited(keys)
        self._set(result, origin or OpenFilter(running_line(), kept))

    def saw_kernel(
        self, operator: Operator, tensors: list[Tensor], keys: list[int], result: Any
    ) -> None:
        if operator.name == "aten::topk":
            self._set(result, _CAPPED)
            return
        if not self._origins.has_any(keys):
            return
        if isinstance(result, Tensor) and result.dtype is torch.bool:
            # A mask is as long as its largest operand, whatever its threshold or flags came from.
            keys = [
                key for key, t in zip(keys, tensors, strict=True) if t.numel() >= result.numel()
            ]
        if origin := self._inherited(keys):
            self._set(result, origin)
            if origin != _CAPPED and operator.formula is not None:
                self.before_work.add(origin)

    def saw_slice(self, tensor: Tensor, index: Any) -> None:
        """`kept[:k]` is a cap even when it cuts nothing off, and so is `order[:k]`."""
        origin = self._origins.of(tensor)
        parts = index if isinstance(index, tuple) else (index,)
        for dim, (part, size) in enumerate(zip(parts, tensor.shape, strict=False)):
            if isinstance(part, slice) and part.stop is not None:
                cuts_kept = isinstance(origin, OpenFilter) and (dim == 0 or size == origin.kept)
                if cuts_kept or (origin is None and not tensor.is_floating_point()):
                    self._origins.set(tensor, _CAPPED)

    def _inherited(self, keys: list[int]) -> OpenFilter | Literal["capped"] | None:
        origins = [origin for origin in map(self._origins.by_key.get, keys) if origin]
        return _CAPPED if _CAPPED in origins else next(iter(origins), None)

    def _set(self, result: Any, origin: OpenFilter | Literal["capped"]) -> None:
        for tensor in flat_tensors([result]):
            self._origins.set(tensor, origin)
