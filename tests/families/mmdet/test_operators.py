"""mmcv's operators, with prices from arithmetic."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet_models import FASTER_RCNN, offline, small  # noqa: F401
from torch import nn

import d2flops

pytestmark = pytest.mark.mmdet

CHANNELS, HEIGHT, WIDTH = 8, 10, 12
PIXELS = HEIGHT * WIDTH
STEM = PIXELS * CHANNELS * 3
ROIS = torch.tensor([[0.0, 1, 1, 6, 7]] * 5)


class Around(nn.Module):
    """A layer between two convolutions. The second one's cost shows the layer's output shape."""

    def __init__(self, layer, call=None):
        super().__init__()
        self.stem, self.layer, self.tail = nn.Conv2d(3, CHANNELS, 1), layer, nn.Conv1d(1, 1, 1)
        self.call = call or (lambda layer, features: layer(features))

    def forward(self, images):
        return self.tail(self.call(self.layer, self.stem(images)).reshape(1, 1, -1)).sum()


def pooling(layer, features):
    return layer(features, ROIS)


def focal(layer, features):
    return layer(features[0].flatten(1).T, torch.zeros(PIXELS, dtype=torch.long))


def attending(layer, features):
    tokens, shapes = features.flatten(2).transpose(1, 2), torch.tensor([[HEIGHT, WIDTH]])
    points = torch.rand(1, PIXELS, 1, 2)
    return layer(tokens, reference_points=points, spatial_shapes=shapes, level_start_index=[0])


def cases():
    """By name: the layer, how it is called, its MACs and its output's elements."""
    from mmcv import ops

    conv, same = PIXELS * CHANNELS * 9, PIXELS * CHANNELS  # for one output channel; a feature map
    pooled = 5 * CHANNELS * 4
    offsets = 5 * (CHANNELS * 4 * 16 + 16 * 16 + 16 * 2 * 4)
    return {
        "RoIAlign": (ops.RoIAlign(2), pooling, 0, pooled),
        "RoIPool": (ops.RoIPool(2), pooling, 0, pooled),
        "PrRoIPool": (ops.PrRoIPool(2), pooling, 0, pooled),
        "DeformRoIPool": (ops.DeformRoIPoolPack(2, CHANNELS, 16), pooling, offsets, pooled),
        "ModulatedDeformRoIPool": (
            ops.ModulatedDeformRoIPoolPack(2, CHANNELS, 16),
            pooling,
            offsets + 5 * (CHANNELS * 4 * 16 + 16 * 4),
            pooled,
        ),
        "BorderAlign": (
            ops.BorderAlign(3),
            lambda layer, features: layer(features, torch.ones(1, PIXELS, 4)),
            0,
            same,
        ),
        "DeformConv": (ops.DeformConv2dPack(8, 8, 3, padding=1), None, conv * (18 + 8), same),
        "ModulatedDeformConv": (
            ops.ModulatedDeformConv2dPack(8, 4, 3, padding=1),
            None,
            conv * (27 + 4),
            same // 2,
        ),
        "CARAFE": (
            ops.CARAFEPack(CHANNELS, 2, up_kernel=5, compressed_channels=4),
            None,
            same * 4 + PIXELS * 4 * 9 * (4 * 25) + 4 * same * 25,
            4 * same,
        ),
        # Two convolutions, a switch, and two 1x1 convolutions of the mean.
        "SAConv": (ops.SAConv2d(8, 8, 3, padding=1), None, 2 * conv * 8 + same + 2 * 64, same),
        "DeformableSAConv": (
            ops.SAConv2d(8, 8, 3, padding=1, use_deform=True),
            None,
            2 * conv * (18 + 8) + same + 2 * 64,
            same,
        ),
        "CornerPool": (ops.CornerPool("top"), None, 0, same),
        "SimpleRoIAlign": (ops.SimpleRoIAlign(2, 1.0), pooling, 0, pooled),  # by point_sample
        "SigmoidFocalLoss": (ops.SigmoidFocalLoss(2, 0.25, reduction="none"), focal, 0, same),
        "SoftmaxFocalLoss": (ops.SoftmaxFocalLoss(2, 0.25, reduction="none"), focal, 0, PIXELS),
        "MeanFocalLoss": (ops.SigmoidFocalLoss(2, 0.25), focal, 0, 1),
        # Values and outputs, and for 2 heads and 3 points, offsets and weights.
        "DeformableAttention": (
            ops.MultiScaleDeformableAttention(8, 2, 1, 3, batch_first=True),
            attending,
            same * (8 + 8 + 12 + 6),
            same,
        ),
    }


ON_A_CPU = """RoIAlign DeformConv ModulatedDeformConv SAConv DeformableSAConv CornerPool
    SimpleRoIAlign DeformableAttention""".split()
