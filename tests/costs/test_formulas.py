"""Formulas against independent counts, on random shapes.

A contraction of all-ones operands sums to its number of multiply-accumulates, so the real kernel
is the oracle. Each property also holds the two recorders and the two modes to each other.
"""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from counting_cases import Net, one, op
from helpers import torch_macs
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import d2flops
from d2flops.costs import FORMULAS, Record, Shape
from d2flops.costs.free import is_free
from d2flops.torch_utils.operators import operator_named

small = st.integers(1, 4)


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


def counted(model, *args):
    """MACs, once every way of counting has agreed on them."""
    report = d2flops.analyze(model, args)
    assert not report.uncounted
    assert (
        d2flops.analyze(model, args, mode="capacity").to_dict()["modules"]
        == report.to_dict()["modules"]
    )
    assert d2flops.FlopCountAnalysis(model, args).by_operator() == report.by_operator("fvcore")
    assert d2flops.ActivationCountAnalysis(model, args).total() == report.activations
    return report.macs


def check_against_ones(function, *args):
    assert counted(op(function), *args) == function(*args).sum()


@given(st.integers(1, 3), small, small, small, small, small, st.integers(1, 3), st.booleans())
def test_convolutions(rank, batch, groups, inputs, outputs, stride, kernel, transposed):
    x = ones(batch, groups * inputs, *range(7, 7 + rank))
    pair = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    convolve = getattr(F, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
    weight = ones(*pair, *[kernel] * rank)
    check_against_ones(
        lambda x, w: convolve(x, w, stride=stride, groups=groups, dilation=2), x, weight
    )


@given(small, small, st.integers(0, 2), st.booleans())
def test_padding_counts(kernel, stride, padding, batched):
    x, weight = ones(2, 3, 8, 9) if batched else ones(3, 8, 9), ones(5, 3, kernel, kernel)
    model = op(lambda x, w: F.conv2d(x, w, stride=stride, padding=padding))
    assert (
        counted(model, x, weight)
        == F.conv2d(F.pad(x, [padding] * 4, value=1), weight, stride=stride).sum()
    )


@given(small, small, st.integers(1, 2))
def test_deformable_convolution(groups, channels, stride):
    x, weight = ones(2, groups * channels, 7, 9), ones(groups * 2, channels, 3, 3)
    plain = F.conv2d(x, weight, stride=stride, groups=groups)
    model = op(lambda x, o, w: torchvision.ops.deform_conv2d(x, o, w, stride=stride))
    assert counted(model, x, 0 * ones(2, 18, *plain.shape[2:]), weight) == plain.sum()


@st.composite
def broadcast_pairs(draw):
    batch = draw(st.lists(st.integers(0, 3), max_size=3))
    return [
        [draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]]
        for _ in range(2)
    ]


@given(broadcast_pairs(), small, small, small, st.booleans(), st.booleans())
def test_matmul(batches, n, k, m, left_vector, right_vector):
    left = ones(k) if left_vector else ones(*batches[0], n, k)
    right = ones(k) if right_vector else ones(*batches[1], k, m)
    check_against_ones(torch.matmul, left, right)


