"""`batch_size` and `precision`."""

import pytest
import torch
from helpers import (
    CONFIGS,
    TINY,
    detr_config,
    small_torchvision_mask_rcnn,
    tiny_macs,
    torch_macs,
    write_coco,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from yolo_models import write_model

import d2flops

MODES = ["measured", "capacity"]
SIDES = st.integers(4, 24)


@settings(max_examples=15)
@given(st.lists(st.tuples(SIDES, SIDES), min_size=1, max_size=6), st.integers(1, 4))
def test_a_batch_is_padded_to_its_largest_sides(tmp_path_factory, sizes, batch_size):
    data = write_coco(tmp_path_factory.mktemp("data"), sizes)
    batches = [sizes[start : start + batch_size] for start in range(0, len(sizes), batch_size)]
    costs = [batch_size * tiny_macs(*map(max, zip(*batch, strict=True))) for batch in batches]
    for mode in MODES:
        report = d2flops.count(TINY, data, batch_size=batch_size, mode=mode)
        assert (report.num_samples, report.macs.max) == (len(costs), max(costs))
        assert report.macs.mean == pytest.approx(sum(costs) / len(costs))


def test_an_unreadable_image_leaves_its_batch_whole(tmp_path):
    data = write_coco(tmp_path, [(8, 8), (30, 30), (8, 8), (8, 8)])
    (tmp_path / "2.jpg").write_bytes(b"damaged")
    report = d2flops.count(TINY, data, batch_size=2, mode="measured", skip_unreadable=True)
    assert (report.macs.max, report.to_dict()["skipped_images"]) == (2 * tiny_macs(8, 8), 1)


@pytest.mark.parametrize("mode", MODES)
def test_batch_norm_that_needs_two_images(mode):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5))
    asked = {"shape": (4, 4), "training": True, "mode": mode}
    with pytest.raises(d2flops.Error, match="batch_size=2"):
        d2flops.count(model, **asked)
    assert d2flops.count(model, batch_size=2, **asked).macs.mean == 2 * 2 * 15


@pytest.mark.parametrize("training", [False, True])
def test_torchvision_pads_a_wide_and_a_tall_image_to_a_square(tmp_path, training):
    data = write_coco(tmp_path, [(40, 60), (60, 40)])
    report = d2flops.count(small_torchvision_mask_rcnn(), data, batch_size=2, training=training)
    assert report.to_dict()["input_sizes"] == {"96x96": 1}
    assert report.total("forward_macs", "backbone.0").mean == 2 * 24 * 24 * 8 * 27


@pytest.mark.detectron2
@pytest.mark.parametrize("training", [False, True])
def test_detectron2_has_the_boxes_of_every_image(training):
    one, three = (
        d2flops.count(
            CONFIGS / "mask_rcnn_small.yaml", shape=(64, 96), training=training, batch_size=n
        )
        for n in (1, 3)
    )
    assert three.macs.mean == 3 * one.macs.mean
    assert "1 sample of 3 images" in str(three)


@pytest.mark.parametrize("kind", ["detect", "segment", "pose"])
def test_a_yolos_loss_takes_a_batch(tmp_path, kind):
    model, data = write_model(tmp_path, kind), write_coco(tmp_path, [(40, 60), (60, 40)])
    model = d2flops.Model(model, overrides={"imgsz": 96})
    pair = d2flops.count(model, data, batch_size=2, training=True, mode="measured")
    square = d2flops.count(model, shape=(96, 96), training=True, mode="measured")
    assert pair.total(module="model.0").mean == 2 * square.total(module="model.0").mean


