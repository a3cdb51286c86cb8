"""Output shapes of extension kernels that the meta device does not know. Some need a GPU."""

import sys
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from d2flops.costs.attention import DEFORMABLE_ATTENTION

_ROI_POOLING = """_ROIAlign _ROIAlignRotated RoIAlignFunction RoIAlignRotatedFunction
    RoIPoolFunction RiRoIAlignRotatedFunction PrRoIPoolFunction BezierAlignFunction"""


def _deformable(weight: int) -> Callable[..., tuple[int, ...]]:
    # The offsets have one entry for each output position.
    return lambda *inputs: (len(inputs[0]), len(inputs[weight]), *inputs[1].shape[2:])


def _deformable_attention(value: Tensor, *rest: Any) -> tuple[int, ...]:
    locations = next(x for x in rest if isinstance(x, Tensor) and x.ndim == 6)
    return len(value), locations.shape[1], value.shape[2] * value.shape[3]


def _roi_pooling(features: Tensor, boxes: Tensor, size: Any, *_: Any) -> tuple[int, ...]:
    return len(boxes), features.shape[1], *((size, size) if isinstance(size, int) else size)


def _deformable_pooling(features: Tensor, boxes: Tensor, _: Any, *rest: Any) -> tuple[int, ...]:
    return _roi_pooling(features, boxes, *rest)


def _border_pooling(features: Tensor, boxes: Tensor, *_: Any) -> tuple[int, ...]:
    return len(features), features.shape[1] // 4, boxes.shape[1], 4


def _reassembly(features: Tensor, kernels: Tensor, *_: Any) -> tuple[int, ...]:
    return *features.shape[:2], *kernels.shape[2:]


def _focal_loss(dimensions: int) -> Callable[..., tuple[int, ...]]:
    return lambda scores, *rest: tuple(scores.shape[:dimensions]) if rest[-1] == "none" else ()


def _masked_convolution(
    features: Tensor, mask: Tensor, weight: Tensor, _bias: Any, padding: Any, *_: Any
) -> tuple[int, ...]:
    """Do the product that mmcv's does at the positions of its mask. Returns the output's shape."""
    positions = (mask[0] > 0).nonzero()[:, :1]
    if len(positions):
        patches = positions.to(weight.dtype).expand(-1, weight[0].numel())
        weight.flatten(1).mm(patches.T)
    pads = (padding, padding) if isinstance(padding, int) else padding
    sides = zip(features.shape[2:], pads, weight.shape[2:], strict=True)
    return 1, len(weight), *(side + 2 * pad - kernel + 1 for side, pad, kernel in sides)


def most_kept_by(name: str, inputs: list[Any]) -> int:
    """How many boxes an NMS can return. mmcv's has a cap of its own, as its last argument."""
    cap = inputs[5] if name == "autograd::NMSop" and len(inputs) == 6 else 0
    return cap if isinstance(cap, int) and cap > 0 else sys.maxsize


#: By operator name: a function from the inputs to the shape of the only output.
OUTPUT_SHAPES: dict[str, Callable[..., tuple[int, ...]]] = {
    f"autograd::{name}": cast(Any, shape)
    for names, shape in [
        ("_DeformConv DeformConv2dFunction", _deformable(weight=2)),
        ("_ModulatedDeformConv ModulatedDeformConv2dFunction", _deformable(weight=3)),
        (DEFORMABLE_ATTENTION, _deformable_attention),
        (_ROI_POOLING, _roi_pooling),
        ("DeformRoIPoolFunction", _deformable_pooling),
        ("BorderAlignFunction", _border_pooling),
        ("CARAFEFunction CARAFENaiveFunction", _reassembly),
        ("MaskedConv2dFunction", _masked_convolution),
        ("SigmoidFocalLossFunction", _focal_loss(dimensions=2)),
        ("SoftmaxFocalLossFunction", _focal_loss(dimensions=1)),
    ]
    for name in names.split()
}
