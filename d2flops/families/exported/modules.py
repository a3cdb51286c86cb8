"""Giving an exported model its tree of modules back, so that costs have modules and parts.

Exporting flattens a model into one graph of operators, and freezing turns its weights into
constants. The classes here share the tensors of the model that they run, and do not change it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from d2flops.torch_utils.call import signature_of
from d2flops.torch_utils.objects import is_plain
from d2flops.torch_utils.operators import flat_tensors
from d2flops.torch_utils.wrappers import RunsAScript


class _Scope(nn.Module):
    """Has the name and the weights of one of the original model's modules."""

    def forward(self, *inputs: Any, run: Callable[[], Any]) -> Any:
        return run()


def scope_at(root: nn.Module, name: str) -> nn.Module:
    """The module of this dotted name, which is added if it is not there yet."""
    for child in filter(None, name.split(".")):
        if not isinstance(getattr(root, child, None), _Scope):
            root.add_module(child, _Scope())
        root = getattr(root, child)
    return root


def weights_among_constants(script: Any) -> dict[str, torch.Tensor]:
    """A frozen script's weights, by the names that they still have. Empty for any other script."""
    if next(script.parameters(), None) is not None or not hasattr(script, "forward"):
        return {}
    weights: dict[str, torch.Tensor] = {}
    for node in script.graph.findAllNodes("prim::Constant"):
        value, name = node.output().toIValue(), node.output().debugName()
        # Saving drops the names, and with them the modules.
        owner = name.removeprefix("self.").rpartition(".")[0] if name.startswith("self.") else ""
        for tensor in flat_tensors([value]):
            if tensor.is_floating_point() and tensor.ndim and is_plain(tensor):
                weights[f"{owner}.constant_{len(weights)}".lstrip(".")] = tensor
    return weights


class FrozenScript(RunsAScript):
    """A script from `torch.jit.freeze`, with its constants as parameters that do not train."""

    def __init__(self, script: Any) -> None:
        super().__init__()
        self.graph, self.__signature__ = script.graph, signature_of(script)
        self._run = partial(script)  # and not as a child
        for name, weight in weights_among_constants(script).items():
            owner, _, own_name = name.rpartition(".")
            scope_at(self, owner).register_parameter(own_name, nn.Parameter(weight, False))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)
