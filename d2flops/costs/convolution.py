"""Convolutions. Taps on padding count, as do the cropped taps of a transposed convolution."""

from collections.abc import Iterator
from math import prod
from typing import Any

from d2flops.costs.record import Cost, Record, Shape, Unpriceable, contraction, needs_grad
from d2flops.costs.table import Formula, formula, register


def _cost(x: Shape, weight: Any, out: Shape, transposed: bool, bias: Any = None) -> Cost:
    # weight: (C_out, C_in / groups, *kernel), or (C_in, C_out / groups, *kernel) if transposed
    if not isinstance(weight, Shape):
        raise Unpriceable
    macs = (x if transposed else out).numel * prod(weight[1:])
    return contraction("conv", macs, out.numel, x, weight, bias)


def _kernel(weight: int = 1, bias: int | None = None, transposed: bool = False) -> Formula:
    """The formula for a kernel that takes its input first, and weight and bias at these indices."""

    def price(call: Record) -> Iterator[Cost]:
        given = call.inputs
        added = None if bias is None else given[bias]
        yield _cost(given[0], given[weight], call.outputs[0], transposed, added)

    return price


def _each_rank(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


register(
    _each_rank("conv{}d") + " _convolution_mode mkldnn_convolution _mps_convolution"
    " _nnpack_spatial_convolution cudnn_convolution_relu miopen_convolution"
    " miopen_convolution_relu miopen_depthwise_convolution",
    _kernel(bias=2),
)
register(
    "thnn_conv2d _slow_conv2d_forward slow_conv3d slow_conv3d_forward slow_conv_dilated2d"
    " slow_conv_dilated3d _conv_depthwise2d conv_depthwise3d",
    _kernel(bias=3),
)
register("cudnn_convolution_add_relu miopen_convolution_add_relu", _kernel(bias=4))
register("cudnn_convolution", _kernel())
register(
    _each_rank("conv_transpose{}d") + " miopen_convolution_transpose",
    _kernel(bias=2, transposed=True),
)
register("slow_conv_transpose2d slow_conv_transpose3d", _kernel(bias=3, transposed=True))
register("cudnn_convolution_transpose _mps_convolution_transpose", _kernel(transposed=True))

register(_each_rank("conv{}d", "conv{}d_relu", "conv{}d_dynamic"), _kernel(), "quantized")
register("conv2d_add conv2d_add_relu", _kernel(weight=2), "quantized")
register(
    _each_rank("conv_transpose{}d", "conv_transpose{}d_dynamic"),
    _kernel(transposed=True),
    "quantized",
)
register(_each_rank("qconv{}d_pointwise") + " qconv_pointwise", _kernel(3, bias=6), "onednn")


@formula("convolution _convolution convolution_overrideable")
def convolution(call: Record) -> Iterator[Cost]:
    x, weight, bias, _stride, _padding, _dilation, transposed = call.inputs[:7]
    yield _cost(x, weight, call.outputs[0], transposed, bias)


@formula("convolution_backward")
def convolution_gradients(call: Record) -> Iterator[Cost]:
    grad, x, weight, _bias, _stride, _padding, _dilation, transposed, _, _, wanted = call.inputs
    yield Cost("conv", _cost(x, weight, grad, transposed).macs * sum(wanted[:2]))


@formula("conv_tbc")
def time_batch_channel(call: Record) -> Iterator[Cost]:
    x, weight, bias = call.inputs[:3]  # weight: (kernel, C_in, C_out)
    outputs = call.outputs[0].numel
    yield contraction("conv", outputs * weight[0] * weight[1], outputs, x, weight, bias)


def _deformable(weight: int, sampling: tuple[int, ...], bias: int | None = None) -> Formula:
    """A formula that counts the plain convolution. Sampling is interpolation, and so is free."""
    plain = _kernel(weight, bias)

    def price(call: Record) -> Iterator[Cost]:
        (cost,) = plain(call)
        # One product gives the gradient of the samples, for the input, offsets and mask alike.
        sampled = needs_grad(*(call.inputs[position] for position in sampling))
        yield cost._replace(backward=cost.macs * (sampled + needs_grad(call.inputs[weight])))

    return price


register("torchvision::deform_conv2d", _deformable(1, sampling=(0, 2, 3), bias=4))
register("_DeformConv DeformConv2dFunction", _deformable(2, sampling=(0, 1)), "autograd")
register(
    "_ModulatedDeformConv ModulatedDeformConv2dFunction",
    _deformable(3, sampling=(0, 1, 2), bias=4),
    "autograd",
)


@formula("CARAFEFunction CARAFENaiveFunction", "autograd")
def content_aware_reassembly(call: Record) -> Iterator[Cost]:
    """A depthwise convolution that upsamples, with a kernel of its own at each position."""
    features, kernels, side = call.inputs[:3]
    outputs = call.outputs[0].numel
    yield contraction("carafe", outputs * side * side, outputs, features, kernels)


@formula("MaskedConv2dFunction", "autograd")
def masked_convolution(call: Record) -> Iterator[Cost]:
    """Leave the product inside to be counted as it runs. The kernels only gather and scatter."""
    raise Unpriceable