@given(st.data(), st.booleans())
def test_einsum(data, implicit):
    sizes = {label: data.draw(small) for label in "abcde"}
    labels = st.lists(st.sampled_from("bcde"), unique=True)
    left, right = (data.draw(st.permutations(["a", *data.draw(labels)])) for _ in range(2))
    both = sorted(set(left) & set(right) - {"a"})
    kept = sorted(set(left) ^ set(right)) + both[: data.draw(st.integers(0, 2))]
    equation = f"...{''.join(left)},...{''.join(right)}"
    if not implicit:
        equation += f"->...{''.join(kept)}"
    operands = [
        ones(*lead, *map(sizes.get, term)) for lead, term in [((2, 1), left), ((3,), right)]
    ]
    check_against_ones(lambda a, b: torch.einsum(equation, a, b), *operands)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.dot, [(7,), (7,)]),
        (torch.vdot, [(7,), (7,)]),
        (torch.mv, [(3, 7), (7,)]),
        (torch.inner, [(2, 3, 7), (4, 7)]),
        (torch.linalg.vecdot, [(2, 1, 7), (4, 7)]),
        (torch.linalg.matmul, [(2, 3, 7), (7, 4)]),
        (lambda a, b: torch.tensordot(a, b, ([0, 2], [1, 0])), [(2, 3, 7), (7, 2, 5)]),
        (lambda a, b: torch.tensordot(a, b.T, 2), [(3, 7), (7, 3)]),
        (lambda a, b: torch.matmul(input=a, other=b), [(3, 7), (7, 4)]),
        (lambda c, a, b: torch.addbmm(0 * c, a, b), [(3, 4), (2, 3, 7), (2, 7, 4)]),
        (lambda c, a, b: (0 * c).addmm_(a, b), [(3, 4), (3, 7), (7, 4)]),
        (lambda c, a, b: torch.addmv(0 * c, a, b), [(3,), (3, 7), (7,)]),
        (lambda c, a, b: torch.addr(0 * c, a, b), [(3, 7), (3,), (7,)]),
        (lambda x, w, b: torch.conv_tbc(x, w, 0 * b), [(9, 2, 3), (4, 3, 5), (5,)]),
        (F.bilinear, [(2, 6, 3), (2, 6, 4), (5, 3, 4)]),
    ],
)
def test_other_products(function, shapes):
    check_against_ones(function, *(ones(*shape) for shape in shapes))


@given(st.lists(st.integers(2, 9), min_size=4, max_size=4))
def test_chains_follow_torchs_order(sizes):
    matrices = [ones(rows, columns) for rows, columns in zip(sizes, sizes[1:], strict=False)]
    for function in (
        lambda *m: torch.linalg.multi_dot(m),
        lambda *m: torch.einsum("ab,bc,cd->ad", *m),
    ):
        assert counted(op(function), *matrices) == torch_macs(function, *matrices)


def test_euclidean_distances_cost_the_same_by_either_kernel():
    for way in ("use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"):
        model = op(lambda a, b, way=way: torch.cdist(a, b, compute_mode=way))
        assert counted(model, ones(2, 5, 3), ones(2, 7, 3)) == 2 * 5 * 7 * 3


def test_a_sparse_product_counts_what_is_stored():
    model = op(lambda a, b: torch.sparse.mm(a, b))
    assert d2flops.analyze(model, (torch.eye(6).to_sparse(), torch.ones(6, 5))).macs == 6 * 5


NEWER_ATTENTION = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs a newer torch")


@NEWER_ATTENTION
@given(
    small,
    small,
    small,
    small,
    st.integers(1, 2),
    st.sampled_from([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]),
)
def test_attention_costs_its_unfused_form(batch, heads, queries, keys, groups, backend):
    q, k = torch.randn(batch, heads * groups, queries, 8), torch.randn(batch, heads, keys, 8)

    def unfused(q, k, v):
        k, v = (x.repeat_interleave(groups, 1) for x in (k, v))
        return (q @ k.mT).softmax(-1) @ v

    fused = op(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=groups > 1))
    with sdpa_kernel(backend):
        assert counted(fused, q, k, k + 1) == torch_macs(unfused, q, k, k)
        for training in (False, True):
            args = (q.requires_grad_(training), k, k.clone().requires_grad_(training))
            ours, theirs = (
                d2flops.analyze(m, args, training=training) for m in (fused, op(unfused))
            )
            assert (ours.macs, ours.activations) == (theirs.macs, theirs.activations)


