"""Caps that are written in other ways than a top-k, and filters that have none."""

import pytest
import torch
import torchvision
from counting_cases import Net, lin
from helpers import detectron2_model, small_torchvision_mask_rcnn, training_inputs

import d2flops


def selecting(select):
    """A head of 80 MACs on the rows that `select(x, scores)` gives, out of 300."""
    model = Net(lambda m, x: m.head(select(x, m.score(x)[:, 0])), score=lin(8, 1), head=lin(8, 10))
    return model, torch.randn(300, 8)


def stored_threshold(x, s):
    threshold = s.double().kthvalue(281).values.item()
    return x[torch.nonzero(s >= threshold).squeeze(1)]


@pytest.mark.parametrize(
    ("select", "rows"),
    [
        (lambda x, s: x[s >= s.kthvalue(281).values.item()], 20),
        (stored_threshold, 20),
        (lambda x, s: x[s >= s.kthvalue(281)[0]], 20),
        (lambda x, s: x[s > s.kthvalue(280)[0]], 20),
        (lambda x, s: x[s.kthvalue(20)[0] >= s], 20),
        (lambda x, s: x[s >= s.topk(20).values[-1]], 20),
        (lambda x, s: x[s >= float(s.topk(20, sorted=False).values.min())], 20),
        (lambda x, s: x[s >= s.sort(descending=True).values[19]], 20),
        (lambda x, s: x[s >= s.sort(stable=True).values[-20]], 20),
        (lambda x, s: x[s > s.median()], 150),
        (lambda x, s: x[(s >= s.kthvalue(281)[0]) & (s > -9)], 20),
        (lambda x, s: x[(s.view(3, -1) >= s.view(3, -1).topk(5).values[:, -1:]).flatten()], 15),
    ],
)
def test_a_threshold_at_the_kth_score(select, rows):
    model, x = selecting(select)
    report = d2flops.analyze(model, x, mode="capacity")
    assert (
        report.total(module="head") == 80 * rows == d2flops.analyze(model, x).total(module="head")
    )
    assert report.to_dict()["unknown_branches"] == report.to_dict()["notes"] == []


def changed_in_between(x, s):
    threshold = s.kthvalue(281).values
    return x[s.add_(9) >= threshold]


@pytest.mark.parametrize(
    "select",
    [
        lambda x, s: x[x[:, 0] >= s.kthvalue(281).values],
        lambda x, s: x[x[:, 0] >= s.kthvalue(281).values.item()],
        lambda x, s: x[s >= s.kthvalue(281).values - 9],
        lambda x, s: x[s >= s[:100].kthvalue(81).values],
        lambda x, s: x[(s >= s.kthvalue(281).values) | (s < 0)],
        lambda x, s: x[(s >= s.kthvalue(300).values)[:1].expand(300)],
        changed_in_between,
    ],
)
def test_a_threshold_from_other_values_caps_nothing(select):
    assert d2flops.analyze(*selecting(select), mode="capacity").total(module="head") == 80 * 300


def test_a_cap_that_only_one_use_of_a_mask_keeps_is_dropped():
    def select(x, s):
        keep = s >= s.kthvalue(281).values
        return x[keep] + x[keep.flip(0)]

    assert d2flops.analyze(*selecting(select), mode="capacity").total(module="head") == 80 * 300


def sampled(is_background, is_foreground):
    """Up to 8 foreground rows among 32, and then those that are foreground."""

    def select(x, s):
        labels = (s > 0).long()
        positive = torch.nonzero(labels == 1)[:, 0][:8]
        negative = torch.nonzero(is_background(labels))[:, 0]
        picked = torch.cat(
            [positive, negative[torch.randperm(len(negative))[: 32 - len(positive)]]]
        )
        return x[picked][is_foreground(labels[picked])]

    return selecting(select)


@pytest.mark.parametrize(
    ("is_background", "is_foreground", "rows"),
    [
        (lambda labels: labels == 0, lambda labels: labels > 0, 8),
        (lambda labels: labels < 1, lambda labels: (labels >= 1) & (labels != 7), 8),
        (lambda labels: labels == 0, lambda labels: labels >= 0, 32),
        (lambda labels: labels * 2 == 0, lambda labels: labels > 0, 32),
    ],
)
def test_a_samplers_foreground_share(is_background, is_foreground, rows):
    report = d2flops.analyze(*sampled(is_background, is_foreground), mode="capacity")
    assert report.total(module="head") == 80 * rows


def boxes_in_training(model, inputs):
    report = d2flops.analyze(model, inputs, mode="capacity", training=True).to_dict()
    assert report["unknown_branches"] == []
    return {head: boxes["max"] for head, boxes in report["boxes"].items()}


def test_torchvisions_mask_head_gets_a_quarter_of_the_sampled_boxes():
    target = {
        "boxes": torch.tensor([[4.0, 4, 40, 50]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64).byte(),
    }
    boxes = boxes_in_training(small_torchvision_mask_rcnn(), ([torch.rand(3, 64, 64)], [target]))
    assert boxes == {"roi_heads.box_head": 16, "roi_heads.mask_head": 4}


@pytest.mark.detectron2
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x", "roi_heads.mask_head"),
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x", "roi_heads.mask_head"),
        ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x", "roi_heads.keypoint_head"),
    ],
)
def test_detectron2s_heads_get_128_of_512_boxes(name, head):
    report = d2flops.count(name, shape=(256, 256), training=True).to_dict()
    assert sorted(boxes["max"] for boxes in report["boxes"].values()) == [128, 512]
    assert report["boxes"][head]["max"] == 128


@pytest.mark.detectron2
def test_a_subclass_keeps_the_cap_through_its_trials():
    model = detectron2_model("mask_rcnn_small.yaml")
    model.__class__ = type("Subclass", (type(model),), {})
    boxes = boxes_in_training(model, training_inputs())
    assert boxes == {"roi_heads.box_head": 64, "roi_heads.mask_head": 16}


def open_filters(select):
    notes = d2flops.analyze(*selecting(select), mode="capacity").to_dict()["notes"]
    return [note for note in notes if "Nothing caps" in note]


@pytest.mark.parametrize(
    "select",
    [
        lambda x, s: x[s > 0],
        lambda x, s: x[s >= s.topk(9).values[-1] - 0.5],
        lambda x, s: x[torch.nonzero(s > 0)[:, 0]][:, :8] * 2,
        lambda x, s: x[torchvision.ops.nms(x[:, :4], s, 0.5)],
    ],
)
def test_a_filter_that_nothing_caps_is_named(select):
    (note,) = open_filters(select)
    assert "kept all 300 elements" in note and ".py:" in note


def dense_again(x, s):
    y = torch.zeros_like(x)
    y[s > 0] = x[s > 0]
    return y


@pytest.mark.parametrize(
    "select",
    [
        lambda x, s: x[s > 0][:1000],
        lambda x, s: x[s > 0][s[s > 0].topk(min(200, int((s > 0).sum()))).indices],
        lambda x, s: (top := x[s.topk(20).indices])[top[:, 0] > 0],
        lambda x, s: (top := x[s.argsort()[:20]])[top[:, 0] > 0],
        dense_again,
    ],
)
def test_a_capped_filter_is_not(select):
    assert open_filters(select) == []
