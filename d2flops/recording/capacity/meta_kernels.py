"""Output shapes of extension kernels that the meta device does not know. Some need a GPU."""

import sys
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from d2flops.costs.attention import DEFORMABLE_ATTENTION

_ROI_POOLING = """_ROIAlign _ROIAlignRotated RoIAlignFunction RoIAlignRotatedFunction
    RoIPoolFunction RiRoIAlignRotatedFunction PrRoIPoolFunction BezierAlignFunction"""


def _pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


def _convolved(
    features: Tensor, weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, *_: Any
) -> tuple[int, ...]:
    settings = map(_pair, (stride, padding, dilation))
    sides = zip(features.shape[2:], weight.shape[2:], *settings, strict=True)
    sizes = (
        (side + 2 * pad - spacing * (kernel - 1) - 1) // step + 1
        for side, kernel, step, pad, spacing in sides
    )
    return len(features), len(weight), *sizes


def _deformable(features: Tensor, _offsets: Tensor, weight: Tensor, *rest: Any) -> tuple[int, ...]:
    """The offsets do not give the size: DyHead passes those of a finer level."""
    return _convolved(features, weight, *rest)


def _modulated(
    features: Tensor, _offsets: Tensor, _mask: Tensor, weight: Tensor, *bias_and_rest: Any
) -> tuple[int, ...]:
    return _convolved(features, weight, *bias_and_rest[1:])


def _deformable_attention(value: Tensor, *rest: Any) -> tuple[int, ...]:
    locations = next(x for x in rest if isinstance(x, Tensor) and x.ndim == 6)
    return len(value), locations.shape[1], value.shape[2] * value.shape[3]


def _roi_pooling(features: Tensor, boxes: Tensor, size: Any, *_: Any) -> tuple[int, ...]:
    return len(boxes), features.shape[1], *_pair(size)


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
    return _convolved(features, weight, padding=padding)


def saved_by(name: str, inputs: list[Any]) -> list[Tensor]:
    """What the real function keeps for its backward pass. Plain ROI pooling needs only boxes."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    return tensors[1:] if OUTPUT_SHAPES[name] is _roi_pooling else tensors


def most_kept_by(name: str, inputs: list[Any]) -> int:
    """How many boxes an NMS can return. mmcv's has a cap of its own, as its last argument."""
    cap = inputs[5] if name == "autograd::NMSop" and len(inputs) == 6 else 0
    return cap if isinstance(cap, int) and cap > 0 else sys.maxsize


#: By operator name: a function from the inputs to the shape of the only output.
OUTPUT_SHAPES: dict[str, Callable[..., tuple[int, ...]]] = {
    f"autograd::{name}": cast(Any, shape)
    for names, shape in [
        ("_DeformConv DeformConv2dFunction", _deformable),
        ("_ModulatedDeformConv ModulatedDeformConv2dFunction", _modulated),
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
