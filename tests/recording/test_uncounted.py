"""No silent zero, and `register_rule`."""

import math
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from counting_cases import Net, lin, one, op
from helpers import hidden_kernel
from torch import nn

import d2flops

X = torch.ones(3, 4)


def through_numpy(x, weight):
    return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T)


def hidden_linear_class():
    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(5, 4))

        def forward(self, x):
            return through_numpy(x, self.weight) + 1

    return Hidden


def hidden_function_class():
    class HiddenFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return through_numpy(x, weight)

        @staticmethod
        def backward(ctx, grad):
            return None, torch.zeros(5, 4)

    return HiddenFunction


def custom_operator(name):
    @torch.library.custom_op(f"d2flops_tests::{name}", mutates_args=())
    def operator(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return through_numpy(x, weight)

    return operator


def calling(function):
    return one(Net(lambda m, x: function(x, m.w), w=nn.Parameter(torch.ones(5, 4))))


def linear_rule(call):
    return math.prod(call.outputs[0]) * call.inputs[0][-1]


@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_an_unknown_operator_is_named_with_its_module(mode):
    report = d2flops.analyze(calling(custom_operator(mode)), X, mode=mode)
    assert report.uncounted == {f"d2flops_tests::{mode}": 1}
    assert all(part in str(report) for part in ("≥", "lower bound", "in layer", "register_rule"))


def test_costly_torch_operators_without_a_rule():
    model = op(lambda x: (torch.fft.rfft(x), torch.linalg.inv(x @ x.T + torch.eye(3))))
    assert d2flops.analyze(model, X).uncounted == {"aten::_fft_r2c": 1, "aten::linalg_inv_ex": 1}
    assert d2flops.FlopCountAnalysis(model, X).unsupported_ops() == {
        "aten::fft_rfft": 1,
        "aten::linalg_inv": 1,
    }


@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_work_behind_the_dispatchers_back(mode):
    assert d2flops.analyze(one(hidden_linear_class()()), X, mode=mode).uncounted == {"Hidden": 1}
    model = op(hidden_function_class().apply)
    assert d2flops.analyze(model, (X, torch.ones(5, 4)), mode=mode).uncounted == {
        "HiddenFunction": 1
    }


def test_a_trace_names_an_opaque_function():
    flops = d2flops.FlopCountAnalysis(calling(hidden_function_class().apply), X)
    assert flops.unsupported_ops() == {"prim::PythonOp.HiddenFunction": 1}


def scripted_product(x):
    return x @ x.T


def test_a_trace_names_a_script_that_hides_a_product():
    model = op(torch.jit.script(scripted_product))
    assert d2flops.FlopCountAnalysis(model, X).unsupported_ops() == {"prim::CallFunction": 1}
    assert d2flops.analyze(model, X).macs == 3 * 3 * 4


def scan_of_an_intermediate(u, w):
    """As Mamba's fused path does. Every operand is also read in plain sight."""
    return F.linear(hidden_kernel(lambda v: v.cumsum(0), F.linear(u, w)), w.T)


def through_numpy_in_between(u, w):
    return F.linear(torch.from_numpy(F.linear(u, w).numpy().cumsum(0)), w.T)


def gathered_out_of_sight(u, w):
    """As a sparse convolution does: its C++ fills a buffer, and no visible operator reads `u`."""
    return F.linear(torch.zeros(3, 4), w)


def visibly(u, w):
    result = torch.empty(3, 5)
    for row in range(3):
        result[row] = w @ u[row]
    return result


@pytest.mark.parametrize("mode", ["measured", "capacity"])
@pytest.mark.parametrize(
    "body", [scan_of_an_intermediate, through_numpy_in_between, gathered_out_of_sight, visibly]
)
def test_a_function_that_hides_part_of_its_work(body, mode):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u, w):
            return body(u, w.detach())

    report = d2flops.analyze(calling(Fused.apply), X, mode=mode)
    assert report.macs > 0 and report.uncounted == ({} if body is visibly else {"Fused": 1})
    assert ("exact" in str(report)) == (body is visibly)


@pytest.mark.parametrize("mode", ["measured", "capacity"])
@pytest.mark.parametrize("x", [X, X[:1]])
@pytest.mark.parametrize(
    "by_hand",
    [
        lambda x, w: (x[:, None].cos() * w).sum(-1),
        lambda x, w: (x[:, None] * w.softmax(-1)).mean(-1),
        lambda x, w: (x[:, None] - w).abs().sum(-1),
        lambda x, w: (x[:, None] - w).norm(dim=-1),
    ],
)
def test_weights_broadcast_and_summed_beside_a_linear(by_hand, x, mode):
    report = d2flops.analyze(calling(lambda x, w: F.linear(x, w) + by_hand(x, w)), x, mode=mode)
    assert report.uncounted == {"Net": 1}


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: torch.cdist(x, w, p=1),
        lambda x, w: torch.stack([(x * row).sum(-1) for row in w]),
        lambda x, w: through_numpy(x, F.normalize(w)),
    ],
)
def test_other_layers_written_by_hand(layer):
    assert d2flops.analyze(calling(layer), X).uncounted