@pytest.mark.parametrize(
    "kernel",
    [
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    ],
)
@NEWER_ATTENTION
def test_gpu_attention_kernels(kernel):
    q, k = (torch.empty(2, 4, n, 16, device="meta", dtype=torch.half) for n in (10, 7))
    extra = () if "flash" in kernel else (None, False)
    model = op(lambda q, k: getattr(torch.ops.aten, kernel)(q, k, k, *extra)[0])
    assert d2flops.analyze(model, (q, k)).macs == 2 * 4 * 10 * 7 * (16 + 16)


def test_the_gpu_recurrent_kernel():
    weights = [Shape(size) for size in [(128, 24), (128, 32), (128,), (128,)]]
    costs = FORMULAS["aten::_cudnn_rnn"](Record((Shape((5, 3, 24)), weights), ()))
    assert sum(cost.macs for cost in costs) == 5 * 3 * 4 * 32 * (24 + 32)


@pytest.mark.parametrize("mode", ["measured", "capacity"])
@pytest.mark.parametrize(
    ("product", "real_macs"),
    [
        (lambda x, w: F.linear(x, w[..., 0]), 2 * 4 * 4 * 4),
        (lambda x, w: x @ w[..., 0], 2 * 4 * 4 * 4),
        (lambda x, w: torch.einsum("bix,iox->box", x, w), 2 * 4 * 4 * 4),
        (lambda x, w: F.conv1d(x, w), 2 * 4 * 16),
        (lambda x, w: F.conv_transpose1d(x, w), 32 * 16),
    ],
)
def test_a_complex_multiply_add_is_four_real_ones(product, real_macs, mode):
    model = Net(lambda m, x: product(x, m.w).abs(), w=nn.Parameter(torch.ones(4, 4, 4).cfloat()))
    x = torch.ones(2, 4, 4).cfloat()
    assert d2flops.analyze(model, x, mode=mode).macs == 4 * real_macs
    assert d2flops.analyze(model, x, mode=mode, training=True).macs == 2 * 4 * real_macs


@pytest.mark.parametrize("mode", ["measured", "capacity"])
@NEWER_ATTENTION
def test_flex_attention_with_functions_that_index_tensors(mode):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def forward(m, q):
        groups, gate = torch.arange(32) // 8, q.mean(-1)
        mask = create_block_mask(lambda b, h, i, j: groups[i] == groups[j], 1, 4, 32, 32, "cpu")
        return flex_attention(
            q, q, q, lambda score, b, h, i, j: score + m.bias[h, i - j] * gate[b, h, i], mask
        )

    model = Net(forward, bias=nn.Parameter(torch.randn(4, 32)))
    report = d2flops.analyze(model, torch.randn(1, 4, 32, 16), mode=mode)
    assert (report.macs, report.uncounted) == (4 * 32 * 32 * (16 + 16), {})


@NEWER_ATTENTION
def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    q = torch.randn(1, 2, 16, 16)
    report = d2flops.analyze(op(lambda q: flex_attention(q, q, q)), q)
    assert (report.macs, report.uncounted) == (2 * 16 * 16 * 32, {})


def test_scripted_fast_paths():
    layer, x = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval(), torch.randn(2, 5, 16)
    macs = 2 * (4 * 5 * 16 * 16 + 2 * 5 * 5 * 16 + 2 * 5 * 16 * 24)
    eager, scripted = (d2flops.analyze(m, x) for m in (layer, torch.jit.script(layer)))
    assert eager.macs == scripted.macs == macs
    assert (eager.activations, eager.total("fvcore")) == (
        scripted.activations,
        scripted.total("fvcore"),
    )
    attention = d2flops.analyze(torch.jit.script(layer.self_attn), (x, x, x))
    assert attention.macs == eager.total(module="self_attn")


def test_padded_tokens_count_in_an_encoder():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 1)
    call = d2flops.Call(torch.randn(1, 5, 16), src_key_padding_mask=torch.arange(5)[None] > 2)
    assert d2flops.analyze(encoder, call).macs == 4 * 5 * 16 * 16 + 2 * 5 * 5 * 16 + 2 * 5 * 16 * 24


