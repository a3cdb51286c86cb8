"""Noticing a layer that is written as element-wise work and a sum, as KANs and AdderNets are.

Each of its operators is free, but together they are a contraction with weights.
"""

import re
from typing import Any, NamedTuple

from torch import Tensor

from d2flops.recording.marks import Marks
from d2flops.recording.scopes import Scope
from d2flops.recording.weights import Weights, is_matrix
from d2flops.runtime.memory_table import MemoryTable
from d2flops.runtime.operators import Operator

_SUM = re.compile(r"aten::((nan)?sum|mean|(linalg_vector_)?norm|logsumexp|a(max|min))")
_PRODUCTS = ("aten::mul", "aten::mul_")
_DIFFERENCES = ("aten::sub", "aten::add")
# Element-wise steps between the two, such as `abs`. A longer chain is other work.
_MOST_STEPS = 4


class _Terms(NamedTuple):
    """A tensor with one element for each pair of a weight and an activation."""

    module: str
    steps: int


class HandWrittenProducts:
    """Follows weight matrices through the element-wise operators of one run."""

    def __init__(self, marks: Marks, weights: Weights) -> None:
        self._marks, self._parameter_keys = marks, weights.parameter_keys
        self._from_weights = MemoryTable[bool]()
        self._terms = MemoryTable[_Terms]()

    def is_completed_by(
        self, operator: Operator, tensors: list[Tensor], keys: list[int], result: Any, scope: Scope
    ) -> bool:
        """Note a kernel. Whether it sums terms that were made from weights and activations."""
        is_elementwise = operator.is_pointwise or operator.copies or "softmax" in operator.name
        if self._terms.has_any(keys):
            terms = next(filter(None, map(self._terms.by_key.get, keys)))
            if terms.module == scope.name and _SUM.fullmatch(operator.name):
                return True
            if is_elementwise and isinstance(result, Tensor) and terms.steps < _MOST_STEPS:
                self._terms.set(result, terms._replace(steps=terms.steps + 1))
        if is_elementwise and isinstance(result, Tensor):
            if self._from_weights.has_any(keys) or not self._parameter_keys.isdisjoint(keys):
                self._saw_weights(operator, tensors, keys, result, scope)
        return False

    def _saw_weights(
        self,
        operator: Operator,
        tensors: list[Tensor],
        keys: list[int],
        result: Tensor,
        scope: Scope,
    ) -> None:
        activations = [tensor for tensor in tensors if self._marks.of(tensor)]
        if not activations:
            self._from_weights.set(result, True)
            return
        has_a_matrix = any(
            is_matrix(tensor) and (key in self._parameter_keys or key in self._from_weights.by_key)
            for tensor, key in zip(tensors, keys, strict=True)
        )
        # Adding a table of positions repeats no activation, and is no layer.
        repeats_them = result.numel() > activations[0].numel()
        is_pairing = operator.name in _PRODUCTS or (operator.name in _DIFFERENCES and repeats_them)
        if has_a_matrix and is_pairing:
            self._terms.set(result, _Terms(scope.name, 0))
