"""The note on training-only branches, as RepVGG and its kin have."""

import pytest
import timm
import torch
import torchvision
from torch import nn

import d2flops

modes = pytest.mark.parametrize("mode", ["measured", "capacity"])


class Block(nn.Module):
    def __init__(self, combine, kernels=(3, 1), **settings):
        super().__init__()
        self.a, self.b = (nn.Conv2d(4, 4, k, padding="same", **settings) for k in kernels)
        self.norm, self.frozen = nn.BatchNorm2d(4), torchvision.ops.FrozenBatchNorm2d(4)
        self.combine = combine

    def forward(self, x):
        return self.combine(self, x)


def is_noted(model, mode, channels=4, **settings):
    report = d2flops.analyze(model, torch.rand(2, channels, 32, 32), mode=mode, **settings)
    return "deployed form costs less" in " ".join(report.to_dict()["notes"])


def summed(m, x):
    return m.a(x) + m.b(x)


@modes
@pytest.mark.parametrize(
    "combine",
    [
        summed,
        lambda m, x: (m.norm(m.a(x)) + x + m.frozen(m.b(x))).relu(),
        lambda m, x: sum([m.a(x), 0.5 * m.b(x)]),
        lambda m, x: m.a(x).add_(m.b(x)),
    ],
)
def test_branches_that_merge(mode, combine):
    assert is_noted(Block(combine), mode)
    assert not is_noted(Block(combine), mode, training=True)


@modes
@pytest.mark.parametrize(
    "block",
    [
        Block(lambda m, x: m.a(x).relu() + m.b(x)),
        Block(lambda m, x: m.a(x).relu_() + m.b(x)),
        Block(lambda m, x: m.a(x) + m.b(x.relu_())),
        Block(lambda m, x: m.a(x + 1) + m.b(x + 2)),
        Block(lambda m, x: m.a(x) * x + m.b(x)),
        Block(lambda m, x: m.a(x) * m.b(x)),
        Block(lambda m, x: m.a(x[:1]) + m.b(x[1:])),
        Block(lambda m, x: (y := m.a(x)) + m.b(y)),
        Block(lambda m, x: (y := m.a(x)) + m.norm(y)),
        Block(summed, kernels=((1, 3), (3, 1))),
        Block(summed, kernels=(3, 3), dilation=2),
    ],
)
def test_branches_that_do_not(mode, block):
    assert not is_noted(block, mode)


def test_timms_repvgg_and_a_resnet():
    assert is_noted(timm.create_model("repvgg_a2"), "capacity", channels=3)
    assert not is_noted(torchvision.models.resnet18(), "capacity", channels=3)
