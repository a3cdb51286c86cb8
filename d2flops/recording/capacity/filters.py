"""Operators whose output depends on values. On unknown ones, a filter keeps everything."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from d2flops.recording.capacity.guesses import Kind
from d2flops.recording.capacity.shapes import map_arguments
from d2flops.recording.capacity.unknowns import Unknowns
from d2flops.recording.taint.decisions import MASK_TYPES
from d2flops.recording.taint.table import Taint
from d2flops.torch_utils.operators import Operator, flat_tensors

#: Each returns the operator's result, or NotImplemented to have it treated as any other.
Filter = Callable[[Unknowns, Operator, Any, Any], Any]
FILTERS: dict[str, Filter] = {}


def _handles(names: str) -> Callable[[Filter], Filter]:
    def register(function: Filter) -> Filter:
        FILTERS.update({n if n == "nms" else f"aten::{n}": function for n in names.split()})
        return function

    return register


def _most_kept(unknowns: Unknowns, mask: Tensor) -> int:
    most = unknowns.facts.most_true(mask)
    return most if unknowns.taints.of(mask) is None else unknowns.kept(most, mask)


@_handles("nms")
def _nms(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    return unknowns.dense([unknowns.kept_at_least_one(len(args[0]))], args[0], torch.int64)


@_handles("nonzero")
def _nonzero(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    return unknowns.dense([_most_kept(unknowns, args[0]), args[0].ndim], args[0], torch.int64)


@_handles("masked_select")
def _masked_select(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    source, mask = torch.broadcast_tensors(*args[:2])
    return unknowns.dense([_most_kept(unknowns, mask)], source)


@_handles("index")
def _index(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    source, indices = args[0], []
    for index in args[1]:
        if index is not None and index.dtype in MASK_TYPES:
            indices += [
                unknowns.dense([_most_kept(unknowns, index)], index, torch.int64)
            ] * index.ndim
        else:
            indices.append(index)
    return unknowns.by_shape(operator, (source, indices), kwargs, flat_tensors((source, indices)))


@_handles("_unique _unique2 unique_consecutive unique_dim unique_dim_consecutive")
def _unique(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    source, names = args[0], [argument.name for argument in operator.arguments]
    dim = dict(zip(names, operator.bind(args, kwargs), strict=True)).get("dim")
    size = source.numel() if dim is None else source.shape[dim]
    distinct = unknowns.kept_at_least_one(size)
    shape = [distinct] if dim is None else list(source.shape)
    shape[dim or 0] = distinct
    values = unknowns.dense(shape, source, mark=Taint.DISTINCT)
    inverse = unknowns.dense(source.shape if dim is None else [size], source, torch.int64)
    counts = unknowns.dense([distinct], source, torch.int64)
    return (values, inverse, counts)[: operator.returned_count]


@_handles("_pack_padded_sequence")
def _pack(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    if unknowns.taints.of(args[1]):  # unknown lengths: every sequence is as long as it can be
        unknowns.decisions.decided = True
        args = (args[0], torch.full_like(args[1], args[0].shape[int(args[2])]), *args[2:])
    data, batch_sizes = operator.overload(*map_arguments(args, unknowns.stand_in), **kwargs)
    unknowns.taints.set(data, Taint.UNKNOWN)
    return data, batch_sizes


@_handles("sum count_nonzero")
def _count(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    """`mask.sum()` agrees with `x[mask]`."""
    mask, mark = args[0], unknowns.taints.of(args[0])
    is_mask = unknowns.is_mask(mask) or operator.name == "aten::count_nonzero"
    if not is_mask or operator.mutates or mark in (None, Taint.COUNT):
        return NotImplemented
    if mark is Taint.LIMITED:
        counts = operator.overload(*args, **kwargs)
    else:
        counts = unknowns.by_shape(operator, args, kwargs, [mask])
        each = mask.numel() // max(counts.numel(), 1)
        counts = torch.full_like(counts, each)
    most = min(int(counts.max()), unknowns.facts.most_true(mask)) if counts.numel() else 0
    unknowns.taints.set(
        counts.clamp_(max=unknowns.guesses.kept(most, mask, Kind.TALLY)), Taint.COUNT
    )
    return counts


@_handles("bitwise_and logical_and")
def _both(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    """A real mask, such as padding, still limits what an unknown one can keep."""
    if operator.mutates or not all(isinstance(x, Tensor) and x.dtype is torch.bool for x in args):
        return NotImplemented
    limits = [mask for mask in args if unknowns.taints.of(mask) in (None, Taint.LIMITED)]
    if not limits:
        return NotImplemented
    shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
    result = limits[0].expand(shape).contiguous() & limits[-1]
    unknowns.taints.set(result, Taint.LIMITED)
    return result


@_handles("isnan isinf")
def _finite(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    if unknowns.infinities.are_in(args[0]):
        return NotImplemented
    return torch.zeros(args[0].shape, dtype=torch.bool, device=args[0].device)


@_handles("equal allclose")
def _compare(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    unknowns.decisions.decided = True
    return args[0].shape == args[1].shape and unknowns.guesses.condition()


@_handles("_local_scalar_dense")
def _read(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    tensor, decisions, guesses = args[0], unknowns.decisions, unknowns.guesses
    value = unknowns.stand_in(tensor).item()
    if decisions.read_as_an_index():
        return type(value)(0)
    decisions.decided = True
    is_a_count = unknowns.taints.of(tensor) is Taint.COUNT
    if isinstance(value, bool):
        return guesses.condition(value, is_derived=is_a_count)
    if is_a_count:
        guesses.derived()
        return value
    return unknowns.number(tensor, value)
