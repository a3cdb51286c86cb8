"""Counting a model's parameters, also where its weights are quantized, packed or sharded."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from d2flops.torch_utils import private
from d2flops.torch_utils.objects import tensors_in

# What GPTQ, AWQ, HQQ and compressed-tensors call a linear layer's packed integers.
_PACKED_NAMES = ("qweight", "W_q", "weight_packed")


class ParameterSize(NamedTuple):
    """The elements of one weight, and the module that holds it."""

    module: str
    elements: int
    is_trainable: bool


def parameter_sizes(model: nn.Module) -> Iterator[ParameterSize]:
    """The size of each weight. Tied ones are given once, and scales and zero points never."""
    packed: list[str] = []
    for name, module in model.named_modules():
        if not _is_within(name, packed) and (elements := _packed_elements(module)) is not None:
            packed.append(name)
            yield ParameterSize(name, elements, False)
    for name, weight in model.named_parameters():
        owner = name.rpartition(".")[0]
        if owner not in packed:
            yield ParameterSize(owner, _elements(weight), weight.requires_grad)


def _is_within(name: str, modules: list[str]) -> bool:
    return any(not above or name.startswith(f"{above}.") for above in modules)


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
