"""Checks an operator's indices and probabilities before its kernel sees them.

In capacity mode they may follow from made-up numbers. A CPU kernel raises on one that is out of
range, but a CUDA kernel fails an assertion, after which the process cannot use its GPU again.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from d2flops.costs.table import OperatorTable
from d2flops.recording.calls import KernelCall
from d2flops.torch_utils.operators import MASK_TYPES, Operator

#: A tensor, with the least and the most that its values may be.
_Range = tuple[Tensor, float, float]
#: Each function takes an operator's arguments by name. It serves for the in-place form too.
_RANGES = OperatorTable()


def check_ranges(operator: Operator, args: Any, kwargs: Any) -> None:
    """Raise, as a CPU kernel would, if a value is out of its range."""
    if (ranges := _RANGES.get(operator.name.removesuffix("_"))) is None:
        return
    for tensor, least, most in ranges(KernelCall(operator, args, kwargs).named()):
        if isinstance(tensor, Tensor) and tensor.numel() and not tensor.is_meta:
            for value in (tensor.min().item(), tensor.max().item()):
                if not least <= value <= most:
                    raise IndexError(f"{operator.name} takes {least} to {most}, but got {value}")


def _length(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.ndim else 1


@_RANGES.handles("index index_put _index_put_impl _unsafe_index _unsafe_index_put")
def _advanced_indexing(given: dict[str, Any]) -> Iterator[_Range]:
    dim = 0
    for index in given["indices"]:
        if index is not None and index.dtype in MASK_TYPES:
            dim += index.ndim
            continue
        length = _length(given["self"], dim)
        yield index, -length, length - 1
        dim += 1


@_RANGES.handles("gather scatter scatter_add scatter_reduce")
@_RANGES.handles("index_add index_copy index_reduce index_select")
def _along_a_dimension(given: dict[str, Any]) -> Iterator[_Range]:
    yield given["index"], 0, _length(given["self"], given["dim"]) - 1


@_RANGES.handles("index_fill take put")
def _from_either_end(given: dict[str, Any]) -> Iterator[_Range]:
    source = given["self"]
    length = _length(source, given["dim"]) if "dim" in given else source.numel()
    yield given["index"], -length, length - 1


@_RANGES.handles("embedding embedding_renorm _embedding_bag _embedding_bag_forward_only")
def _rows_of_a_table(given: dict[str, Any]) -> Iterator[_Range]:
    yield given["indices"], 0, len(given["weight" if "weight" in given else "self"]) - 1


@_RANGES.handles("nll_loss_forward nll_loss2d_forward multi_margin_loss")
def _classes(given: dict[str, Any]) -> Iterator[_Range]:
    scores, target = given["self"], given["target"]
    if "ignore_index" in given and not target.is_meta:
        target = target[target != given["ignore_index"]]
    yield target, 0, _length(scores, min(1, scores.ndim - 1)) - 1


@_RANGES.handles("max_unpool2d max_unpool3d")
def _places_in_the_output(given: dict[str, Any]) -> Iterator[_Range]:
    yield given["indices"], 0, math.prod(given["output_size"]) - 1


@_RANGES.handles("repeat_interleave multinomial poisson")
def _amounts(given: dict[str, Any]) -> Iterator[_Range]:
    yield given["repeats" if "repeats" in given else "self"], 0, math.inf


@_RANGES.handles("binary_cross_entropy")
def _probabilities(given: dict[str, Any]) -> Iterator[_Range]:
    yield from ((given[name], 0, 1) for name in ("self", "target"))


@_RANGES.handles("bernoulli")
def _chances(given: dict[str, Any]) -> Iterator[_Range]:
    yield given.get("p", given["self"]), 0, 1


@_RANGES.handles("_assert_async")
def _assertion(given: dict[str, Any]) -> Iterator[_Range]:
    yield given["self"].bool(), True, True
