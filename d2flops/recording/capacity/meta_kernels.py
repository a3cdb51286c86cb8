"""Output shapes of known autograd functions, so that capacity mode need not run their kernels.

The meta device does not know these compiled extensions, and some run only on a GPU.
"""

import sys
from typing import Any

from torch import Tensor

from d2flops.costs.attention import DEFORMABLE_ATTENTION
from d2flops.costs.table import OperatorTable
from d2flops.recording.capacity.shapes import convolved_sides

#: Each function takes the inputs of `forward`, and returns the shape of its only output.
OUTPUT_SHAPES = OperatorTable()

_ROI_POOLING = """_ROIAlign _ROIAlignRotated RoIAlignFunction RoIAlignRotatedFunction
    RoIPoolFunction RiRoIAlignRotatedFunction PrRoIPoolFunction BezierAlignFunction"""


def _pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


def _convolved(
    features: Tensor, weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, *_: Any
) -> tuple[int, ...]:
    settings = map(_pair, (stride, padding, dilation))
    sides = convolved_sides(features.shape[2:], weight.shape[2:], *settings)
    return len(features), len(weight), *sides


@OUTPUT_SHAPES.handles("_DeformConv DeformConv2dFunction", "autograd")
def _deformable(features: Tensor, _offsets: Tensor, weight: Tensor, *rest: Any) -> tuple[int, ...]:
    """The offsets do not give the size: DyHead passes those of a finer level."""
    return _convolved(features, weight, *rest)


@OUTPUT_SHAPES.handles("_ModulatedDeformConv ModulatedDeformConv2dFunction", "autograd")
def _modulated(features: Tensor, _offsets: Tensor, _mask: Tensor, *rest: Any) -> tuple[int, ...]:
    return _convolved(features, rest[0], *rest[2:])  # the bias follows the weight


@OUTPUT_SHAPES.handles(DEFORMABLE_ATTENTION, "autograd")
def _deformable_attention(value: Tensor, *rest: Any) -> tuple[int, ...]:
    locations = next(x for x in rest if isinstance(x, Tensor) and x.ndim == 6)
    return len(value), locations.shape[1], value.shape[2] * value.shape[3]


@OUTPUT_SHAPES.handles(_ROI_POOLING, "autograd")
def _roi_pooling(features: Tensor, boxes: Tensor, size: Any, *_: Any) -> tuple[int, ...]:
    return len(boxes), features.shape[1], *_pair(size)


@OUTPUT_SHAPES.handles("DeformRoIPoolFunction", "autograd")
def _deformable_pooling(features: Tensor, boxes: Tensor, _: Any, *rest: Any) -> tuple[int, ...]:
    return _roi_pooling(features, boxes, *rest)


@OUTPUT_SHAPES.handles("BorderAlignFunction", "autograd")
def _border_pooling(features: Tensor, boxes: Tensor, *_: Any) -> tuple[int, ...]:
    return len(features), features.shape[1] // 4, boxes.shape[1], 4


@OUTPUT_SHAPES.handles("CARAFEFunction CARAFENaiveFunction", "autograd")
def _reassembly(features: Tensor, kernels: Tensor, *_: Any) -> tuple[int, ...]:
    return *features.shape[:2], *kernels.shape[2:]


@OUTPUT_SHAPES.handles("SigmoidFocalLossFunction", "autograd")
def _sigmoid_focal_loss(scores: Tensor, *rest: Any) -> tuple[int, ...]:
    return tuple(scores.shape[:2]) if rest[-1] == "none" else ()  # the last is the reduction


@OUTPUT_SHAPES.handles("SoftmaxFocalLossFunction", "autograd")
def _softmax_focal_loss(scores: Tensor, *rest: Any) -> tuple[int, ...]:
    return _sigmoid_focal_loss(scores, *rest)[:1]


@OUTPUT_SHAPES.handles("MaskedConv2dFunction", "autograd")
def _masked_convolution(
    features: Tensor, mask: Tensor, weight: Tensor, _bias: Any, padding: Any, *_: Any
) -> tuple[int, ...]:
    """It also does the product that mmcv's does at the mask's positions, so that it is counted."""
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
