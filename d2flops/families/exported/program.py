"""Running a `torch.export` program with each operator inside the module that it came from."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import fx, nn

from d2flops.anatomy import ancestors
from d2flops.errors import InputError
from d2flops.families.exported.modules import scope_at
from d2flops.torch_utils import private


class Program(nn.Module):
    """Takes the arguments that the program was exported with, or only the tensors among them."""

    def __init__(self, exported: Any) -> None:
        super().__init__()
        self._interpreter, nodes = fx.Interpreter(exported), list(exported.graph.nodes)
        self._steps = [node for node in nodes if node.op not in ("placeholder", "get_attr")]
        self._paths = _module_paths(self._steps)
        placeholders = (node for node in nodes if node.op == "placeholder")
        #: The nodes of the input tensors. Each one's `meta["val"]` has its dtype and shape.
        self.inputs = [node for node in placeholders if torch.is_tensor(node.meta.get("val"))]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(str(node.target), kind) for node in self.inputs]
        )
        for name in dict.fromkeys(name for path in self._paths.values() for name in path):
            scope_at(self, name)
        for name, parameter in exported.named_parameters(remove_duplicate=False):
            owner, _, own_name = name.rpartition(".")
            scope_at(self, owner).register_parameter(own_name, parameter)
        for name, buffer in exported.named_buffers(remove_duplicate=False):
            owner, _, own_name = name.rpartition(".")
            scope_at(self, owner).register_buffer(own_name, buffer)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        interpreter, values = self._interpreter, self._given(args, kwargs)
        weights: dict[Any, torch.Tensor] = dict(self.named_parameters(remove_duplicate=False))
        weights |= self.named_buffers(remove_duplicate=False)
        for node in interpreter.graph.nodes:
            if node.op == "placeholder":  # a number or a text was exported as a constant
                values.setdefault(node, node.meta.get("val"))
            elif node.op == "get_attr":
                values[node] = weights.get(node.target, interpreter.fetch_attr(node.target))
        interpreter.env = values
        try:
            return interpreter.graph.process_outputs(self._run(self._steps, depth=1))
        finally:
            interpreter.env = {}

    def _given(self, args: Any, kwargs: Any) -> dict[fx.Node, Any]:
        """The tensor for each input node. The graph would not notice every wrong shape itself."""
        with suppress(TypeError):
            args, kwargs = self.__signature__.bind(*args, **kwargs).args, {}
        tensors = list(filter(torch.is_tensor, private.pytree_leaves((args, kwargs))))
        if len(tensors) != len(self.inputs):
            raise InputError(f"The program takes {len(self.inputs)} tensors, not {len(tensors)}.")
        for node, tensor in zip(self.inputs, tensors, strict=True):
            shape = node.meta["val"].shape
            fixed = [
                pair for pair in zip(shape, tensor.shape, strict=False) if type(pair[0]) is int
            ]
            if len(shape) != tensor.ndim or any(wanted != size for wanted, size in fixed):
                raise InputError(
                    f"The program was exported with {node.target} of shape {tuple(shape)}, and "
                    f"cannot take {tuple(tensor.shape)}. Export it with that, or as dynamic."
                )
        return dict(zip(self.inputs, tensors, strict=True))

    def _run(self, nodes: Sequence[fx.Node], depth: int) -> Any:
        """Run the nodes of one call of a module, and return the last one's value."""
        interpreter, value = self._interpreter, None
        for child, group in groupby(nodes, lambda node: self._paths[node][depth : depth + 1]):
            if child:
                inside = list(group)
                sources = dict.fromkeys(source for one in inside for source in one.all_input_nodes)
                inputs = (n for n in sources if n in interpreter.env and n.op != "get_attr")
                value = self.get_submodule(child[0])(
                    *map(interpreter.env.get, inputs), run=partial(self._run, inside, depth + 1)
                )
                continue
            for node in group:
                value = interpreter.env[node] = interpreter.run_node(node)
                for spent in interpreter.user_to_last_uses.get(node, ()):
                    del interpreter.env[spent]
        return value


def _module_paths(nodes: Sequence[fx.Node]) -> dict[fx.Node, list[str]]:
    """The modules that each node ran in, from the model down. One that does not say stays put."""
    paths, path = {}, [""]
    for node in nodes:
        stack = node.meta.get("nn_module_stack") or {}
        names = [name.partition("@")[0] for name, _ in stack.values()]  # "@1": a second call
        if any("[" in name for name in names):  # torch 2.4 writes Python, so go by the weights
            weights = [one.target for one in node.all_input_nodes if one.op == "get_attr"]
            names = ancestors(str(weights[0]))[:0:-1] if weights else []
        if names:
            path = list(dict.fromkeys(["", *names]))
        paths[node] = path if node.op == "call_function" else [""]
    return paths
