"""Whether the pixels have decided anything yet, which splits fixed from value-dependent work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from d2flops.runtime.operators import flat_tensors

MASK_TYPES = (torch.bool, torch.uint8)


class Decisions:
    """What the pixels have settled so far in one run."""

    def __init__(self) -> None:
        #: Something derived from the pixels has decided a shape or a branch.
        self.decided = False
        #: The pixels are, or have been, out of torch's sight. Any contraction may hold them.
        self.pixels_lost = True
        self._indexing: tuple[Any, Any] | None = None

    def run_indexing(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a function inside which torch may read a value just to use it as an index."""
        self._indexing = function, args
        try:
            return function(*args, **kwargs)
        finally:
            self._indexing = None

    def is_reading_an_index(self) -> bool:
        """Whether torch is reading a value only to pick an element or to check its range."""
        if self._indexing is None:
            return False
        function, args = self._indexing
        if function is functional.one_hot:
            return len(args) < 2 or args[1] != -1
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        bounds = [(p.start, p.stop, p.step) for p in parts if isinstance(p, slice)]
        flags = [p for p in parts if isinstance(p, Tensor) and p.dtype in MASK_TYPES]
        return not flat_tensors(bounds) and not flags
