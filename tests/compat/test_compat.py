"""The drop-in counters, against the real ptflops and Classy Vision."""

import copy
import io
import logging
from types import SimpleNamespace

import ptflops as real_ptflops
import pytest
import torch
import torch.nn.functional as F
import torchvision
from classy_vision.generic import profiler as real_classy
from counting_cases import Net, conv, lin, one
from helpers import detectron2_model, image_inputs
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import d2flops
from d2flops.compat import classy, ptflops
from d2flops.compat.profile_conv import ProfileConv

CLASSIFIERS = ["resnet50", "resnext50_32x4d", "vgg11", "densenet121", "mobilenet_v2"]
BACKENDS = ["pytorch", "aten"]


def macs(model, shape, tool=ptflops, **settings):
    return tool.get_model_complexity_info(model, shape, False, False, **settings)[0]


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.slow
def test_classifiers_equal_the_real_tools(name):
    model, shape = torchvision.models.get_model(name), (3, 64, 96)
    for backend in BACKENDS:
        ours, theirs = io.StringIO(), io.StringIO()
        for settings in (
            {"as_strings": False},
            {"flops_units": "MMac", "param_units": "K", "output_precision": 3},
        ):
            result = ptflops.get_model_complexity_info(
                model, shape, ost=ours, backend=backend, **settings
            )
            assert result == real_ptflops.get_model_complexity_info(
                copy.deepcopy(model), shape, ost=theirs, backend=backend, **settings
            )
        assert ours.getvalue() == theirs.getvalue()
    shape = (3, 224, 224) if name == "vgg11" else shape  # its adaptive pool cannot grow an input
    assert classy.compute_flops(model, shape) == real_classy.compute_flops(model, shape)
    assert classy.compute_activations(
        model, shape, include_linear=True
    ) == real_classy.compute_activations(model, shape)
    assert classy.count_params(model) == real_classy.count_params(model)


def test_published_figures():
    model = torchvision.models.resnet50()
    assert [macs(model, (3, 224, 224), backend=b) for b in BACKENDS] == [
        4_132_436_968,
        4_089_185_256,
    ]
    assert ptflops.get_model_complexity_info(model, (3, 224, 224), False) == (
        "4.13 GMac",
        "25.56 M",
    )
    assert classy.compute_flops(model) == 4_122_928_616
    assert classy.compute_activations(model) == 11_114_984 - 1000


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.LSTM(4, 5, 2, batch_first=True), (3, 4)),
        (nn.GRUCell(4, 5), (4,)),
        (
            nn.Sequential(
                nn.ConvTranspose2d(4, 2, 3),
                nn.Upsample(scale_factor=2),
                nn.GroupNorm(1, 2),
                nn.GELU(),
            ),
            (4, 3, 3),
        ),
        (
            nn.Sequential(nn.LayerNorm(4), nn.LeakyReLU(), nn.SiLU(), nn.Softmax(1), nn.PReLU()),
            (3, 4),
        ),
        (Net(lambda m, x: torch.add(x, x.mul(2)) + x * x), (3, 4)),
        (
            Net(
                lambda m, x: m.c(x, x.new_zeros(1, 18, 3, 3)),
                c=torchvision.ops.DeformConv2d(4, 2, 3),
            ),
            (4, 5, 5),
        ),
    ],
)
def test_other_layers_equal_ptflops(model, shape):
    assert macs(model, shape) == macs(copy.deepcopy(model), shape, real_ptflops) > 0


@given(
    st.integers(0, 10**13),
    st.sampled_from([None, "GMac", "KMac", "M", "K", "B", "other"]),
    st.integers(0, 4),
)
def test_strings_equal_ptflops(count, units, precision):
    for name in ("flops_to_string", "params_to_string"):
        assert getattr(ptflops, name)(count, units, precision) == getattr(real_ptflops.utils, name)(
            count, units, precision
        )


def test_ptflops_arguments(capsys):
    model, aten = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Tanh()), torch.ops.aten

    def hook(module, inputs, output):
        module.__flops__ += 100 * output.numel()

    for settings in [
        {"ignore_modules": [nn.Linear]},
        {"custom_modules_hooks": {nn.Tanh: hook}},
        {"backend_specific_config": {"count_functional": False}},
        {"input_constructor": lambda size: {"input": torch.ones(3, *size)}},
        {"backend": "aten", "ignore_modules": [aten.addmm]},
        {
            "backend": "aten",
            "custom_modules_hooks": {aten.tanh: lambda inputs, outputs: outputs[0].numel()},
        },
    ]:
        assert macs(model, (4,), **settings) == macs(
            copy.deepcopy(model), (4,), real_ptflops, **settings
        )
    capsys.readouterr()
    macs(model, (4,), verbose=True)
    assert capsys.readouterr().out == "Warning: module Tanh is treated as a zero-op.\n"
    macs(nn.Sequential(nn.Tanh(), nn.Tanh()), (4,), verbose=True, backend="aten")
    assert capsys.readouterr().out == "Warning: aten.tanh operation is treated as a zero-op.\n"
    assert ptflops.get_model_complexity_info(model, (9,)) == (None, None)
    assert "cannot be multiplied" in capsys.readouterr().out


