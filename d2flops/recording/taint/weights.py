"""Recognises a model's weights by their storage, and follows what is computed from them alone."""

from typing import Any

from torch import Tensor, nn

from d2flops.recording.calls import KernelCall
from d2flops.recording.events import EventLog, WeightBranch
from d2flops.recording.taint.table import StorageTable, TaintTable
from d2flops.torch_utils import private
from d2flops.torch_utils.objects import is_plain, memory_of
from d2flops.torch_utils.operators import MASK_TYPES
from d2flops.torch_utils.source_lines import running_line


def is_matrix(tensor: Tensor) -> bool:
    """Whether it could be the weight of a contraction, as a bias or a scale cannot."""
    return nn.parameter.is_lazy(tensor) or sum(size > 1 for size in tensor.shape) >= 2


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """Where a dense tensor starts and ends in its storage."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + tensor.nbytes


def is_seen_by_kernels(weight: Tensor) -> bool:
    """Whether operators get this very storage, unlike a lazy or a quantized weight's."""
    return not (nn.parameter.is_lazy(weight) or private.has_own_dispatch(weight)) and is_plain(
        weight
    )


def _own_matrices(module: nn.Module) -> list[Tensor]:
    weights = list(module.parameters(recurse=False))
    for child in module.children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            weights += child.parameters()
    return list(filter(is_matrix, weights))


class WeightStorages:
    """The ids of the storages of a model's weights. It is worked out once, and serves every run."""

    def __init__(self, model: nn.Module) -> None:
        weights = dict([*model.named_parameters(), *model.named_buffers()])
        #: The name of the module that holds each parameter or buffer.
        self.owners = {id(memory_of(w)): name.rpartition(".")[0] for name, w in weights.items()}
        self.matrix_ids = {id(memory_of(w)) for w in weights.values() if is_matrix(w)}
        self.matrix_parameter_ids = {id(memory_of(w)) for w in model.parameters() if is_matrix(w)}
        self.parameter_ids = {id(memory_of(weight)) for weight in model.parameters()}
        #: By the id of each module, the matrices that its own code is expected to use.
        self.own_matrices = {id(module): _own_matrices(module) for module in model.modules()}
        #: By the id of each storage, the names of the parameters in it and their `byte_range`s.
        self.parameters_by_storage: dict[int, dict[str, tuple[int, int]]] = {}
        seen = {name: w for name, w in model.named_parameters() if is_seen_by_kernels(w)}
        for name, weight in seen.items():
            sharing = self.parameters_by_storage.setdefault(id(memory_of(weight)), {})
            sharing[name] = byte_range(weight)
        self.parameter_names = frozenset(seen)
        self.names = self.parameter_names | {name for name, _ in model.named_modules()}


class WeightValues:
    """The parameters, and the tensors that one run computes from them without the pixels.

    If such a value decides a shape or a branch, the count holds only for these weights.
    """

    def __init__(self, log: EventLog, taints: TaintTable, weights: WeightStorages) -> None:
        self._log, self._taints, self._weights = log, taints, weights
        self._derived = StorageTable[bool]()

    def are_among(self, ids: list[int]) -> bool:
        return self._derived.has_any(ids) or not self._weights.parameter_ids.isdisjoint(ids)

    def are_in(self, tensor: Tensor) -> bool:
        return self.are_among([id(memory_of(tensor))]) and not self._taints.of(tensor)

    def is_from_a_matrix(self, tensor: Tensor) -> bool:
        """Whether it is a matrix of weight values, or any part of a parameter that is a matrix."""
        is_a_part = id(memory_of(tensor)) in self._weights.matrix_parameter_ids
        return self.are_in(tensor) and (is_a_part or is_matrix(tensor))

    def saw_kernel(self, kernel: KernelCall, result: Any) -> None:
        """Follow a kernel that has weight values among its operands."""
        if kernel.operator.name == "aten::index":
            self.note_decision_by([t for t in kernel.tensors[1:] if t.dtype in MASK_TYPES])
        elif kernel.operator.decides:
            self.note_decision_by(kernel.tensors)
        if not kernel.operator.allocates and not self._taints.has_any(kernel.storage_ids):
            self._derived.set_all(result, True)

    def note_decision_by(self, deciding: list[Tensor]) -> None:
        """Log the running line, if any of these tensors holds weight values."""
        if any(map(self.are_in, deciding)):
            self._log.add(WeightBranch(running_line()))