def test_detr_is_told_where_the_padding_is(tmp_path):
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    config = detr_config(backbone, d_model=32, encoder_layers=1, decoder_layers=1, num_queries=5)
    model, masks = transformers.DetrForObjectDetection(config), []
    model.register_forward_pre_hook(
        lambda _, args, keywords: masks.append(keywords["pixel_mask"].sum((1, 2)).tolist()),
        with_kwargs=True,
    )
    d2flops.count(model, write_coco(tmp_path, [(10, 12), (15, 10)]), batch_size=2)
    assert masks[0] == [800 * 960, 1200 * 800]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_autocast_halves_the_activations_and_changes_no_count(mode, precision):
    model = nn.Sequential(nn.Conv2d(3, 64, 1, bias=False), nn.ReLU())
    report = d2flops.count(model, shape=(16, 16), mode=mode, precision=precision, memory=True)
    assert report.macs.mean == torch_macs(model, torch.rand(1, 3, 16, 16))
    image, cast_weights = 256 * 3 * 4, 64 * 3 * 2
    assert report.to_dict()["memory"]["activations"] == image + cast_weights + 2 * 256 * 64 * 2
    assert f"in {precision}" in str(report) and "autocast types" in str(report)
    assert not torch.is_autocast_enabled("cpu")


class InFullPrecision(nn.ModuleList):
    """Its layers note the types that they put out."""

    def __init__(self, types):
        super().__init__(nn.Conv2d(3, 3, 1) for _ in range(4))
        for layer in self:
            layer.register_forward_hook(lambda _, args, output: types.append(output.dtype))

    @torch.autocast("cuda", enabled=False)
    def decorated(self, images):
        return self[0](images)

    def forward(self, images):
        self.decorated(images)
        for layer, enabled in [(self[1], False), (self[2], True)]:
            with torch.autocast("cuda", enabled=enabled):
                layer(images)
        return self[3](images)


def test_a_block_that_leaves_cudas_autocast_leaves_the_cpus():
    types, methods = [], dict(vars(torch.autocast))
    d2flops.count(InFullPrecision(types), shape=(8, 8), precision="bf16", device="cpu")
    assert types == [torch.float32, torch.float32, torch.bfloat16, torch.bfloat16]
    assert dict(vars(torch.autocast)) == methods


@pytest.mark.detectron2
@pytest.mark.parametrize("mode", MODES)
def test_a_detector_trains_under_autocast(mode):
    full, half = (
        d2flops.count(
            CONFIGS / "retinanet_small.yaml",
            shape=(64, 96),
            training=True,
            mode=mode,
            precision=precision,
        )
        for precision in ("fp32", "bf16")
    )
    assert (half.macs, half.uncounted) == (full.macs, {})


def test_a_report_on_your_own_inputs_states_them():
    def stated(model, inputs):
        report = d2flops.analyze(model, inputs).to_dict()
        return report["batch_size"], report["precision"]

    images = torch.rand(3, 3, 4, 4)
    assert stated(nn.Conv2d(3, 1, 1).bfloat16(), images.bfloat16()) == (3, "bf16")
    with torch.autocast("cpu", torch.float16):
        assert stated(nn.Linear(4, 1), images[0]) == (None, "fp16")


def test_a_comparison_says_what_differs():
    reports = [
        d2flops.count(TINY, shape=(8, 8), **s) for s in ({}, {"batch_size": 2, "precision": "bf16"})
    ]
    warnings = " ".join(d2flops.compare(reports).to_dict()["warnings"])
    assert "same batch size (A: 1; B: 2)" in warnings and "same precision" in warnings


def test_bad_values_are_refused(cli):
    assert cli("analyze", TINY, "--batch-size=0").is_refusal("--batch-size", "at least 1")
    assert cli("analyze", TINY, "--batch-size=5000").is_refusal("--batch-size", "1,024")
    assert cli("analyze", TINY, "--precision=fp8").is_refusal("bf16")
    for bad in ({"batch_size": 1.5}, {"precision": torch.float16}, {"memory": "yes"}):
        with pytest.raises(d2flops.Error, match=next(iter(bad))):
            d2flops.count(TINY, **bad)
    with pytest.raises(d2flops.Error, match="own batches"):
        d2flops.count(d2flops.Model(TINY, loader=lambda: [torch.rand(1, 3, 4, 4)]), batch_size=2)
