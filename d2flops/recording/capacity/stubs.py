"""Output shapes of extension kernels that the meta device does not know. Some need a GPU."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from d2flops.costs.attention import DEFORMABLE_ATTENTION


def _deformable(weight: int) -> Callable[..., tuple[int, ...]]:
    # The offsets have one entry for each output position.
    return lambda *inputs: (len(inputs[0]), len(inputs[weight]), *inputs[1].shape[2:])


def _deformable_attention(value: Tensor, *rest: Any) -> tuple[int, ...]:
    locations = next(x for x in rest if isinstance(x, Tensor) and x.ndim == 6)
    return len(value), locations.shape[1], value.shape[2] * value.shape[3]


def _roi_pooling(features: Tensor, boxes: Tensor, size: Any, *_: Any) -> tuple[int, ...]:
    return len(boxes), features.shape[1], *((size, size) if isinstance(size, int) else size)


#: By operator name: a function from the inputs to the shape of the only output.
OUTPUT_SHAPES: dict[str, Callable[..., tuple[int, ...]]] = {
    f"autograd::{name}": cast(Any, shape)
    for names, shape in [
        ("_DeformConv DeformConv2dFunction", _deformable(weight=2)),
        ("_ModulatedDeformConv ModulatedDeformConv2dFunction", _deformable(weight=3)),
        (DEFORMABLE_ATTENTION, _deformable_attention),
        ("_ROIAlign _ROIAlignRotated RoIAlignFunction RoIAlignRotatedFunction", _roi_pooling),
    ]
    for name in names.split()
}
