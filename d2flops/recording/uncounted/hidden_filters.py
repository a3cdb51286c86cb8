"""Tells from its results whether code that we cannot see into is a filter, such as an NMS."""

from typing import Any

from torch import Tensor

from d2flops.torch_utils.objects import tensors_in


def _lengths(value: Any) -> list[int]:
    """How many items each tensor lists: along its first dimension, or a lone batch's second."""
    tensors = [tensor for tensor in tensors_in(value) if tensor.ndim and not tensor.is_nested]
    return [t.shape[1] if t.ndim == 3 and t.shape[0] == 1 else t.shape[0] for t in tensors]


def _shortened_lengths(result: Any, inputs: Any) -> list[int]:
    given = _lengths(inputs)
    return [n for n in _lengths(result) if n < max(given, default=0) and n not in given]


def may_be_filtered(result: Tensor, inputs: Any) -> bool:
    """Whether the result holds indices, or fewer items than went in."""
    holds_numbers = result.is_floating_point() or result.is_complex() or result.is_quantized
    holds_indices = not holds_numbers and result.element_size() > 1
    return holds_indices or bool(_shortened_lengths(result, inputs))


def kept_next_to_nothing(result: Any, inputs: Any) -> bool:
    """Whether at most one item is left. Of made-up values, a filter keeps none, one or all."""
    return any(length <= 1 for length in _shortened_lengths(result, inputs))
