"""Counts of mmdetection's models, against PyTorch's counter and against real runs."""

import pytest
import torch
from helpers import detr_config, photo, torch_macs, write_coco
from mmdet_models import (
    DETR,
    FASTER_RCNN,
    MASK_RCNN,
    RETINANET,
    YOLOX,
    built,
    offline,  # noqa: F401
    predicted,
    small,
    training_batch,
)
from torch.utils.flop_counter import FlopCounterMode

import d2flops
from d2flops.families.mmdet.subject import Detector

pytestmark = pytest.mark.mmdet

CASCADE = "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco"
SPARSE = "sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco"
DEFORMABLE_DETR = "deformable_detr/deformable-detr_r50_16xb2-50e_coco"
CONDINST = "condinst/condinst_r50_fpn_ms-poly-90k_coco_instance"
SIZE = (60, 90)
OPEN = {"model__test_cfg__rcnn__score_thr": -1}
NARROW_MASKS = {
    "model__mask_head__feat_channels": 8,
    "model__mask_head__mask_feature_head__out_channels": 8,
}


@pytest.fixture(scope="module")
def one_photo(tmp_path_factory):
    photo(SIZE).save(path := tmp_path_factory.mktemp("photo") / "photo.png")
    return path


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (RETINANET, {}),
        (FASTER_RCNN, OPEN),
        (MASK_RCNN, OPEN),
        (CASCADE, OPEN),
        ("ms_rcnn/ms-rcnn_r50_fpn_1x_coco", OPEN | {"model__roi_head__mask_iou_head__num_fcs": 1}),
        (SPARSE, {"model__rpn_head__proposal_feature_channel": 32}),
        (DETR, {}),
        (DEFORMABLE_DETR, {}),
        (YOLOX, {}),
        ("fcos/fcos_r50-caffe_fpn_gn-head_1x_coco", {}),
        (CONDINST, NARROW_MASKS | {"model__test_cfg__score_thr": -1}),
    ],
)
def test_both_modes_agree_with_pytorchs_counter(tmp_path, one_photo, name, changes):
    """With its filters open, a real run is at capacity. PyTorch's counter gets mmdet's pipeline."""
    model = built(path := small(name, tmp_path, **changes))
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = torch_macs(predicted, model.requires_grad_(False), SIZE)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    measured = d2flops.count(model, one_photo, mode="measured")
    capacity = d2flops.count(path, one_photo)
    assert (measured.macs.mean, capacity.macs.mean) == (expected, expected)
    assert measured.uncounted == capacity.uncounted == {}
    assert measured.value_dependent_macs == capacity.value_dependent_macs
    assert measured.to_dict()["boxes"] == capacity.to_dict()["boxes"]


def test_ssd_predicts(tmp_path):
    """In mmdet 3.3 itself it fails, as its head has no `loss_cls`."""
    report = d2flops.count("mmdet:ssd300_coco", num_inputs=1)
    assert report.to_dict()["input_sizes"] == {"300x300": 1}
    assert report.total(module="backbone.features.0").mean == 300 * 300 * 64 * 3 * 9


