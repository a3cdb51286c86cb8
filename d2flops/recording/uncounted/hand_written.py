"""Noticing a layer that is written as element-wise work and a sum, as KANs and AdderNets are.

Each of its operators is free, but together they are a contraction with weights.
"""

import re
from typing import Any, NamedTuple

from torch import Tensor

from d2flops.recording.taint.storage_table import StorageTable
from d2flops.recording.taint.table import TaintTable
from d2flops.recording.taint.weights import WeightValues
from d2flops.torch_utils.operators import Operator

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

    def __init__(self, taints: TaintTable, weight_values: WeightValues) -> None:
        self._taints, self._weight_values = taints, weight_values
        self._terms = StorageTable[_Terms]()

    def saw_weights(
        self, operator: Operator, tensors: list[Tensor], result: Any, module: str
    ) -> None:
        """A kernel has run on values that come from the weights."""
        if operator.name not in _PRODUCTS + _DIFFERENCES:
            return
        activations = next((tensor for tensor in tensors if self._taints.of(tensor)), None)
        has_a_matrix = any(map(self._weight_values.is_from_a_matrix, tensors))
        if activations is not None and has_a_matrix:
            # Adding a table of positions repeats no activation, and is no layer.
            if operator.name in _PRODUCTS or result.numel() > activations.numel():
                self._terms.set(result, _Terms(module, 0))

    def is_completed_by(
        self, operator: Operator, keys: list[int], result: Any, module: str
    ) -> bool:
        """Note a kernel. Whether it sums terms that its module made of weights and activations."""
        if not self._terms.has_any(keys):
            return False
        terms = next(filter(None, map(self._terms.by_key.get, keys)))
        is_elementwise = (operator.is_pointwise or operator.copies) and isinstance(result, Tensor)
        if is_elementwise and terms.steps < _MOST_STEPS:
            self._terms.set(result, terms._replace(steps=terms.steps + 1))
        return terms.module == module and _SUM.fullmatch(operator.name) is not None