ON_A_GPU = """RoIPool PrRoIPool DeformRoIPool ModulatedDeformRoIPool BorderAlign CARAFE
    SigmoidFocalLoss SoftmaxFocalLoss MeanFocalLoss""".split()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "capacity") for name in ON_A_CPU + ON_A_GPU] + [(n, "measured") for n in ON_A_CPU],
)
def test_an_operators_price(name, mode, training):
    layer, call, macs, outputs = cases()[name]
    images = torch.rand(1, 3, HEIGHT, WIDTH)
    report = d2flops.analyze(Around(layer, call), images, mode=mode, training=training)
    assert report.uncounted == {}
    passes = 3 if training else 1  # a gradient for each operand, but for the image
    assert report.total(module="layer") == passes * macs
    assert report.total(module="tail") == passes * outputs
    assert report.total(module="stem") == min(passes, 2) * STEM


@settings(max_examples=20)
@given(
    kernel=st.sampled_from([1, 3, (1, 3)]),
    stride=st.sampled_from([1, 2, (2, 1)]),
    padding=st.integers(0, 2),
    dilation=st.integers(1, 2),
    mode=st.sampled_from(["capacity", "measured"]),
)
def test_offsets_that_are_too_large_change_no_size(kernel, stride, padding, dilation, mode):
    """DyHead gives each level's offsets to the next coarser one too."""
    from mmcv.ops import ModulatedDeformConv2d

    geometry = (CHANNELS, 4, kernel, stride, padding, dilation)
    plain = nn.Conv2d(*geometry)
    outputs, taps = (
        plain(torch.rand(1, CHANNELS, HEIGHT, WIDTH)).numel(),
        plain.weight[0, 0].numel(),
    )
    offsets, mask = torch.zeros(1, 2 * taps, 24, 24), torch.ones(1, taps, 24, 24)
    model = Around(ModulatedDeformConv2d(*geometry), lambda layer, x: layer(x, offsets, mask))
    report = d2flops.analyze(model, torch.rand(1, 3, HEIGHT, WIDTH), mode=mode)
    assert report.total(module="layer") == outputs * CHANNELS * taps
    assert report.total(module="tail") == outputs


def masked(layer, features):
    return layer(features, features[:, 0] > 0)


def test_a_masked_convolution_is_dense_at_capacity():
    from mmcv.ops import MaskedConv2d

    model = Around(MaskedConv2d(CHANNELS, 4, 3, padding=1), masked)
    report = d2flops.analyze(model, torch.rand(1, 3, HEIGHT, WIDTH), mode="capacity")
    assert report.uncounted == {}
    assert report.total(module="layer") == PIXELS * 4 * CHANNELS * 9
    assert report.macs - report.value_dependent_macs == STEM
    assert report.total(module="tail") == PIXELS * 4


@settings(max_examples=10)
@given(kept=st.integers(0, PIXELS), mode=st.sampled_from(["capacity", "measured"]))
def test_a_masked_convolution_costs_what_its_mask_keeps(kept, mode):
    """Its two kernels need a GPU, and only move data. A measured run does without them here."""
    from mmcv.ops import MaskedConv2d, masked_conv

    mask = (torch.arange(PIXELS) < kept).view(1, HEIGHT, WIDTH)
    model = Around(MaskedConv2d(CHANNELS, 4, 3, padding=1), lambda layer, x: layer(x, mask))
    with pytest.MonkeyPatch.context() as patch:
        if mode == "measured":
            for kernel in ("masked_im2col_forward", "masked_col2im_forward"):
                patch.setattr(masked_conv.ext_module, kernel, lambda *_, **__: None)
        report = d2flops.analyze(model, torch.rand(1, 3, HEIGHT, WIDTH), mode=mode)
    assert (report.total(module="layer"), report.uncounted) == (kept * 4 * CHANNELS * 9, {})


@pytest.mark.parametrize("mode", ["capacity", "measured"])
@pytest.mark.parametrize(
    ("nms", "kept"),
    [
        ({"type": "nms"}, PIXELS),
        ({"type": "nms", "max_num": 7}, 7),
        ({"type": "nms", "split_thr": 10}, PIXELS),
        ({"type": "nms", "split_thr": 10, "max_num": 7}, 7),
        ({"type": "soft_nms", "min_score": 0}, PIXELS),
    ],
)
def test_nms_is_free_and_keeps_boxes_that_are_apart(nms, kept, mode):
    from mmcv.ops import batched_nms

    def suppress(_, features):
        scores = features[0, 0].flatten().sigmoid()
        boxes = torch.arange(PIXELS)[:, None] * 10 + torch.tensor([0, 0, 5, 5]) + scores[:, None]
        labels = (scores > 0.5).long()
        return batched_nms(boxes, scores, labels, nms | {"iou_threshold": 0.5})[1].float()

    model = Around(nn.Identity(), suppress)
    report = d2flops.analyze(model, torch.rand(1, 3, HEIGHT, WIDTH), mode=mode)
    assert (report.macs, report.value_dependent_macs, report.uncounted) == (STEM + kept, kept, {})


def test_a_kernel_that_needs_a_gpu_says_so(cli, tmp_path):
    layer = {"_delete_": True, "type": "RoIPool", "output_size": 7}
    path = small(FASTER_RCNN, tmp_path, model__roi_head__bbox_roi_extractor__roi_layer=layer)
    done = cli("analyze", path, "--shape", "64x96", "--mode", "measured", "--device", "cpu")
    assert done.is_refusal("roi_pool", "needs a GPU", "--mode capacity")
