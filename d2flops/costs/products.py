"""Matrix and vector products: outputs times the contracted length, after broadcasting."""

from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from math import prod

from d2flops.costs.record import Cost, Record, Shape, Unpriceable, contraction, needs_grad
from d2flops.costs.table import Formula, formula, register


def _product_macs(left: Shape, right: Shape, outputs: int) -> int:
    dense = outputs * left[-1]
    sparse = [side for side in (left, right) if side.stored is not None]
    if len(sparse) == 2:
        raise Unpriceable  # it depends on where the elements are
    if sparse and dense:
        return dense * (sparse[0].stored or 0) // sparse[0].numel
    return dense


def _matmul(operator: str, accumulates: bool = False) -> Formula:
    # (..., n, k) @ (..., k, m); a kernel that accumulates takes the addend first
    def price(call: Record) -> Iterator[Cost]:
        left, right = call.inputs[1:3] if accumulates else call.inputs[:2]
        addend = call.inputs[0] if accumulates else None
        outputs = call.outputs[0].numel
        macs = _product_macs(left, right, outputs)
        yield contraction(operator, macs, outputs, left, right, addend)

    return price


for _name in ("matmul", "mm", "bmm", "mv", "dot"):
    register(_name, _matmul(_name))
for _name in ("addmm", "baddbmm", "addmv"):
    register(f"{_name} {_name}_", _matmul(_name, accumulates=True))
register("linalg_matmul quantized::matmul", _matmul("matmul"))
register("vdot", _matmul("dot"))
register("_int_mm _scaled_mm _scaled_mm_v2 _sparse_mm smm hspmm", _matmul("mm"))
register("_addmm_activation _sparse_addmm sspaddmm", _matmul("addmm", accumulates=True))


def _linear(weight: int = 1, bias: int | None = None) -> Formula:
    # (..., in) -> (..., out). The weight's own shape is not needed, so it may be packed.
    def price(call: Record) -> Iterator[Cost]:
        x, matrix, outputs = call.inputs[0], call.inputs[weight], call.outputs[0].numel
        macs = _product_macs(x, matrix if isinstance(matrix, Shape) else Shape(), outputs)
        added = None if bias is None else call.inputs[bias]
        yield contraction("linear", macs, outputs, x, matrix, added)

    return price


register(
    "linear mkldnn_linear fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation"
    " onednn::linear_dynamic_fp16 onednn::linear_relu_dynamic_fp16",
    _linear(bias=2),
)
register(
    "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _mixed_dtypes_linear"
    " _weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit fbgemm_linear_int8_weight"
    " fbgemm_linear_int8_weight_fp32_activation mkl::_mkl_linear mkldnn::_linear_pointwise"
    " onednn::qlinear_pointwise prepacked::linear_clamp_run",
    _linear(),
)
register(
    "linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic"
    " linear_dynamic_fp16 linear_relu_dynamic_fp16 linear_dynamic_fp16_unpacked_weight"
    " linear_with_input_q_dq_qweight_dq_output_fp32 int4mm_packed_weight_cpu"
    " linear_with_input_q_dq_qweight_dq_relu_output_fp32",
    _linear(),
    "quantized",
)


@formula("addbmm addbmm_")
def summed_batch(call: Record) -> Iterator[Cost]:
    addend, left, right = call.inputs[:3]  # (b, n, k) @ (b, k, m), summed over b
    yield contraction("addbmm", left.numel * right[-1], call.outputs[0].numel, left, right, addend)


@formula("addr addr_")
def rank_one_update(call: Record) -> Iterator[Cost]:
    addend, left, right = call.inputs[:3]  # addmm with k = 1
    outputs = call.outputs[0].numel
    yield contraction("addr", outputs, outputs, left, right, addend)


@formula("linalg_vecdot")
def batched_dot(call: Record) -> Iterator[Cost]:
    left, right = call.inputs[:2]
    pairs = zip_longest(reversed(left), reversed(right), fillvalue=1)
    macs = prod(b if a == 1 else a for a, b in pairs)
    yield contraction("dot", macs, call.outputs[0].numel, left, right)


@formula("inner")
def inner(call: Record) -> Iterator[Cost]:
    left, right = call.inputs[:2]
    if left and right:  # with a scalar it only scales
        outputs = call.outputs[0].numel
        yield contraction("tensordot", outputs * left[-1], outputs, left, right)


@formula("tensordot")
def tensordot(call: Record) -> Iterator[Cost]:
    left, right, left_dims, right_dims = call.inputs[:4]
    if left_dims:  # without any it is an outer product
        # A dimension that one side broadcasts is summed beforehand.
        length = prod(min(left[i], right[j]) for i, j in zip(left_dims, right_dims, strict=True))
        outputs = call.outputs[0].numel
        yield contraction("tensordot", outputs * length, outputs, left, right)


@formula("linalg_multi_dot chain_matmul")
def matrix_chain(call: Record) -> Iterator[Cost]:
    matrices = call.inputs[0]  # multiplied in the cheapest order; the ends may be vectors
    first, last = matrices[0], matrices[-1]
    sizes = [prod(first[:-1]), *(matrix[0] for matrix in matrices[1:]), prod(last[1:])]

    @cache
    def cheapest(start: int, stop: int) -> tuple[Cost, ...]:
        orders = []
        for split in range(start + 1, stop):
            outputs = sizes[start] * sizes[stop]
            macs = outputs * sizes[split]
            sides = needs_grad(*matrices[start:split]) + needs_grad(*matrices[split:stop])
            join = Cost("mm", macs, outputs, backward=macs * sides)
            orders.append((*cheapest(start, split), *cheapest(split, stop), join))
        return min(orders, key=lambda order: sum(cost.macs for cost in order), default=())

    yield from cheapest(0, len(matrices))


def _three_way(macs: int, call: Record) -> Cost:
    gradients = sum(needs_grad(operand) for operand in call.inputs[:3])
    return Cost("bilinear", macs, call.outputs[0].numel, backward=macs * gradients)


@formula("bilinear")
def bilinear(call: Record) -> Iterator[Cost]:
    weight, bias = call.inputs[2:4]  # (out, in1, in2): one MAC per weight per sample
    cost = _three_way(call.outputs[0].numel * weight[1] * weight[2], call)
    yield cost._replace(bias=cost.activations if bias else 0)


@formula("_trilinear")
def trilinear(call: Record) -> Iterator[Cost]:
    sizes: dict[int, int] = {}  # each operand lacks the dimensions in its `expand` list
    for operand, missing in zip(call.inputs[:3], call.inputs[3:6], strict=True):
        present = (dim for dim in range(len(operand) + len(missing)) if dim not in missing)
        sizes.update(zip(present, operand, strict=True))
    yield _three_way(prod(sizes.values()), call)


@formula("cdist _cdist_forward _euclidean_dist")
def distances(call: Record) -> Iterator[Cost]:
    left, right, *rest = call.inputs  # only the Euclidean distance is a sum of products
    if not rest or rest[0] == 2:
        outputs = call.outputs[0].numel
        yield contraction("cdist", outputs * left[-1], outputs, left, right)


@formula("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def grouped(call: Record) -> Iterator[Cost]:
    left, right = call.inputs[:2]  # of two matrices, the groups share out the contracted length
    outputs = call.outputs[0].numel
    macs = left.numel * right[-1] if len(left) == len(right) == 2 else outputs * left[-1]
    yield contraction("mm", macs, outputs, left, right)
