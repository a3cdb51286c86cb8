"""Notices a layer that is written as element-wise work and a sum, as KANs and AdderNets are.

Each of its operators is free, but together they are a contraction with weights.
"""

import re
from typing import Any, NamedTuple

from torch import Tensor

from d2flops.recording.calls import KernelCall
from d2flops.recording.taint.table import StorageTable, TaintTable
from d2flops.recording.taint.weights import WeightValues

_SUM = re.compile(r"aten::((nan)?sum|mean|(linalg_vector_)?norm|logsumexp|a(max|min))")
_PRODUCTS = ("aten::mul", "aten::mul_")
_DIFFERENCES = ("aten::sub", "aten::add")
# Element-wise steps between the product and the sum, such as `abs`. A longer chain is other work.
_MOST_STEPS = 4


class _Terms(NamedTuple):
    """A tensor with one element for each pair of a weight and an activation."""

    module: str
    steps: int


class HandWrittenProducts:
    """Follows weight matrices through the element-wise operators of one run."""

    def __init__(self, taints: TaintTable, weight_values: WeightValues) -> None:
        self._taints, self._weight_values = taints, weight_values
        self._terms = StorageTable[_Terms]()

    def saw_weights(self, kernel: KernelCall, result: Any, module: str) -> None:
        """Start to follow the result of a kernel on weights, if it paired them with activations."""
        operator, tensors = kernel.operator, kernel.tensors
        if operator.name not in _PRODUCTS + _DIFFERENCES:
            return
        activations = next((tensor for tensor in tensors if self._taints.of(tensor)), None)
        has_a_matrix = any(map(self._weight_values.is_from_a_matrix, tensors))
        if activations is not None and has_a_matrix:
            # Adding a table of positions repeats no activation, and is no layer.
            if operator.name in _PRODUCTS or result.numel() > activations.numel():
                self._terms.set(result, _Terms(module, 0))

    def is_completed_by(self, kernel: KernelCall, result: Any, module: str) -> bool:
        """Whether it sums such pairs, made in the same module. Call it for each kernel."""
        if not self._terms.has_any(kernel.storage_ids):
            return False
        operator, terms = kernel.operator, self._terms.among(kernel.storage_ids)[0]
        is_elementwise = (operator.is_pointwise or operator.copies) and isinstance(result, Tensor)
        if is_elementwise and terms.steps < _MOST_STEPS:
            self._terms.set(result, terms._replace(steps=terms.steps + 1))
        return terms.module == module and _SUM.fullmatch(operator.name) is not None
