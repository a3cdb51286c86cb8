"""`training=True`."""

import pytest
import torch
from counting_cases import CASES, Net, conv, lin, one
from helpers import detectron2_model, small_torchvision_mask_rcnn, training_inputs
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import d2flops


def passes(model, inputs, module="", **settings):
    report = d2flops.analyze(model, inputs, training=True, **settings)
    assert not report.uncounted
    forward, backward = (report.total(f"{way}_macs", module) for way in ("forward", "backward"))
    assert report.total(module=module) == forward + backward
    return forward, backward


def test_each_needed_gradient_costs_one_forward():
    model, x = nn.Sequential(lin(4, 5), lin(5, 6), lin(6, 7)), torch.ones(1, 4)
    assert [passes(model, x, name) for name in "012"] == [(20, 20), (30, 60), (42, 84)]
    model[0].requires_grad_(False)
    model[2].requires_grad_(False)
    assert [passes(model, x, name) for name in "012"] == [(20, 0), (30, 30), (42, 42)]


def test_groups():
    x, macs = torch.ones(1, 8, 5, 5, requires_grad=True), 8 * 9 * 2 * 9
    assert passes(one(conv(8, 8, 3, groups=4)), x) == (macs, 2 * macs)


def test_what_reaches_no_loss_has_no_backward():
    model = Net(lambda m, x: {"loss": m.a(x).sum(), "logits": m.b(x)}, a=lin(4, 5), b=lin(4, 6))
    assert passes(model, torch.ones(1, 4)) == (44, 20)
    assert "! b ran, but the loss" in str(d2flops.analyze(model, torch.ones(1, 4), training=True))


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_part_of_the_backward_pass(reentrant):
    block = nn.Sequential(lin(5, 6), nn.Tanh())
    model = Net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=reentrant), a=lin(4, 5), b=block)
    assert passes(model, torch.ones(1, 4), "b.0") == (30, 30 + 60)
    assert passes(model, torch.ones(1, 4), "a") == (20, 20)


def test_an_autograd_functions_own_backward_is_counted_as_it_runs():
    model, args, macs = CASES["autograd_function"]()
    assert passes(model, args) == (macs, 2 * macs)


def test_a_scripted_model():
    model = torch.jit.script(nn.Sequential(conv(3, 4, 1), conv(4, 6, 1)))
    assert passes(model, torch.ones(1, 3, 2, 2), "1") == (96, 192)


@pytest.mark.parametrize("name", ["conv_deformable", "bilinear", "conv_transposed"])
def test_weight_gradients(name):
    model, args, macs = CASES[name]()
    assert passes(model, args) == (macs, macs)


def test_nothing_to_train():
    with pytest.raises(d2flops.Error, match="requires a gradient"):
        d2flops.analyze(lin(4, 5).requires_grad_(False), torch.ones(1, 4), training=True)


def torchs_count_of_a_step(model, *args):
    torch.manual_seed(0)
    with FlopCounterMode(display=False) as counter:
        sum(model.train()(*args).values()).backward()
    torch.manual_seed(0)
    return counter.get_total_flops() // 2


def test_a_torchvision_detector():
    target = {
        "boxes": torch.tensor([[4.0, 4, 40, 50]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64).byte(),
    }
    model, inputs = small_torchvision_mask_rcnn(), ([torch.rand(3, 64, 64)], [target])
    expected = torchs_count_of_a_step(model, *inputs)
    assert sum(passes(model, inputs)) == expected
    report = d2flops.analyze(model, inputs, training=True, mode="capacity")
    assert report.macs >= expected and "foreground" in str(report)
    assert report.to_dict()["boxes"]["roi_heads.box_head"]["max"] == 16  # its sampler's cap


@pytest.mark.detectron2
@pytest.mark.parametrize("config", ["mask_rcnn_small.yaml", "retinanet_small.yaml"])
def test_a_detectron2_detector(config):
    from detectron2.utils.events import EventStorage

    model, inputs = detectron2_model(config), training_inputs()
    with EventStorage():
        expected = torchs_count_of_a_step(model, inputs)
    assert sum(passes(model, inputs)) == expected
    assert passes(model, inputs, "backbone.bottom_up.res2")[1] == 0  # frozen
    assert passes(model, inputs, "backbone", mode="capacity") == passes(model, inputs, "backbone")
