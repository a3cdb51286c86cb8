"""Following the values that come from the parameters and not from the pixels."""

from typing import Any

from torch import Tensor

from d2flops.recording.event_log import EventLog
from d2flops.recording.events import WeightBranch
from d2flops.recording.taint.decisions import MASK_TYPES
from d2flops.recording.taint.storage_table import StorageTable
from d2flops.recording.taint.table import TaintTable
from d2flops.recording.taint.weight_storages import WeightStorages, is_matrix
from d2flops.torch_utils.objects import memory_of
from d2flops.torch_utils.operators import Operator, flat_tensors
from d2flops.torch_utils.source_lines import running_line


class WeightValues:
    """Notes where they decide a shape or a branch. A count then holds only for these weights."""

    def __init__(self, event_log: EventLog, taints: TaintTable, weights: WeightStorages) -> None:
        self._event_log, self._taints, self._parameter_keys = (
            event_log,
            taints,
            weights.parameter_keys,
        )
        self._matrix_keys = weights.matrix_parameter_keys
        self._derived = StorageTable[bool]()

    def are_among(self, keys: list[int]) -> bool:
        return self._derived.has_any(keys) or not self._parameter_keys.isdisjoint(keys)

    def are_in(self, tensor: Tensor) -> bool:
        return self.are_among([id(memory_of(tensor))]) and not self._taints.of(tensor)

    def is_from_a_matrix(self, tensor: Tensor) -> bool:
        """Whether it is a matrix of them, or any part of a parameter that is one."""
        is_a_part = id(memory_of(tensor)) in self._matrix_keys
        return self.are_in(tensor) and (is_a_part or is_matrix(tensor))

    def saw_kernel(
        self, operator: Operator, tensors: list[Tensor], keys: list[int], result: Any
    ) -> None:
        """Call it only if they are among the kernel's operands."""
        if operator.name == "aten::index":
            self._note_decision([index for index in tensors[1:] if index.dtype in MASK_TYPES])
        elif operator.decides:
            self._note_decision(tensors)
        if not operator.allocates and not self._taints.has_any(keys):
            for output in flat_tensors([result]):
                self._derived.set(output, True)

    def saw_export(self, tensor: Tensor) -> None:
        self._note_decision([tensor])

    def _note_decision(self, deciding: list[Tensor]) -> None:
        if any(map(self.are_in, deciding)):
            self._event_log.add(WeightBranch(running_line()))
