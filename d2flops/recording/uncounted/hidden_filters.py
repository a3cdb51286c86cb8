"""Telling from its results that code which we cannot see into is a filter."""

from typing import Any

from torch import Tensor

from d2flops.torch_utils.objects import tensors_in


def _lengths(value: Any) -> list[int]:
    """How many items each tensor lists: along its first dimension, or a lone batch's second."""
    tensors = [tensor for tensor in tensors_in(value) if tensor.ndim and not tensor.is_nested]
    return [tensor.shape[tensor.ndim == 3 and tensor.shape[0] == 1] for tensor in tensors]


def may_be_filtered(result: Any, inputs: Any) -> bool:
    """Whether it returned indices, or fewer items than it was given."""
    given = _lengths(inputs)
    is_shorter = any(n < max(given, default=0) and n not in given for n in _lengths(result))
    return is_shorter or any(map(_holds_indices, tensors_in(result)))


def _holds_indices(tensor: Tensor) -> bool:
    return (
        not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)
        and tensor.element_size() > 1
    )


def kept_next_to_nothing(result: Any, inputs: Any) -> bool:
    """Of values that are all alike, a filter keeps none, one or all. Only all is a bound."""
    given = _lengths(inputs)
    return any(n <= 1 and n < max(given, default=0) and n not in given for n in _lengths(result))
