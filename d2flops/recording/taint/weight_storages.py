"""Recognising a model's weight matrices by their memory."""

import torch
from torch import nn

from d2flops.torch_utils.objects import memory_of


def is_matrix(tensor: torch.Tensor) -> bool:
    """Whether it could be the weight of a contraction, as a bias or a scale cannot."""
    return nn.parameter.is_lazy(tensor) or sum(size > 1 for size in tensor.shape) >= 2


class WeightStorages:
    """Where a model's weight matrices are. It is worked out once, and serves every run."""

    def __init__(self, model: nn.Module) -> None:
        #: The module that holds each matrix, by the id of its memory.
        self.owners = {
            id(memory_of(weight)): name.rpartition(".")[0]
            for name, weight in [*model.named_parameters(), *model.named_buffers()]
            if is_matrix(weight)
        }
        #: The ids of the memory of the matrices that are parameters.
        self.matrix_parameter_keys = {id(memory_of(w)) for w in model.parameters() if is_matrix(w)}
        #: The same for all parameters.
        self.parameter_keys = {id(memory_of(weight)) for weight in model.parameters()}
        self._by_module = {id(module): _own_matrices(module) for module in model.modules()}

    def of(self, module: nn.Module) -> list[torch.Tensor]:
        """The matrices that a module's own code is expected to use."""
        return self._by_module[id(module)]


def _own_matrices(module: nn.Module) -> list[torch.Tensor]:
    weights = list(module.parameters(recurse=False))
    for child in module.children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            weights += child.parameters()
    return list(filter(is_matrix, weights))