def test_a_backward_pass_that_hides_its_work():
    class HalfHidden(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            return x @ w.T

        @staticmethod
        def backward(ctx, grad):
            return None, through_numpy(grad.T, X.T)

    report = d2flops.analyze(calling(HalfHidden.apply), X, training=True)
    assert report.uncounted == {"HalfHidden": 1}


def test_multiply_and_sum_without_weights_is_free():
    report = d2flops.analyze(
        calling(lambda x, w: (x[:, None] * F.linear(x, w)[..., None]).sum(1)), X
    )
    assert (report.macs, report.uncounted) == (60, {})


def test_a_matmul_written_by_hand():
    report = d2flops.analyze(calling(lambda x, w: (x[:, None] * w).sum(-1)), X)
    assert report.uncounted == {"Net": 1}


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    nested = torch.nested.nested_tensor([X, X[:2]], layout=layout)
    assert d2flops.analyze(lin(4, 5), nested).uncounted == {"aten::linear": 1}


def test_a_script_optimized_out_of_the_dispatcher():
    model = torch.jit.optimize_for_inference(torch.jit.script(nn.Conv2d(3, 4, 1).eval()))
    report = d2flops.analyze(model, torch.ones(1, 3, 2, 2))
    assert report.macs == 48 or report.uncounted == {"prim::mkldnn_convolution": 1}


def test_a_trace_without_outputs_is_no_zero():
    with pytest.raises(d2flops.Error, match="returns no tensor"):
        d2flops.FlopCountAnalysis(Net(lambda m, x: m.fc(x).shape[:0], fc=lin(4, 5)), X).total()


def test_work_in_another_thread():
    def forward(m, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(m.fc, x).result()

    assert d2flops.analyze(Net(forward, fc=lin(4, 5)), X).uncounted == {"Linear": 1}


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x + w[:3],
        lambda x, w: x * w[:3],
        lambda x, w: (x + w[:3]).mean(0),
        lambda x, w: w,
        lambda x, w: F.embedding(x.long(), w),
        lambda x, w: F.layer_norm(x, (3, 4), w[:3]),
        lambda x, w: torch.cat([x, w.half().float()]),
    ],
)
def test_tables_and_scales_raise_no_noise(use):
    assert d2flops.analyze(calling(use), X).uncounted == {}


@pytest.mark.parametrize("kind", ["operator", "function", "module"])
def test_a_rule_serves_every_way_of_counting(kind):
    if kind == "module":
        model = one((target := hidden_linear_class())())
    else:
        target = custom_operator("ruled") if kind == "operator" else hidden_function_class()
        model = calling(getattr(target, "apply", target))
    d2flops.register_rule(target)(linear_rule)
    for mode in ("measured", "capacity"):
        report = d2flops.analyze(model, X, mode=mode)
        assert (report.total(module="layer"), report.activations, report.uncounted) == (60, 15, {})
    assert d2flops.FlopCountAnalysis(model, X).total("model.layer") == 60


def test_a_rule_replaces_what_runs_inside():
    class Sparse(nn.Linear):
        pass

    d2flops.register_rule(
        Sparse, lambda call: call.module.weight.numel() // 2, backward=lambda _: 7
    )
    report = d2flops.analyze(Sparse(4, 5), X, training=True)
    assert (report.total("forward_macs"), report.total("backward_macs")) == (10, 7)


def test_a_ruled_functions_backward_has_a_default():
    function = hidden_function_class()
    d2flops.register_rule(function, linear_rule)
    assert d2flops.analyze(calling(function.apply), X, training=True).macs == 60 + 60


def test_bad_rules():
    with pytest.raises(d2flops.Error, match="module class"):
        d2flops.register_rule(lin(4, 5), linear_rule)
    d2flops.register_rule(cls := hidden_linear_class(), lambda call: None)
    with pytest.raises(d2flops.Error, match="returned None"):
        d2flops.analyze(cls(), X)


@pytest.mark.skipif(version("transformers") < "5", reason="its PyTorch form is no class in 4")
def test_deformable_attention_costs_what_its_pytorch_form_does():
    from transformers.models.deformable_detr.modeling_deformable_detr import (
        MultiScaleDeformableAttention,
    )

    class MSDeformAttnFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, shapes, starts, locations, weights, step):
            return torch.zeros(2, 7, 3 * 8)

    levels = [(4, 5), (2, 3)]
    args = (torch.rand(2, 26, 3, 8), torch.rand(2, 7, 3, 2, 4, 2), torch.rand(2, 7, 3, 2, 4))
    pure = Net(
        lambda m, v, points, w: m.pure(v, None, levels, None, points, w, 1),
        pure=MultiScaleDeformableAttention(),
    )
    fused = op(
        lambda v, points, w: MSDeformAttnFunction.apply(
            v, torch.tensor(levels), None, points, w, 64
        )
    )
    expected = {"grid_sampler": 4 * 2 * 3 * 8 * 7 * 2 * 4}
    for model in (pure, fused):
        for mode in ("measured", "capacity"):
            report = d2flops.analyze(model, args, mode=mode)
            assert (report.by_operator("fvcore"), report.macs, report.uncounted) == (
                expected,
                0,
                {},
            )
    assert d2flops.FlopCountAnalysis(fused, args).by_operator() == expected


def test_asking_a_library_for_its_version_is_free():
    model = op(lambda x: x + torch.ops.torchvision._cuda_version())
    assert d2flops.analyze(model, X).uncounted == {}
