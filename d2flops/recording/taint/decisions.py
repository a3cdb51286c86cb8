"""Notes when the pixels first "decide": when a value computed from them sets a shape or a branch.

Work before that moment is the same for every image of that size. Work after it is value-dependent.
Writing through a mask's indices, as in `x[mask.nonzero()] = 0`, is not value-dependent: it changes
no shape, however many elements the mask selects.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from d2flops.recording.calls import KernelCall
from d2flops.recording.events import EventLog
from d2flops.recording.taint.table import StorageTable, TaintTable
from d2flops.torch_utils import private
from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import MASK_TYPES, flat_tensors

INDEXING = (Tensor.__getitem__, Tensor.__setitem__, functional.one_hot)
#: The functions that may select elements by a mask.
SELECTING = {Tensor.__getitem__, torch.where} | {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("nonzero", "argwhere", "masked_select")
}
_WRITES_THROUGH_INDICES = {Tensor.__setitem__, torch.index_put} | {
    getattr(Tensor, name + suffix)
    for name in "index_put index_fill index_add index_copy scatter masked_scatter".split()
    for suffix in ("", "_")
}
_MASKS_OUT = {
    f"aten::{name}{suffix}"
    for name in ("masked_fill", "index_fill", "index_put", "scatter", "where")
    for suffix in ("", "_")
}
_MAKES_FINITE = re.compile(r"aten::\w*(softmax|sigmoid|exp|tanh|clamp|nan_to_num)\w*")


class Decisions:
    """What the pixels have decided so far in one run.

    A selection, such as `x[mask]`, has a length that the pixels decide. That alone decides nothing:
    written back through its indices, it leaves every shape as it was. It becomes a decision when it
    goes into counted work, or anywhere that its length may be read.
    """

    def __init__(self, log: EventLog) -> None:
        #: Something derived from the pixels has decided a shape or a branch.
        self.decided = False
        #: The pixels came in or left by another way than a tensor, so any contraction may use them.
        self.pixels_untracked = True
        #: The tensors that are selections, and have decided nothing yet.
        self.selections = StorageTable[bool]()
        #: How many times a tainted value was read to be used as an index.
        self.indices_read = 0
        self._log = log
        self._reading: tuple[Any, Any, Any] | None = None

    def follow_selections(self, function: Any, arguments: Any, run: Callable[[], Any]) -> Any:
        """Run a torch function that may make or take a selection, while nothing is decided."""
        given = flat_tensors(arguments)
        takes_one = any(map(self.selections.of, given))
        if not takes_one and function not in SELECTING:
            return run()
        # Count it as a decision while it runs, and take that back if it proves to be none.
        self.decided, contractions = takes_one, self._log.contractions
        result = run()
        if not self.decided or self._log.contractions > contractions:
            return result
        if function in _WRITES_THROUGH_INDICES and not self.selections.of(given[0]):
            self.decided = False
        elif isinstance(result, Tensor) or function in SELECTING:
            outputs = flat_tensors([result])
            dense = {id(memory_of(tensor)) for tensor in given if not self.selections.of(tensor)}
            if dense.isdisjoint(id(memory_of(output)) for output in outputs):
                self.decided = False
                self.selections.set_all(result, True)
        return result

    def passed_to_hidden_code(self, value: Any) -> None:
        """Count any selection in `value` as a decision, since that code may read its length."""
        if self.selections.by_id and not self.decided:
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
        """Whether torch reads a value only to index with it or check its range. Counts the read."""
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


def _lengths(value: Any) -> list[int]:
    """How many items each tensor lists: along its first dimension, or a lone batch's second."""
    tensors = [tensor for tensor in tensors_in(value) if tensor.ndim and not tensor.is_nested]
    return [t.shape[1] if t.ndim == 3 and t.shape[0] == 1 else t.shape[0] for t in tensors]


def _shortened_lengths(result: Any, inputs: Any) -> list[int]:
    given = _lengths(inputs)
    return [n for n in _lengths(result) if n < max(given, default=0) and n not in given]


def may_be_filtered(result: Tensor, inputs: Any) -> bool:
    """Whether hidden code may be a filter, such as NMS: it returns indices, or fewer items."""
    holds_numbers = result.is_floating_point() or result.is_complex() or result.is_quantized
    holds_indices = not holds_numbers and result.element_size() > 1
    return holds_indices or bool(_shortened_lengths(result, inputs))


def kept_next_to_nothing(result: Any, inputs: Any) -> bool:
    """Whether at most one item is left. Of made-up values, a filter keeps none, one or all."""
    return any(length <= 1 for length in _shortened_lengths(result, inputs))


class Infinities:
    """The tainted tensors that may hold an infinity that the model wrote, to mask scores out.

    A test of any other tensor for infinity or NaN is a check for divergence, and decides nothing.
    """

    def __init__(self, taints: TaintTable) -> None:
        self._taints, self._holders = taints, StorageTable[bool]()

    def are_in(self, tensor: Tensor) -> bool:
        return bool(self._holders.of(tensor))

    def saw_kernel(self, kernel: KernelCall, result: Any) -> None:
        operator = kernel.operator
        if self._holders.has_any(kernel.storage_ids):
            holds_one = operator.formula is None and not _MAKES_FINITE.fullmatch(operator.name)
        else:
            holds_one = operator.name in _MASKS_OUT and any(map(self._is_infinite, kernel.args[1:]))
        for output in flat_tensors([result]) if holds_one else ():
            if output.is_floating_point() and self._taints.of(output):
                self._holders.set(output, True)

    def _is_infinite(self, value: Any) -> bool:
        is_a_scalar_tensor = isinstance(value, Tensor) and value.ndim == 0 and value.is_cpu
        if is_a_scalar_tensor and not self._taints.of(value):
            with private.no_dispatch():
                value = None if private.under_vmap() else value.item()
        return type(value) is float and not math.isfinite(value)
