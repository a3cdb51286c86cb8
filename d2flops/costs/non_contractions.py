"""fvcore's prices for norms, upsampling and pooling. Only the `fvcore` metric holds them."""

from collections.abc import Iterator

from d2flops.costs.record import Cost, Record, Shape
from d2flops.costs.table import Formula, formula, register

#: The names under which they are reported.
NAMES = frozenset(
    "batch_norm group_norm instance_norm layer_norm upsample_nearest2d upsample_bilinear2d "
    "grid_sampler adaptive_avg_pool2d".split()
)


def norm_cost(operator: str, x: Shape, affine: bool) -> Cost:
    """The price of a norm that computes its own mean and variance."""
    return Cost(operator, other=x.numel * (5 if affine else 4))


def _norm(operator: str, weight: int) -> Formula:
    def price(call: Record) -> Iterator[Cost]:
        yield norm_cost(operator, call.inputs[0], call.inputs[weight] is not None)

    return price


register("layer_norm native_layer_norm", _norm("layer_norm", weight=2))
register("group_norm", _norm("group_norm", weight=2))
register("native_group_norm", _norm("group_norm", weight=1))
register("instance_norm", _norm("instance_norm", weight=1))
register("_batch_norm_with_update", _norm("batch_norm", weight=1))


@formula(
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"
    " _batch_norm_no_update _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm"
)
def batch_norm(call: Record) -> Iterator[Cost]:
    x, affine = call.inputs[0], call.inputs[1] is not None
    training = next((flag for flag in call.inputs[3:6] if isinstance(flag, bool)), False)
    if training:
        yield norm_cost("batch_norm", x, affine)
    else:
        yield Cost("batch_norm", other=x.numel * (2 if affine else 1))


def _per_output(operator: str, price_each: int) -> Formula:
    def price(call: Record) -> Iterator[Cost]:
        yield Cost(operator, other=price_each * call.outputs[0].numel)

    return price


register("upsample_nearest2d", _per_output("upsample_nearest2d", 1))
register("upsample_bilinear2d", _per_output("upsample_bilinear2d", 4))
register(
    "grid_sampler grid_sampler_2d grid_sampler_3d cudnn_grid_sampler",
    _per_output("grid_sampler", 4),
)


@formula("adaptive_avg_pool2d")
def adaptive_pool(call: Record) -> Iterator[Cost]:
    yield Cost("adaptive_avg_pool2d", other=call.inputs[0].numel)
