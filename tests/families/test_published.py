"""Figures from papers, model tables and other counters."""

import pytest
import torch
import torchvision
from helpers import detectron2_model, image_inputs, torchvision_detector

import d2flops


@pytest.mark.parametrize(
    ("name", "macs", "fvcore", "activations", "training"),
    [
        ("resnet50", 4_089_184_256, 4_111_512_576, 11_114_984, 12_149_538_816),
        ("mobilenet_v2", 300_774_272, 314_193_216, 6_679_112, 891_484_800),
    ],
)
def test_classifiers(name, macs, fvcore, activations, training):
    model, x = torchvision.models.get_model(name).eval(), torch.randn(1, 3, 224, 224)
    for mode in ("measured", "capacity"):
        report = d2flops.analyze(model, x, mode=mode)
        assert (report.macs, report.total("fvcore"), report.activations) == (
            macs,
            fvcore,
            activations,
        )
        assert d2flops.analyze(model, x, mode=mode, training=True).macs == training
    assert d2flops.FlopCountAnalysis(model, x).total() == fvcore
    assert d2flops.ActivationCountAnalysis(model, x).total() == activations


def test_a_vision_transformer_keeps_its_attention():
    report = d2flops.analyze(torchvision.models.vit_b_16(), torch.randn(1, 3, 224, 224))
    assert (round(report.macs / 1e9, 3), report.uncounted) == (17.564, {})


@pytest.mark.parametrize(
    ("name", "gmacs"),
    [
        ("fasterrcnn_resnet50_fpn", 134.380),
        ("retinanet_resnet50_fpn", 151.540),
        ("maskrcnn_resnet50_fpn_v2", 333.577),
        ("maskrcnn_resnet50_fpn", 187.586),
    ],
)
def test_torchvision_detectors_at_capacity(name, gmacs):
    report = d2flops.analyze(torchvision_detector(name), [torch.rand(3, 800, 800)], mode="capacity")
    assert round(report.macs / 1e9, 3) == gmacs
    assert not report.uncounted and not report.to_dict()["unknown_branches"]


def test_the_command_gives_torchvisions_published_parameters(cli):
    result = cli(
        "analyze", "torchvision:fasterrcnn_resnet50_fpn", "--shape=800x800", "--format=json"
    ).json
    assert result["parameters"]["total"] == 41_755_286
    assert round(result["macs"]["mean"] / 1e9, 2) == 134.38


@pytest.mark.detectron2
def test_retinanet_as_detectron2_counts_it():
    model, inputs = detectron2_model("COCO-Detection/retinanet_R_50_FPN_1x"), image_inputs(320, 480)
    expected = {"conv": 35_094_374_400, "batch_norm": 64_819_200, "upsample_nearest2d": 768_000}
    report, flops = d2flops.analyze(model, inputs), d2flops.FlopCountAnalysis(model, inputs)
    assert report.by_operator("fvcore") == flops.by_operator() == expected
    assert not flops.unsupported_ops() and not report.uncounted
    assert (
        report.activations == d2flops.ActivationCountAnalysis(model, inputs).total() == 43_014_120
    )
    assert report.value_dependent_macs == 0
    counts = d2flops.parameter_count(model)
    assert (report.parameters, counts[""], counts["backbone"]) == (
        37_915_572,
        37_915_572,
        31_452_352,
    )
    large = d2flops.analyze(model, image_inputs(800, 800), mode="capacity")
    assert large.by_operator() == {"conv": 146_245_594_112}


@pytest.mark.detectron2
def test_faster_rcnn_as_detectron2_counts_it():
    model, inputs = (
        detectron2_model("COCO-Detection/faster_rcnn_R_50_FPN_1x"),
        image_inputs(800, 800),
    )
    report = d2flops.analyze(model, inputs)
    assert report.by_operator()["conv"] == 117_071_049_216
    assert d2flops.flop_count_operators(model, inputs)["conv"] == 117.071049216
    assert report.parameters == 41_699_936
    assert report.to_dict()["modules"]["backbone"]["parameters"] == 26_799_296


@pytest.mark.detectron2
@pytest.mark.parametrize(
    ("name", "macs", "value_dependent"),
    [
        ("COCO-Detection/retinanet_R_50_FPN_1x", 35_094_374_400, 0),
        ("COCO-Detection/faster_rcnn_R_50_FPN_1x", 42_400_975_360, 1000 * 14_304_256),
        (
            "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x",
            95_386_831_360,
            1000 * 14_304_256 + 100 * 529_858_560,
        ),
    ],
)
def test_the_zoo_at_capacity(name, macs, value_dependent):
    report = d2flops.analyze(detectron2_model(name), image_inputs(320, 480), mode="capacity")
    assert (report.macs, report.value_dependent_macs) == (macs, value_dependent)
    assert not report.uncounted and not report.to_dict()["unknown_branches"]


@pytest.mark.detectron2
def test_a_deformable_backbone():
    backbone = detectron2_model("Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5").backbone.bottom_up
    x = torch.zeros(1, 3, 320, 480)
    for mode in ("measured", "capacity"):
        assert d2flops.analyze(backbone, x, mode=mode).macs == 12_189_542_400
    assert d2flops.FlopCountAnalysis(backbone, x).by_operator()["conv"] == 12_189_542_400
