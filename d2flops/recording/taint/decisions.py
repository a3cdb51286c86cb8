"""Whether the pixels have decided anything yet, which splits fixed from value-dependent work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from d2flops.recording.event_log import EventLog
from d2flops.recording.taint.storage_table import StorageTable
from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import flat_tensors

MASK_TYPES = (torch.bool, torch.uint8)
INDEXING = (Tensor.__getitem__, Tensor.__setitem__, functional.one_hot)
#: The functions that may select elements by a mask.
SELECTING = frozenset(
    [Tensor.__getitem__, torch.where]
    + [
        getattr(o, name)
        for o in (torch, Tensor)
        for name in ("nonzero", "argwhere", "masked_select")
    ]
)
_WRITES_THROUGH_INDICES = frozenset(
    [Tensor.__setitem__, torch.index_put]
    + [
        getattr(Tensor, name + suffix)
        for name in "index_put index_fill index_add index_copy scatter masked_scatter".split()
        for suffix in ("", "_")
    ]
)


class Decisions:
    """What the pixels have settled so far in one run.

    A selection, such as `x[mask]`, has a length that the pixels decide. That alone decides nothing:
    written back through its indices, it leaves every shape as it was. It becomes a decision when it
    goes into counted work, or anywhere that its length may be read.
    """

    def __init__(self, event_log: EventLog) -> None:
        #: Something derived from the pixels has decided a shape or a branch.
        self.decided = False
        #: The pixels are, or have been, out of torch's sight. Any contraction may hold them.
        self.pixels_lost = True
        #: The tensors that are selections, and have decided nothing yet.
        self.selections = StorageTable[bool]()
        #: How many times a marked value was read to be used as an index.
        self.indices_read = 0
        self._event_log = event_log
        self._reading: tuple[Any, Any, Any] | None = None

    def follow_selections(self, function: Any, arguments: Any, run: Callable[[], Any]) -> Any:
        """Run a torch function that may make or take a selection, while nothing is decided."""
        given = flat_tensors(arguments)
        takes_one = any(map(self.selections.of, given))
        if not takes_one and function not in SELECTING:
            return run()
        self.decided, contractions = takes_one, self._event_log.contractions
        result = run()
        if not self.decided or self._event_log.contractions > contractions:
            return result
        if function in _WRITES_THROUGH_INDICES and not self.selections.of(given[0]):
            self.decided = False
        elif isinstance(result, Tensor) or function in SELECTING:
            outputs = flat_tensors([result])
            dense = {id(memory_of(tensor)) for tensor in given if not self.selections.of(tensor)}
            if dense.isdisjoint(id(memory_of(output)) for output in outputs):
                self.decided = False
                for output in outputs:
                    self.selections.set(output, True)
        return result

    def handed_over(self, value: Any) -> None:
        """These tensors go to code whose reading of their lengths we may not see."""
        if self.selections.by_key and not self.decided:
            self.decided = any(map(self.selections.of, tensors_in(value)))

    def run_reading(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a function that may read a tensor's value, and remember meanwhile which it is."""
        self._reading = function, args, kwargs
        try:
            return function(*args, **kwargs)
        finally:
            self._reading = None

    def is_reading_a_number(self) -> bool:
        """Whether the value being read is the very result of `item`, `float` or `int`."""
        return self._reading is not None and self._reading[0] not in INDEXING

    def read_as_an_index(self) -> bool:
        """Note a read. Whether torch makes it only to pick an element or to check its range."""
        if self._reading is None or self.is_reading_a_number():
            return False
        function, args, kwargs = self._reading
        if function is functional.one_hot:
            return (args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) != -1
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        bounds = [(p.start, p.stop, p.step) for p in parts if isinstance(p, slice)]
        flags = [p for p in parts if isinstance(p, Tensor) and p.dtype in MASK_TYPES]
        is_an_index = not flat_tensors(bounds) and not flags
        self.indices_read += is_an_index
        return is_an_index
