"""Attention. Every kernel costs what the unfused form does: dense, even if causal or masked."""

from collections.abc import Iterator
from math import prod
from typing import Any

from d2flops.costs.non_contractions import norm_cost
from d2flops.costs.record import Cost, Record, Shape, Unpriceable, needs_grad
from d2flops.costs.table import Formula, formula, register

_NAME = "scaled_dot_product_attention"


def _attend(query: Shape, key: Shape, value: Shape, out: Shape, keys: int, mask: Any) -> Cost:
    scores = prod(out[:-1]) * keys  # from the output, so grouped and broadcast heads count
    matching, mixing = scores * query[-1], scores * value[-1]  # Q K^T and A V
    backward = matching * (needs_grad(query) + needs_grad(key))
    backward += mixing * (needs_grad(value) + needs_grad(query, key, mask))
    return Cost(_NAME, matching + mixing, scores + out.numel, backward=backward)


@formula(
    "scaled_dot_product_attention _scaled_dot_product_attention_math _triton_scaled_dot_attention"
    " _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu"
    " _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
    " _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps"
    " higher_order::flex_attention"
)
def heads_first(call: Record) -> Iterator[Cost]:
    query, key, value, mask = call.inputs[:4]  # (..., heads, length, width)
    yield _attend(query, key, value, call.outputs[0], key[-2], mask)


def _packable(offsets: int, length_dim: int) -> Formula:
    """The formula for a kernel that packs its sequences if argument `offsets` is given."""

    def price(call: Record) -> Iterator[Cost]:
        query, key, value, mask = call.inputs[:4]
        if call.inputs[offsets] is not None:
            raise Unpriceable  # packed sequences: their lengths are values, not shapes
        yield _attend(query, key, value, call.outputs[0], key[length_dim], mask)

    return price


register("_flash_attention_forward", _packable(offsets=3, length_dim=-3))
register("_efficient_attention_forward", _packable(offsets=4, length_dim=-3))
register("_cudnn_attention_forward", _packable(offsets=4, length_dim=-2))


@formula(
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward"
    " _scaled_dot_product_flash_attention_for_cpu_backward"
    " _scaled_dot_product_efficient_attention_backward"
    " _scaled_dot_product_fused_attention_overrideable_backward"
)
def gradients(call: Record) -> Iterator[Cost]:
    grad, query, key, value = call.inputs[:4]
    yield Cost(_NAME, 2 * _attend(query, key, value, grad, key[-2], None).macs)


def _projection(rows: int, inputs: int, outputs: int) -> Cost:
    return Cost("linear", rows * inputs * outputs, rows * outputs, bias=rows * outputs)


def _multi_head(query: Shape, key: Shape, width: int, heads: int) -> Iterator[Cost]:
    queries, keys = prod(query[:-1]), prod(key[:-1])  # (batch, length, width)
    yield _projection(2 * queries + 2 * keys, width, width)  # q and out; k and v
    pairs = queries * key[-2]
    yield Cost(_NAME, 2 * pairs * width, pairs * heads + queries * width)


@formula("_native_multi_head_attention _triton_multi_head_attention")
def multi_head(call: Record) -> Iterator[Cost]:
    query, key, _value, width, heads = call.inputs[:5]
    yield from _multi_head(query, key, width, heads)


@formula("_transformer_encoder_layer_fwd")
def encoder_layer(call: Record) -> Iterator[Cost]:
    source, width, heads = call.inputs[:3]
    rows, hidden = prod(source[:-1]), call.inputs[14][0]
    yield from _multi_head(source, source, width, heads)
    yield _projection(rows, width, hidden)
    yield _projection(rows, hidden, width)
    yield norm_cost("layer_norm", source, affine=True)
    yield norm_cost("layer_norm", source, affine=True)


DEFORMABLE_ATTENTION = (
    "MSDeformAttnFunction MultiScaleDeformableAttnFunction MultiScaleDeformableAttentionFunction"
)


@formula(DEFORMABLE_ATTENTION, "autograd")
def multi_scale_deformable(call: Record) -> Iterator[Cost]:
    # As its PyTorch form: grid_sample, then an element-wise product and a sum, which are free.
    value, *rest = call.inputs  # value: (batch, positions, heads, width)
    # (batch, queries, heads, levels, points, 2); forks differ in what comes before it
    locations = next((x for x in rest if isinstance(x, Shape) and len(x) == 6), None)
    if locations is None:
        raise Unpriceable
    yield Cost("grid_sampler", other=4 * prod(locations[:-1]) * value[-1])
