"""Joining the inputs of single images into those of a batch."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from d2flops.errors import InputError
from d2flops.torch_utils.call import Call


def joined_calls(calls: Sequence[Call]) -> Call:
    """One call for the batch. Lists and tensors are concatenated; all else is the first call's."""
    return Call(*_joined([call.args for call in calls]), **_joined([call.kwargs for call in calls]))


def _joined(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor) and first.ndim:
        return _padded_and_joined(values)
    if isinstance(first, list):
        return [item for value in values for item in value]
    if type(first) is tuple:
        return tuple(map(_joined, zip(*values, strict=True)))
    if isinstance(first, Mapping):
        if any(value.keys() != first.keys() for value in values):
            raise InputError("The images' inputs have different keys. Batch them in a `loader=`.")
        together: Any = copy.copy(first)
        together.update({key: _joined([value[key] for value in values]) for key in first})
        return together
    return first


def _padded_and_joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate, after padding with zeros below and to the right, as detectors do."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    if all(map(_is_blank, tensors)):
        return tensors[0].new_zeros(()).expand(sum(map(len, tensors)), *largest)

    def padded(tensor: torch.Tensor) -> torch.Tensor:
        missing = [size - own for size, own in zip(largest, tensor.shape[1:], strict=True)]
        return functional.pad(tensor, [side for size in missing[::-1] for side in (0, size)])

    return torch.cat(list(map(padded, tensors)))


def _is_blank(tensor: torch.Tensor) -> bool:
    """Whether it is one zero, expanded, as capacity mode's images are. They take no memory."""
    holds_one = tensor.numel() > 1 and tensor.untyped_storage().nbytes() == tensor.element_size()
    return holds_one and not tensor[(0,) * tensor.ndim]
