"""Noticing work that torch's dispatcher never shows, so that it is named and not counted as 0.

Extensions, NumPy and other threads leave one trace: an operand that no visible operator read.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from d2flops.costs import Charge
from d2flops.recording.entries import Entry, Gap, is_work
from d2flops.recording.ledger import Ledger
from d2flops.recording.scopes import Scope, Scopes
from d2flops.recording.watches import Watches
from d2flops.recording.weights import Weights, is_matrix
from d2flops.runtime.objects import memory_of, tensors_in
from d2flops.runtime.operators import Operator, flat_tensors


class HiddenWork:
    """Runs modules and foreign functions, and says whether each did work out of sight."""

    def __init__(self, ledger: Ledger, scopes: Scopes, weights: Weights) -> None:
        self._ledger, self._scopes, self._weights = ledger, scopes, weights
        self._watches = Watches()
        #: The running modules that have handed a weight matrix to NumPy or to a raw pointer.
        self._exporters: set[Scope] = set()

    def saw_kernel(
        self, operator: Operator, tensors: list[torch.Tensor], keys: list[int], result: Any
    ) -> None:
        if not self._watches.by_key.keys().isdisjoint(keys):
            self._watches.note(operator, tensors, keys, result)

    def saw_priced_call(self, inputs: Any) -> None:
        self._watches.note_priced(inputs)

    def saw_export(self, tensor: torch.Tensor) -> None:
        scope = self._scopes.innermost
        if scope and id(memory_of(tensor)) in self._weights.owners and is_matrix(tensor):
            self._exporters.add(scope)

    def saw_other_thread(self, name: str, module: nn.Module) -> None:
        """A module runs in a thread of the model's own, where torch's modes do not reach."""
        if self._weights.of(module):
            self._ledger.add(Gap(name, type(module).__name__))

    def run_function(self, inputs: list[Any], run: Callable[[], Any]) -> tuple[Any, bool]:
        """The result of an autograd function or a C++ operator, and whether it hid work."""
        operands = [t for t in flat_tensors(inputs) if t.is_floating_point() and t.numel() > 1]
        if not operands:
            return run(), False
        watch, start = self._watches.start(max(operands, key=torch.numel)), len(self._ledger)
        try:
            result = run()
        finally:
            self._watches.stop([watch])
        return result, not watch.explains(result) and not self._ledger.has_work_since(start)

    def run_module(self, scope: Scope, run: Callable[[], Any]) -> tuple[Any, bool]:
        """The result of a module, and whether it hid work."""
        start = len(self._ledger)
        watches = [self._watches.start(weight) for weight in self._weights.of(scope.module)]
        try:
            result = run()
        finally:
            self._watches.stop(watches)
        if scope in self._exporters:
            self._exporters.remove(scope)
            return result, not any(_is_own_work(e, scope) for e in self._ledger.since(start))
        if all(watch.explains(result) for watch in watches) or self._ledger.has_work_since(start):
            return result, False
        # A layer may rightly skip its weights when it is given nothing.
        return result, all(tensor.numel() for tensor in tensors_in((scope.args, scope.kwargs)))


def _is_own_work(entry: Entry, scope: Scope) -> bool:
    return is_work(entry) and (type(entry) is not Charge or entry.module == scope.name)


def operators_hidden_in(script: torch.jit.ScriptModule) -> list[str]:
    """The contractions that `optimize_for_inference` has taken out of the dispatcher."""
    return re.findall(r"prim::mkldnn_convolution", str(getattr(script, "graph", "")))
