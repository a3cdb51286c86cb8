"""Infers how many elements of a mask can be true: `mask[top_k] = True` sets k at most."""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor

from d2flops.costs.table import OperatorTable
from d2flops.recording.capacity.caps.facts import Cap, CopyOf, Facts, is_whole
from d2flops.torch_utils.operators import MASK_TYPES

INFERENCES = OperatorTable()
_LARGEST_MASK = 1 << 22  # a real one's elements have to be counted


def positions_written(name: str, args: list[Any]) -> list[Tensor] | None:
    """The index tensors of a write to a mask, if each place that they name is one element."""
    mask = args[0]
    if mask.dtype not in MASK_TYPES or not is_whole(mask) or mask.numel() > _LARGEST_MASK:
        return None
    if "scatter" in name:
        return [args[2]]
    places = [args[2]] if "fill" in name else args[1]
    by_position = all(index is not None and index.dtype not in MASK_TYPES for index in places)
    return places if by_position and len(places) == mask.ndim else None


@INFERENCES.handles("index_put_ index_put scatter_ scatter index_fill_ index_fill")
def _set_by_index(facts: Facts, name: str, args: list[Any]) -> Iterator[Cap]:
    if (places := positions_written(name, args)) is not None:
        written = prod(torch.broadcast_shapes(*(index.shape for index in places)))
        yield Cap(facts.most_true(args[0]) + written)


def alike_masks(name: str, args: list[Any]) -> list[Tensor]:
    """The two operands, if they are masks of one shape, and no mere view is written in place."""
    masks = [mask for mask in args[:2] if isinstance(mask, Tensor) and mask.dtype in MASK_TYPES]
    if len(masks) < 2 or masks[0].shape != masks[1].shape:
        return []
    return masks if is_whole(masks[0]) or not name.endswith("_") else []


@INFERENCES.handles("bitwise_or logical_or bitwise_or_ logical_or_ cat stack")
def _union(facts: Facts, name: str, args: list[Any]) -> Iterator[Cap]:
    masks = args[0] if name in ("aten::cat", "aten::stack") else alike_masks(name, args)
    if any(facts.get(mask, Cap) for mask in masks):
        yield Cap(sum(map(facts.most_true, masks)))


@INFERENCES.handles("bitwise_and logical_and bitwise_and_ logical_and_ mul")
def _both(facts: Facts, name: str, args: list[Any]) -> Iterator[Cap]:
    yield from filter(None, (facts.get(mask, Cap) for mask in alike_masks(name, args)))


def keeps_its_values(name: str, args: list[Any]) -> bool:
    """Whether a copy has the source's type, or a wider one of the same kind."""
    before = args[0].dtype
    after = args[1] if name == "aten::_to_copy" and args[1] is not None else before
    return after.is_floating_point == before.is_floating_point and after.itemsize >= before.itemsize


@INFERENCES.handles("clone _to_copy")
def _copy(facts: Facts, name: str, args: list[Any]) -> Iterator[Cap | CopyOf]:
    if cap := facts.get(args[0], Cap):
        yield cap
    if keeps_its_values(name, args):
        yield CopyOf(facts.identity(args[0]))