@given(
    st.sampled_from([nn.RNN, nn.GRU, nn.LSTM]),
    small,
    small,
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
)
def test_recurrent_layers(kind, steps, batch, layers, both_ways, projects):
    extra = {"proj_size": 2} if projects and kind is nn.LSTM else {}
    layer = kind(3, 5, layers, bidirectional=both_ways, batch_first=True, **extra)
    model, x = Net(lambda m, x: m.layer(x)[0], layer=layer), torch.randn(batch, steps, 3)
    weights = sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)
    assert counted(model, x) == steps * batch * weights
    with (
        torch.backends.mkldnn.flags(enabled=False),
        torch.utils.flop_counter.FlopCounterMode(display=False) as step,
    ):
        model(x).sum().backward()
    assert d2flops.analyze(model, x, training=True).macs == step.get_total_flops() // 2


@pytest.mark.parametrize(("kind", "gates"), [(nn.RNNCell, 1), (nn.GRUCell, 3), (nn.LSTMCell, 4)])
def test_recurrent_cells(kind, gates):
    assert counted(one(kind(3, 5)), torch.randn(2, 3)) == 2 * gates * 5 * (3 + 5)


def test_quantized_layers():
    from torch.ao import quantization

    layers = [
        nn.Conv2d(4, 6, 3, groups=2),
        nn.ReLU(),
        nn.Conv2d(6, 2, 1),
        nn.Flatten(),
        nn.Linear(32, 5),
    ]
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    x, model.qconfig = torch.randn(1, 4, 6, 6), quantization.get_default_qconfig()
    model = quantization.prepare(model)
    model(x)
    model = quantization.convert(model)
    for mode in ("measured", "capacity"):
        report = d2flops.analyze(model, x, mode=mode)
        assert (report.macs, report.uncounted) == (6 * 16 * 2 * 9 + 2 * 16 * 6 + 32 * 5, {})


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.LSTMCell, 4)])
def test_quantized_recurrent_layers(kind, gates):
    model = torch.ao.quantization.quantize_dynamic(one(kind(8, 6)), {kind})
    x = torch.randn(6, 8) if kind is nn.LSTMCell else torch.randn(3, 2, 8)
    report = d2flops.analyze(model, x)
    assert (report.macs, report.uncounted) == (6 * gates * 6 * (8 + 6), {})


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, affine=False),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(6),
        nn.LayerNorm((6, 6), elementwise_affine=False),
        nn.InstanceNorm2d(4),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d(4),
        nn.Upsample(scale_factor=2.0),
        nn.Upsample((7, 9), mode="bilinear"),
        nn.Upsample((3, 3), mode="area"),
    ],
    ids=str,
)
def test_the_fvcore_metric_is_fvcores(layer, scripted):
    from fvcore.nn import FlopCountAnalysis

    x = torch.randn(2, 4, 6, 6)
    expected = FlopCountAnalysis(layer.eval(), x).by_operator()
    report = d2flops.analyze(torch.jit.script(layer) if scripted else layer, x)
    assert expected and report.by_operator("fvcore") == expected
    assert (report.macs, report.uncounted) == (0, {})


def test_no_contraction_in_torchs_operator_list_is_free():
    words = (
        "conv1",
        "conv2",
        "conv3",
        "convolution",
        "matmul",
        "attention",
        "_rnn",
        "_linear",
        "mm",
    )
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    suspects = {
        name
        for name in names
        if name.startswith(("aten::", "quantized::", "torchvision::"))
        and any(name.endswith(word) if word == "mm" else word in name for word in words)
        and not any(word in name for word in ("pack", "reorder", "flatten_weight", "upsample"))
    }
    assert len(suspects) > 100
    assert [name for name in suspects if is_free(name) or operator_named(name).is_free] == []