@pytest.mark.parametrize("backend", BACKENDS)
def test_ptflops_bugs_are_not_inherited(backend):
    class Subclass(nn.Conv2d):
        pass

    shared, relu = lin(4, 4), F.relu
    assert macs(Subclass(3, 2, 1), (3, 2, 2), backend=backend) == 8 * 3 + 8
    assert macs(Net(lambda m, x: x @ x.mT), (3, 4), backend=backend) == 9 * 4
    assert (
        macs(Net(lambda m, x: F.scaled_dot_product_attention(x, x, x)), (2, 3, 4), backend=backend)
        == 2 * 9 * 8
    )
    assert macs(Net(lambda m, x: m.a(x), a=one(shared), b=one(shared)), (4,), backend=backend) == 16
    assert macs(Net(lambda m, x: x @ x.T if F.relu is relu else x), (4,), backend=backend) == 4


@pytest.mark.detectron2
def test_ptflops_counts_all_of_a_retinanet():
    model = detectron2_model("COCO-Detection/retinanet_R_50_FPN_1x")
    assert (
        35.1e9
        < macs(model, (320, 480), input_constructor=lambda size: image_inputs(*size))
        < 35.3e9
    )


def test_classy_inputs_and_own_methods():
    class Own(nn.Sequential):
        def flops(self, x):
            return 1000

        def activations(self, out, x):
            return 7

    model = Net(
        lambda m, d: (m.a(d["x"]), m.a(d["x"]), m.own(d["y"])),
        a=conv(3, 2, 1),
        own=Own(conv(3, 9, 1)),
        idle=lin(2, 2),
    )
    shapes = {"x": (3, 2, 2), "y": (3, 1, 1)}
    assert (
        classy.compute_flops(model, shapes)
        == classy.compute_flops(model, list(shapes.values()), ["x", "y"])
        == 2 * 24 + 1000
    )
    assert classy.compute_activations(model, shapes) == 2 * 8 + 7
    assert classy.count_params(model) == 6 + 27 + 4
    dilated = Net(lambda m, d: m.a(d["x"]), a=conv(1, 1, 3, dilation=2))
    assert classy.compute_flops(dilated, (1, 6, 6), "x") == 4 * 9
    with pytest.raises(classy.ClassyProfilerNotImplementedError) as raised:
        classy.compute_flops(nn.Sequential(nn.Hardswish()), (1,))
    assert isinstance(raised.value, NotImplementedError)


def test_the_classy_hook(caplog):
    caplog.set_level(logging.INFO)
    hook, model = classy.ModelComplexityHook(), nn.Sequential(conv(3, 2, 1))
    hook.on_start(
        SimpleNamespace(
            base_model=model, config={"HOOKS": {"MODEL_COMPLEXITY": {"INPUT_SHAPE": [3, 2, 2]}}}
        )
    )
    assert (hook.num_flops, hook.num_activations, hook.num_parameters) == (24, 8, 6)
    assert "Number of activations in model: 8" in caplog.text
    model.input_shape = (5, 2, 2)
    hook.on_start(SimpleNamespace(base_model=model), {})
    assert (hook.num_flops, hook.num_activations, hook.num_parameters) == (0, 0, 6)


def test_classy_visions_task_takes_the_hook():
    from classy_vision.tasks import ClassificationTask

    hook = classy.ModelComplexityHook.from_config({})
    task = ClassificationTask().set_model(nn.Sequential(conv(3, 2, 1))).set_hooks([hook])
    task.base_model.input_shape = (3, 2, 2)
    task.hooks[0].on_start(task)
    assert hook.num_flops == 24


@pytest.mark.parametrize("backend", real_ptflops.FLOPS_BACKEND)
def test_ptflops_own_enum(backend):
    assert macs(conv(3, 4, 3), (3, 8, 8), backend=backend) == 36 * 4 * 27


def test_torchaos_quantized_weights():
    quantization = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(lin(32, 16), nn.ReLU(), lin(16, 8)), torch.rand(1, 32)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    before, products = model(x), 32 * 16 + 16 * 8
    assert d2flops.FlopCountAnalysis(model, x).total() == d2flops.analyze(model, x).macs == products
    assert (
        macs(model, (32,)) == products + 2 * 16 and macs(model, (32,), backend="aten") == products
    )
    assert torch.equal(model(x), before)


def test_profile_conv():
    model = nn.Sequential(
        nn.Conv2d(3, 4, (1, 3)), nn.GELU(), nn.AvgPool2d((2, 3)), lin(2, 5), nn.LayerNorm(5)
    )
    profile = ProfileConv(model)
    expected = (
        [4 * 4 * 6 * 3 * 3, 4 * 4 * 6, 4 * 2 * 2 * 6, 4 * 2 * 2 * 5, 2 * 4 * 2 * 5],
        [36 + 4, 10, 10],
    )
    assert profile(torch.ones(2, 3, 4, 8)) == profile(torch.ones(1, 3, 4, 8)) == expected
