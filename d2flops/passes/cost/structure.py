"""A model's tree of modules: their names, their parts of a detector, and their parameters.

Parameters are counted also where the weights are quantized, packed or sharded.
"""

import math
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from d2flops.anatomy import OTHER, Anatomy, ancestors
from d2flops.errors import InputError
from d2flops.recording.taint.weights import is_seen_by_kernels
from d2flops.results.cost_data import Row
from d2flops.torch_utils import private
from d2flops.torch_utils.objects import tensors_in
from d2flops.torch_utils.wrappers import bare_names

# What GPTQ, AWQ, HQQ and compressed-tensors call a linear layer's packed integers.
_PACKED_NAMES = ("qweight", "W_q", "weight_packed")


class Structure:
    """The names of the rows that a report on this model has, and the parameters in each."""

    def __init__(self, model: nn.Module, anatomy: Anatomy) -> None:
        self.names = [name for name, _ in model.named_modules()]
        self.ancestors = cache(ancestors)
        bare = bare_names(model)
        #: Other names of a module: under a second parent, and without the wrappers.
        self.aliases = _aliases(model, bare)
        #: Each module's part. Empty for a model that has no parts.
        self.part_of = _parts(bare, anatomy)
        present = set(map(self.part_of.get, self.names))
        listed = [*(part for part in anatomy.parts if part != OTHER), OTHER]
        self._part_names = [part for part in listed if part in present]
        self._model = model
        self._seen_by_kernels = {n for n, w in model.named_parameters() if is_seen_by_kernels(w)}
        self._parameters: list[ParameterSize] = []

    def count_parameters(self) -> None:
        """Count the parameters once. A forward pass must come first, to size the lazy ones."""
        self._parameters = self._parameters or list(_parameter_sizes(self._model))

    def rows(self, unused: Collection[str]) -> tuple[dict[str, Row], dict[str, Row]]:
        """Rows for the modules and for the parts, with their parameters filled in.

        `unused` names the parameters that were never read, and the modules that were never called.
        """
        modules = {name: Row(used_parameters=0) for name in self.names}
        parts = {part: Row(used_parameters=0) for part in self._part_names}
        self.count_parameters()
        for owner, size, trainable, name in self._parameters:
            is_used = (name if name in self._seen_by_kernels else owner) not in unused
            rows = [modules[above] for above in ancestors(owner) if above in modules]
            for row in rows + ([parts[self.part_of[owner]]] if owner in self.part_of else []):
                row.parameters += size
                row.trainable_parameters += size if trainable else 0
                row.used_parameters = (row.used_parameters or 0) + (size if is_used else 0)
        return modules, parts


def _aliases(model: nn.Module, bare: dict[str, str]) -> dict[str, str]:
    first_names = {id(module): name for name, module in model.named_modules()}
    every = model.named_modules(remove_duplicate=False)
    aliases = {name: first_names[id(module)] for name, module in every}
    for name, bare_name in bare.items():
        aliases.setdefault(bare_name, aliases[name])
    return {alias: name for alias, name in aliases.items() if alias != name}


def _parts(bare: dict[str, str], anatomy: Anatomy) -> dict[str, str]:
    """Each module's part. `bare` maps a module's name to its name without wrappers."""
    named = {module: part for part, modules in anatomy.parts.items() for module in modules}
    if unknown := sorted({*named, *anatomy.box_heads} - set(bare.values())):
        raise InputError(f"The anatomy names {unknown[0]!r}, but the model has no such module.")
    if not named:
        return {}
    return {
        name: next((named[above] for above in ancestors(bare_name) if above in named), OTHER)
        for name, bare_name in bare.items()
    }


class ParameterSize(NamedTuple):
    """The elements of one weight, and the module that holds it."""

    module: str
    elements: int
    is_trainable: bool
    #: Empty for packed weights, which are no parameters.
    name: str = ""


def _parameter_sizes(model: nn.Module) -> Iterator[ParameterSize]:
    """The size of each weight. Tied ones are given once, and scales and zero points never."""
    packed: list[str] = []
    for name, module in model.named_modules():
        is_inside_one = any(above in packed for above in ancestors(name))
        if not is_inside_one and (elements := _packed_elements(module)) is not None:
            packed.append(name)
            yield ParameterSize(name, elements, False)
    for name, weight in model.named_parameters():
        owner = name.rpartition(".")[0]
        if owner not in packed:
            yield ParameterSize(owner, _elements(weight), weight.requires_grad, name)


def _elements(weight: Any) -> int:
    if nn.parameter.is_lazy(weight):
        return 0
    if hasattr(weight, "ds_numel"):  # ZeRO-3 leaves an empty tensor in a sharded weight's place
        return int(weight.ds_numel)
    unpacked_shape = getattr(getattr(weight, "quant_state", None), "shape", None)  # bitsandbytes
    return weight.numel() if unpacked_shape is None else math.prod(unpacked_shape)


def _packed_elements(module: Any) -> int | None:
    """The elements of a quantized layer's weights and biases. None for any other module."""
    if (unpacked := private.quantized_weights(module)) is not None:
        return sum(tensor.numel() for tensor in tensors_in(unpacked))
    if not any(isinstance(getattr(module, name, None), torch.Tensor) for name in _PACKED_NAMES):
        return None
    inputs, outputs = (
        getattr(module, f"{side}_features", None) or getattr(module, f"{side}features", None)
        for side in ("in", "out")
    )
    if inputs is None or outputs is None:
        return None
    return outputs * (inputs + isinstance(getattr(module, "bias", None), torch.Tensor))
