"""The families' shortcuts for stock models, against running every size with all its trials."""

import pytest
import torch
import torchvision
import transformers
from helpers import (
    detectron2_model,
    detr_config,
    small_torchvision_mask_rcnn,
    torchvision_detector,
    write_coco,
)
from torch import nn

import d2flops
from d2flops.families.registry import adopt
from d2flops.recording.recorder import Recorder

SIZES = [(100, 131), (100, 133), (131, 100), (50, 66), (200, 265), (97, 97), (40, 150), (150, 41)]
ZOO = pytest.mark.detectron2


def small_detr():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4)
    config = detr_config(backbone, d_model=32, encoder_layers=1, decoder_layers=1)
    return transformers.DetrForObjectDetection(config)


def with_frozen_norm():
    model = small_torchvision_mask_rcnn()
    model.backbone.insert(1, torchvision.ops.FrozenBatchNorm2d(8))
    return model


def with_one_sided_stride():
    model = small_torchvision_mask_rcnn()
    model.backbone[2].stride = (1, 3)
    return model


@pytest.fixture
def count(tmp_path, monkeypatch):
    """Gives the report, and how many times the model ran on the dataset's images."""
    coco, runs, record = write_coco(tmp_path, SIZES, with_files=False), [], Recorder.record
    monkeypatch.setattr(Recorder, "record", lambda *args: (runs.append(args[0]), record(*args))[1])

    def count(model):
        runs.clear()
        report = d2flops.count(model, coco).to_dict()
        return report, runs.count(runs[-1])  # DETR's two tiny runs have an earlier recorder

    return count


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: detectron2_model("mask_rcnn_small.yaml"), marks=ZOO),
        pytest.param(lambda: detectron2_model("retinanet_small.yaml"), marks=ZOO),
        pytest.param(lambda: detectron2_model("Misc/cascade_mask_rcnn_R_50_FPN_1x"), marks=ZOO),
        pytest.param(lambda: detectron2_model("COCO-Detection/rpn_R_50_C4_1x"), marks=ZOO),
        lambda: small_torchvision_mask_rcnn(box_detections_per_img=5),
        with_one_sided_stride,
        with_frozen_norm,
        lambda: torchvision_detector("fcos_resnet50_fpn", min_size=100, max_size=170),
        lambda: torchvision_detector("ssdlite320_mobilenet_v3_large"),
        small_detr,
    ],
)
def test_groups_give_what_every_size_gives(count, build):
    model = build()
    grouped, few_runs = count(model)
    # A hook makes the model no longer stock. It is on a layer, so that masks are still not pasted.
    layer = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    layer.register_forward_hook(lambda *_: None)
    one_by_one, many_runs = count(model)
    assert grouped == one_by_one and grouped["unknown_branches"] == []
    assert few_runs < len(SIZES) <= many_runs


@pytest.mark.parametrize(
    ("build", "runs"),
    [
        # Resized to short side 800 and padded to 32, five of the sizes are 800x1056 or 800x1088.
        pytest.param(lambda: detectron2_model("retinanet_small.yaml"), 4, marks=ZOO),
        (lambda: torchvision_detector("retinanet_resnet50_fpn"), 4),
        (small_detr, 6),
    ],
)
def test_a_group_is_run_once(count, build, runs):
    assert count(build())[1] == runs


@ZOO
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "name",
    ["COCO-PanopticSegmentation/panoptic_fpn_R_50_1x", "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x"],
)
def test_the_trials_that_a_family_skips_would_find_nothing(name, training):
    model = detectron2_model(name, TEST__DETECTIONS_PER_IMAGE=3)
    assert adopt(model).capacity_is_a_bound
    without_trials = d2flops.count(model, shape=(64, 96), training=training).to_dict()
    model.backbone.register_forward_hook(lambda *_: None)
    assert not adopt(model).capacity_is_a_bound
    assert without_trials == d2flops.count(model, shape=(64, 96), training=training).to_dict()


def test_a_dilated_detr_does_not_match_its_groups_and_runs_every_size(count):
    backbone = transformers.TimmBackboneConfig(
        backbone="resnet18", output_stride=16, out_indices=[4], use_pretrained_backbone=False
    )
    config = detr_config(backbone, encoder_layers=1, decoder_layers=1)
    model = transformers.DetrForObjectDetection(config)
    grouped, runs = count(model)
    model.register_forward_hook(lambda *_: None)
    assert (grouped, runs) == count(model)


def subclass_the_heads(model, monkeypatch):
    model.roi_heads.__class__ = type("Heads", (type(model.roi_heads),), {})


def replace_a_method(model, monkeypatch):
    model.roi_heads.forward = model.roi_heads.forward


def patch_the_class(model, monkeypatch):
    forward = type(model.roi_heads).forward
    monkeypatch.setattr(type(model.roi_heads), "forward", lambda *args: forward(*args))


def patch_a_function(model, monkeypatch):
    monkeypatch.setattr("torchvision.ops.boxes.clip_boxes_to_image", lambda boxes, size: boxes)


def replace_a_helper(model, monkeypatch):
    model.rpn.box_coder.__class__ = type("Coder", (type(model.rpn.box_coder),), {})


@pytest.mark.parametrize(
    "change",
    [subclass_the_heads, replace_a_method, patch_the_class, patch_a_function, replace_a_helper],
)
def test_no_family_takes_shortcuts_for_code_that_it_does_not_know(change, monkeypatch):
    model = small_torchvision_mask_rcnn()
    assert adopt(model).capacity_is_a_bound
    change(model, monkeypatch)
    subject = adopt(model)
    assert not subject.capacity_is_a_bound
    assert len(set(map(subject.cost_key, SIZES))) == len(SIZES)


@ZOO
def test_a_subclass_may_read_the_original_size(count):
    model = detectron2_model("retinanet_small.yaml")

    class SizeAware(type(model)):
        def forward(self, batched_inputs):
            return self.extra(torch.ones(batched_inputs[0]["height"], 1))

    model.__class__, model.extra = SizeAware, nn.Linear(1, 1)
    assert count(model)[0]["macs"]["mean"] == sum(height for height, _ in SIZES) / len(SIZES)


class Deep(nn.Module):
    """Its trials are long. It refines dark images, if they have the height `refined`."""

    def __init__(self, refined, reads_only_there=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 3, 1), *[nn.ReLU()] * 1000)
        self.refined, self.reads_only_there = refined, reads_only_there

    def forward(self, x):
        y, is_refined = self.layers(x), x.shape[2] == self.refined
        if (self.reads_only_there and not is_refined) or y.max() > 0.5:
            return y
        return self.layers[0](y) if is_refined else y


@pytest.mark.parametrize(
    ("model", "sizes_tried"),
    [(Deep(50), 3), (Deep(200), 3), (Deep(97, reads_only_there=True), 1)],
    ids=["smallest", "largest", "new path"],
)
def test_long_trials_run_for_the_first_size_the_extremes_and_new_paths(count, model, sizes_tried):
    report, runs = count(model)
    assert report["macs"]["mean"] == 9 * sum(h * w for h, w in SIZES) / len(SIZES)
    assert len(report["unknown_branches"]) == 1 and runs == len(SIZES) + sizes_tried


@ZOO
def test_a_subclass_has_the_figures_of_its_stock_class(count):
    model = detectron2_model("mask_rcnn_small.yaml")
    stock, _ = count(model)
    model.__class__ = type("GeneralizedRCNN", (type(model),), {})
    ours, runs = count(model)
    assert ours == stock and runs < 4 * len(SIZES)