@pytest.mark.parametrize("name", [RETINANET, MASK_RCNN, CASCADE])
def test_a_training_step_agrees_with_pytorchs_counter(tmp_path, name):
    model, batch = built(small(name, tmp_path)).train(), training_batch((64, 96))
    torch.manual_seed(1)
    report = d2flops.analyze(model, batch, training=True)
    torch.manual_seed(1)
    with FlopCounterMode(display=False) as counter:
        losses = model(**model.data_preprocessor(batch, True), mode="loss")
        model.parse_losses(losses)[0].backward()
    assert (report.macs, report.uncounted) == (counter.get_total_flops() // 2, {})


def test_the_boxes_of_each_head(tmp_path):
    path = small(CASCADE, tmp_path, model__test_cfg__rcnn__max_per_img=5)
    boxes = d2flops.count(path, shape=(64, 96)).to_dict()["boxes"]
    assert {name: summary["max"] for name, summary in boxes.items()} == {
        f"roi_head.{kind}_head.{stage}": count
        for kind, count in (("bbox", 12), ("mask", 5))
        for stage in range(3)
    }


def test_the_boxes_of_a_listed_roi_head():
    """Co-DETR holds its ROI heads in a list."""
    head = torch.nn.ModuleDict({"bbox_head": torch.nn.Linear(1, 1)})
    model = torch.nn.ModuleDict({"roi_head": torch.nn.ModuleList([head])})
    assert list(Detector(model, None).anatomy.box_heads) == ["roi_head.0.bbox_head"]


def test_a_sampler_gives_the_mask_head_a_quarter_of_its_boxes(tmp_path):
    changes = {"model__train_cfg__rpn_proposal__max_per_img": 100}
    report = d2flops.count(small(MASK_RCNN, tmp_path, **changes), shape=(64, 96), training=True)
    boxes = {name: summary["max"] for name, summary in report.to_dict()["boxes"].items()}
    assert boxes == {"roi_head.bbox_head": 16, "roi_head.mask_head": 4}
    assert report.to_dict()["unknown_branches"] == []


def test_each_image_of_a_batch_keeps_its_own_boxes(tmp_path):
    model = built(small(SPARSE, tmp_path, model__rpn_head__proposal_feature_channel=32))
    one, two = (
        d2flops.analyze(model, training_batch((64, 96), images), mode="capacity")
        for images in (1, 2)
    )
    assert two.macs == 2 * one.macs


def test_a_detrs_encoder_is_in_the_neck(tmp_path):
    report = d2flops.count(small(DETR, tmp_path), shape=(64, 96))
    parts = {name: row["macs"] for name, row in report.to_dict()["parts"].items()}
    macs = {name: summary.mean for name, summary in report.by_module().items()}
    assert parts == {
        "backbone": macs["backbone"],
        "neck": macs["neck"] + macs["encoder"],
        "head": macs["decoder"] + macs["bbox_head"],
    }


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (MASK_RCNN, {}),
        (DEFORMABLE_DETR, {"model__data_preprocessor__pad_size_divisor": 32}),
        (YOLOX, {}),
        (CONDINST, NARROW_MASKS | {"model__bbox_head__norm_cfg": {"type": "GN", "num_groups": 4}}),
    ],
)
def test_sharing_runs_changes_no_figure(tmp_path, monkeypatch, name, changes):
    """With a forward hook the model is no longer mmdetection's own, so each size is run."""
    sizes = [tuple(size) for size in torch.randint(50, 90, (4, 2)).tolist()]
    sizes += [sizes[0][::-1], (48, 64), (96, 128), (97, 128)]
    data = write_coco(tmp_path, sizes, with_files=False)
    model = built(path := small(name, tmp_path, **changes))
    model.backbone.register_forward_hook(lambda *_: None)
    sizes_run, call = set(), Detector.call

    def watched_call(subject, image, original, targets):
        sizes_run.add(original)
        return call(subject, image, original, targets)

    monkeypatch.setattr(Detector, "call", watched_call)
    # Looking for the image's channels calls the family too, but counts no sample.
    monkeypatch.setattr("d2flops.planning.plan.other_channels", lambda *_: None)
    shared = d2flops.count(path, data, workers=1).to_dict()
    assert (sizes_run < set(sizes)) == (name != CONDINST)  # it resizes masks to the original size
    sizes_run.clear()
    each = d2flops.count(model, data, workers=1).to_dict()
    assert sizes_run == set(sizes)
    for key in ("macs", "fvcore", "activations", "modules", "input_sizes", "distribution"):
        assert shared[key] == each[key]
    assert each["unknown_branches"] == []


def test_only_unchanged_code_shares_runs(tmp_path, monkeypatch):
    from d2flops.families.mmdet import shortcuts
    from d2flops.families.registry import adopt

    def shares_a_run(model):
        subject = adopt(model)
        return subject.cost_key((48, 64)) == subject.cost_key((64, 49))

    model = built(small(RETINANET, tmp_path))
    assert shares_a_run(model)
    with monkeypatch.context() as patch:
        patch.setattr(type(model.neck), "forward", lambda self, features: features)
        assert not shares_a_run(model)
    with monkeypatch.context() as patch:  # as in a checkout that was edited
        patch.setattr(shortcuts, "_is_the_release", lambda: False)
        assert not shares_a_run(model)


def test_an_open_filter_is_named(tmp_path):
    report = d2flops.count(small("solov2/solov2_r50_fpn_1x_coco", tmp_path), shape=(64, 96))
    assert "Nothing caps the filter" in str(report)


def test_a_comparison_of_three_libraries(cli, tmp_path):
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    config = detr_config(backbone, d_model=32, encoder_layers=1, decoder_layers=1, num_queries=5)
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path / "detr")
    names = [f"mmdet:{RETINANET}", "torchvision:retinanet_resnet50_fpn", f"hf:{tmp_path / 'detr'}"]
    reports = cli("compare", *names, "--shape", "64x96", "--format", "json").json["reports"]
    assert [report["input_sizes"] for report in reports] == [{"64x96": 1}] * 3
    assert all(report["parts"].keys() == {"backbone", "neck", "head"} for report in reports)
    # Both are RetinaNet on ResNet-50, but torchvision's has 91 classes.
    ours, theirs = (report["parts"] for report in reports[:2])
    assert ours["backbone"]["macs"] == theirs["backbone"]["macs"]
    positions = 8 * 12 + 4 * 6 + 2 * 3 + 1 * 2 + 1
    assert theirs["head"]["macs"] - ours["head"]["macs"] == positions * 9 * 11 * 256 * 9
