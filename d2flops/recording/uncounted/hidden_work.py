"""Noticing work that torch's dispatcher never shows, so that it is named and not counted as 0.

Extensions, NumPy and other threads leave traces: an operand that no visible operator read, or a
result that none wrote.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from d2flops.costs import CountedOp
from d2flops.recording.calls import Scope, Scopes
from d2flops.recording.event_log import EventLog
from d2flops.recording.events import Event, UncountedOp, is_work
from d2flops.recording.taint.storage_table import StorageTable
from d2flops.recording.taint.weight_storages import WeightStorages, is_matrix
from d2flops.recording.uncounted.watches import Watches
from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import Operator, flat_tensors


@dataclass
class _Function:
    """What has been seen of a running autograd function or C++ operator."""

    allocated: bool = False
    #: It handed a matrix to outside code, or used memory that no visible operator wrote.
    hid_work: bool = False


class HiddenWork:
    """Runs modules and foreign functions, and says whether each did work out of sight."""

    def __init__(self, event_log: EventLog, scopes: Scopes, weights: WeightStorages) -> None:
        self._event_log, self._scopes, self._weights = event_log, scopes, weights
        self._watches = Watches()
        #: The running modules that have handed a weight matrix to NumPy or to a raw pointer.
        self._exporters: set[Scope] = set()
        self._functions: list[_Function] = []
        #: Memory that a running function allocated, and that no visible operator has written.
        self._unwritten = StorageTable[bool]()

    def saw_kernel(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        tensors: list[torch.Tensor],
        keys: list[int],
        result: Any,
    ) -> None:
        if not self._watches.by_key.keys().isdisjoint(keys):
            self._watches.note(operator, tensors, keys, result)
        if not self._functions:
            return
        function = self._functions[-1]
        if operator.allocates:
            function.allocated = True
            if operator.leaves_uninitialised and result.numel() > 1:
                self._unwritten.set(result, True)
        elif self._unwritten.has_any(keys):
            for target in operator.written(args, kwargs) if operator.mutates else ():
                self._unwritten.forget(id(memory_of(target)))
            function.hid_work |= self._unwritten.has_any(keys)

    def _accounted_for(self, value: Any) -> bool:
        """Stop following these tensors. Whether any of them was never visibly written."""
        keys = [id(memory_of(t)) for t in tensors_in(value)] if self._unwritten.by_key else []
        found = self._unwritten.has_any(keys)
        for key in keys:
            self._unwritten.forget(key)
        return found

    def saw_export(self, tensor: torch.Tensor, is_from_weights: bool) -> None:
        scope = self._scopes.innermost
        is_a_weight = is_from_weights or id(memory_of(tensor)) in self._weights.owners
        if scope and is_a_weight and is_matrix(tensor):
            self._exporters.add(scope)
        if self._functions and tensor.is_floating_point() and is_matrix(tensor):
            self._functions[-1].hid_work = True

    @contextmanager
    def priced_call(self, inputs: Any) -> Iterator[None]:
        """A call with a price accounts for its inputs, and for all that it hides."""
        self._watches.note_priced(inputs)
        self._accounted_for(inputs)
        outer, self._functions = self._functions, []
        try:
            yield
        finally:
            self._functions = outer

    def saw_other_thread(self, name: str, module: nn.Module) -> None:
        """A module runs in a thread of the model's own, where torch's modes do not reach."""
        if self._weights.of(module):
            self._event_log.add(UncountedOp(name, type(module).__name__))

    def run_function(self, inputs: list[Any], run: Callable[[], Any]) -> tuple[Any, bool]:
        """The result of an autograd function or a C++ operator, and whether it hid work."""
        operands = [t for t in flat_tensors(inputs) if t.is_floating_point() and t.numel() > 1]
        if not operands:
            return run(), False
        largest, start, function = max(operands, key=torch.numel), len(self._event_log), _Function()
        matrices = [tensor for tensor in operands if is_matrix(tensor)]
        watches = [self._watches.start(tensor) for tensor in (largest, *matrices)]
        self._functions.append(function)
        try:
            result = run()
        finally:
            self._functions.pop()
            self._watches.stop(watches)
        largest_was_read, *others_were_read = (watch.explains(result) for watch in watches)
        return result, (
            self._accounted_for(result)
            or function.hid_work
            or (not largest_was_read and not self._event_log.has_work_since(start))
            # An operand may be unread because it is only saved for the backward pass. With a
            # buffer to write to, a hidden kernel is the likelier cause.
            or (function.allocated and not all(others_were_read))
        )

    def run_backward(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        """The same for a function's backward pass, which may rightly leave a gradient unread."""
        self._functions.append(function := _Function())
        try:
            result = run()
        finally:
            self._functions.pop()
        return result, self._accounted_for(result) or function.hid_work

    def run_module(self, scope: Scope, run: Callable[[], Any]) -> tuple[Any, bool]:
        """The result of a module, and whether it hid work."""
        start = len(self._event_log)
        watches = [self._watches.start(weight) for weight in self._weights.of(scope.module)]
        try:
            result = run()
        finally:
            self._watches.stop(watches)
        if scope in self._exporters:
            self._exporters.remove(scope)
            return result, not any(_is_own_work(e, scope) for e in self._event_log.since(start))
        if all(watch.explains(result) for watch in watches) or self._event_log.has_work_since(
            start
        ):
            return result, False
        # A layer may rightly skip its weights when it is given nothing.
        return result, all(tensor.numel() for tensor in tensors_in((scope.args, scope.kwargs)))


def _is_own_work(event: Event, scope: Scope) -> bool:
    return is_work(event) and (type(event) is not CountedOp or event.module == scope.name)


def operators_hidden_in(script: torch.jit.ScriptModule) -> list[str]:
    """The contractions that `optimize_for_inference` has taken out of the dispatcher."""
    return re.findall(r"prim::mkldnn_convolution", str(getattr(script, "graph", "")))
