"""Operators whose output depends on values. On unknown ones, a filter keeps everything."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from d2flops.recording.capacity.shapes import map_arguments
from d2flops.recording.capacity.unknowns import Unknowns
from d2flops.recording.decisions import MASK_TYPES
from d2flops.recording.marks import Mark
from d2flops.runtime.objects import memory_of
from d2flops.runtime.operators import Operator, flat_tensors

#: Each returns the operator's result, or NotImplemented to have it treated as any other.
Filter = Callable[[Unknowns, Operator, Any, Any], Any]
FILTERS: dict[str, Filter] = {}

_LARGEST_CAPPED = 1 << 22  # its elements are counted once, for real


def _handles(names: str) -> Callable[[Filter], Filter]:
    def register(function: Filter) -> Filter:
        FILTERS.update({n if n == "nms" else f"aten::{n}": function for n in names.split()})
        return function

    return register


def _most_true(unknowns: Unknowns, mask: Tensor) -> int:
    mark = unknowns.marks.of(mask)
    if mark in (None, Mark.LIMITED):
        return int(mask.count_nonzero())
    if mark is Mark.CAPPED and mask.is_contiguous():  # an expanded view would repeat them
        return min(unknowns.marks.caps[id(memory_of(mask))], mask.numel())
    return mask.numel()


def _most_kept(unknowns: Unknowns, mask: Tensor) -> int:
    if unknowns.marks.of(mask) is None:
        return _most_true(unknowns, mask)
    unknowns.decisions.decided = True
    return unknowns.guesses.kept(_most_true(unknowns, mask))


@_handles("nms")
def _nms(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    return unknowns.suppress_nothing(args[0])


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
    unknowns.decisions.decided = True
    source, names = args[0], [argument.name for argument in operator.arguments]
    dim = dict(zip(names, operator.bind(args, kwargs), strict=True)).get("dim")
    size = source.numel() if dim is None else source.shape[dim]
    values = unknowns.dense([size] if dim is None else source.shape, source, mark=Mark.DISTINCT)
    inverse = unknowns.dense(source.shape if dim is None else [size], source, torch.int64)
    counts = unknowns.dense([size], source, torch.int64)
    return (values, inverse, counts)[: operator.returned_count]


@_handles("_pack_padded_sequence")
def _pack(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    if unknowns.marks.of(args[1]):  # unknown lengths: every sequence is as long as it can be
        unknowns.decisions.decided = True
        args = (args[0], torch.full_like(args[1], args[0].shape[int(args[2])]), *args[2:])
    data, batch_sizes = operator.overload(*map_arguments(args, unknowns.stand_in), **kwargs)
    unknowns.marks.set(data)
    return data, batch_sizes


@_handles("sum count_nonzero")
def _count(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    """`mask.sum()` agrees with `x[mask]`."""
    mask, mark = args[0], unknowns.marks.of(args[0])
    is_mask = unknowns.is_mask(mask) or operator.name == "aten::count_nonzero"
    if not is_mask or operator.mutates or mark in (None, Mark.COUNT):
        return NotImplemented
    if mark is Mark.LIMITED:
        counts = operator.overload(*args, **kwargs)
    else:
        counts = unknowns.by_shape(operator, args, kwargs, [mask])
        each = mask.numel() // max(counts.numel(), 1)
        counts = torch.full_like(counts, min(each, _most_true(unknowns, mask)))
    unknowns.marks.set(counts.mul_(unknowns.guesses.kept(1)), Mark.COUNT)
    return counts


@_handles("bitwise_and logical_and")
def _both(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    """A known mask, such as padding, still limits what an unknown one can keep."""
    if operator.mutates or not all(isinstance(x, Tensor) and x.dtype is torch.bool for x in args):
        return NotImplemented
    limits = [mask for mask in args if unknowns.marks.of(mask) in (None, Mark.LIMITED)]
    if not limits:
        return NotImplemented
    shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
    result = limits[0].expand(shape).contiguous() & limits[-1]
    unknowns.marks.set(result, Mark.LIMITED)
    return result


@_handles("index_put_ scatter_")
def _flag(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    """`mask[top_k] = True` sets k elements at most, so the cap survives the trip through a mask."""
    mask = args[0]
    places = [args[2]] if operator.name == "aten::scatter_" else args[1]
    if mask.dtype not in MASK_TYPES or unknowns.marks.of(mask) not in (None, Mark.CAPPED):
        return NotImplemented
    is_whole = mask.numel() == memory_of(mask).nbytes() <= _LARGEST_CAPPED
    by_position = all(index is not None and index.dtype not in MASK_TYPES for index in places)
    if not (is_whole and by_position and (len(places) == mask.ndim or places is not args[1])):
        return NotImplemented
    most = _most_true(unknowns, mask) + prod(
        torch.broadcast_shapes(*(index.shape for index in places))
    )
    unknowns.overwrite(operator, args, kwargs, flat_tensors(args))
    unknowns.marks.cap(mask, most)
    return mask


@_handles("bitwise_or logical_or")
def _either(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    masks = flat_tensors(args)
    if operator.mutates or [unknowns.marks.of(mask) for mask in masks] != [Mark.CAPPED] * 2:
        return NotImplemented
    result = unknowns.by_shape(operator, args, kwargs, masks)
    if masks[0].shape == masks[1].shape:
        unknowns.marks.cap(result, sum(_most_true(unknowns, mask) for mask in masks))
    return result


@_handles("isnan isinf")
def _finite(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    return torch.zeros(args[0].shape, dtype=torch.bool, device=args[0].device)


@_handles("equal allclose")
def _compare(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    unknowns.decisions.decided = True
    return args[0].shape == args[1].shape and unknowns.guesses.condition()


@_handles("_local_scalar_dense")
def _read(unknowns: Unknowns, operator: Operator, args: Any, kwargs: Any) -> Any:
    value = unknowns.stand_in(args[0]).item()
    if unknowns.decisions.is_reading_an_index():
        return type(value)(0)
    unknowns.decisions.decided = True
    if isinstance(value, bool):
        return unknowns.guesses.condition(value)
    if unknowns.marks.of(args[0]) is Mark.COUNT:
        return unknowns.guesses.count(value)
    return unknowns.guesses.number(value)
