"""What a report says beside the cost: the input's size, the parts and the parameters."""

from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
from counting_cases import Net, conv, lin
from torch import nn
from torch.ao import quantization

import d2flops


def folded(x):
    """As YOLOX's first step is."""
    return torch.cat([x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], 1)


def padded(x):
    return F.pad(x, (0, 2, 0, 12))


def text_first(m, x):
    m.text(torch.ones(1, 1, 6, 6))
    return m.conv(padded(x))


@pytest.mark.parametrize("mode", ["measured", "capacity"])
@pytest.mark.parametrize(
    ("model", "size"),
    [
        (Net(lambda m, x: m.conv(folded(x)), conv=conv(12, 4, 1)), "20x30"),
        (Net(lambda m, x: m.conv(folded(padded(x))), conv=conv(12, 4, 1)), "32x32"),
        (nn.Sequential(nn.ZeroPad2d((0, 2, 0, 12)), nn.PixelUnshuffle(2), conv(12, 4, 1)), "32x32"),
        (Net(lambda m, x: m.conv(F.interpolate(x, (8, 9))), conv=conv(3, 4, 1)), "8x9"),
        (Net(text_first, text=lin(6, 6), conv=conv(3, 4, 1)), "32x32"),
        (Net(lambda m, x: m.fc(x.permute(0, 2, 3, 1)), fc=lin(3, 4)), "20x30"),
        (Net(lambda m, x: m.fc(x.reshape(1, 2, 5, -1)), fc=lin(180, 4)), "20x30"),
        (timm.layers.Conv2dSame(3, 4, 3, stride=2), "20x30"),
    ],
)
def test_the_input_size_is_the_padded_images(model, size, mode):
    report = d2flops.analyze(model, torch.rand(1, 3, 20, 30), mode=mode)
    assert report.to_dict()["input_sizes"] == {size: 1}


def chain(**layers):
    def forward(m, x):
        for layer in m.children():
            x = layer(x)
        return x

    return Net(forward, **layers)


@pytest.mark.parametrize(
    "front",
    [
        {"backbone": chain(stem=lin(4, 2), body=lin(2, 4)), "neck": lin(4, 8)},
        {"backbone": chain(trunk=lin(4, 4), neck=lin(4, 8))},
        {"encoder": lin(4, 4), "neck": lin(4, 8)},
    ],
)
def test_a_module_named_neck_is_the_neck(front):
    parts = d2flops.analyze(chain(**front, head=lin(8, 1)), torch.ones(1, 4)).to_dict()["parts"]
    assert {name: row["macs"] for name, row in parts.items()} == {
        "backbone": 16,
        "neck": 32,
        "head": 8,
    }


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.Linear(64, 32), torch.ones(4, 64)),
        (nn.LSTM(8, 6, num_layers=2), torch.ones(3, 1, 8)),
        (nn.GRUCell(8, 6), torch.ones(3, 8)),
    ],
)
def test_dynamically_quantized_layers_keep_their_parameters(layer, x):
    report = d2flops.analyze(quantization.quantize_dynamic(nn.Sequential(layer)), x)
    expected = sum(weight.numel() for weight in layer.parameters())
    assert (report.parameters, report.trainable_parameters) == (expected, 0)
    assert report.to_dict()["modules"]["0"]["parameters"] == expected


def test_quantized_convolutions_and_embeddings_keep_their_parameters():
    layers = torch.ao.nn.quantized
    model = Net(lambda m, x: x, conv=layers.Conv2d(3, 4, 3), table=layers.Embedding(10, 8))
    assert d2flops.analyze(model, torch.ones(1)).parameters == (108 + 4) + 80


def with_attributes(data, **attributes):
    weight = nn.Parameter(data, requires_grad=False)
    vars(weight).update(attributes)
    return weight


@pytest.mark.parametrize(
    "members",
    [
        # As DeepSpeed's ZeRO-3, bitsandbytes and GPTQ leave a layer.
        {"weight": with_attributes(torch.empty(0), ds_numel=2048)},
        {
            "weight": with_attributes(
                torch.zeros(1024, 1).byte(), quant_state=SimpleNamespace(shape=(32, 64))
            )
        },
        {
            "qweight": with_attributes(torch.zeros(8, 32).int()),
            "scales": with_attributes(torch.ones(32)),
            "in_features": 64,
            "out_features": 32,
        },
    ],
)
def test_packed_and_partitioned_weights_count_as_what_they_stand_for(members):
    layer = Net(lambda m, x: x, bias=nn.Parameter(torch.zeros(32)), **members)
    assert d2flops.analyze(nn.Sequential(layer), torch.ones(1)).parameters == 64 * 32 + 32
