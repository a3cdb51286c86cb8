"""Backbone, neck and head in models that are no library's own, and as the user names them."""

import pytest
import torch
from helpers import CONFIGS
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import d2flops


class Tree(nn.Module):
    """Calls each child on the input. A number stands for a layer of that many MACs."""

    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            layer = nn.Linear(1, child, bias=False) if isinstance(child, int) else child
            self.add_module(name, layer)

    def forward(self, x):
        return [child(x.flatten()[:1]) for child in self.children()]


def macs_by_part(model, **settings):
    report = d2flops.analyze(model, torch.ones(1), **settings).to_dict()
    assert sum(row["parameters"] for row in report["parts"].values()) == report["macs"]["mean"]
    return {name: row["macs"] for name, row in report["parts"].items()}


def detr():
    transformer = Tree(encoder=2, decoder=4, enc_output=8)
    return Tree(backbone=1, input_proj=16, transformer=transformer, class_embed=32, bbox_embed=64)


def named(class_name, **children):
    return type(class_name, (Tree,), {})(**children)


def with_fusion():
    return Tree(backbone=Tree(bottom_up=1, lateral=2), fusion=Tree(a=4, b=8), box_head=16)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (detr(), {"backbone": 1, "neck": 18, "head": 108}),
        (Tree(detr=detr(), criterion=128), {"backbone": 1, "neck": 18, "head": 236}),
        (Tree(teacher=detr(), student=detr()), {"backbone": 2, "neck": 36, "head": 216}),
        (
            Tree(backbone=1, sem_seg_head=Tree(pixel_decoder=2, predictor=4)),
            {"backbone": 1, "neck": 2, "head": 4},
        ),
        (
            Tree(backbone=Tree(transformer=Tree(encoder=1)), head=2),
            {"backbone": 1, "head": 2},
        ),
        (with_fusion(), {"backbone": 1, "neck": 2, "head": 16, "other": 12}),
        # YOLOX, EfficientDet, a detector of two sensors, and pyramids that only their class names.
        (Tree(backbone=Tree(backbone=1, lateral=2), head=4), {"backbone": 1, "neck": 2, "head": 4}),
        (Tree(backbone_net=1, bifpn=2, heads=4), {"backbone": 1, "neck": 2, "head": 4}),
        (Tree(img_backbone=1, pts_backbone=2, img_neck=4), {"backbone": 3, "neck": 4}),
        (Tree(backbone=Tree(bottle_neck=1, fpn=2)), {"backbone": 1, "neck": 2}),
        (Tree(backbone=1, fuse=named("YoloPAFPN", a=2)), {"backbone": 1, "neck": 2}),
        (Tree(backbone=Tree(a=named("BottleNeck", a=1))), {"backbone": 1}),
        (Tree(backbone=1, mask_head=Tree(fpn=2)), {"backbone": 1, "head": 2}),
        # A hybrid ViT, which is a classifier.
        (Tree(patch_embed=Tree(backbone=1), blocks=2, head=4), {"backbone": 3, "head": 4}),
    ],
)
def test_by_their_names(model, expected):
    assert macs_by_part(model) == expected


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"neck": "fusion"}, {"backbone": 1, "neck": 14, "head": 16}),
        ({"backbone": ["backbone"]}, {"backbone": 3, "head": 16, "other": 12}),
        ({"head": [""]}, {"backbone": 1, "neck": 2, "head": 28}),
        (
            {"ours": ["fusion"], "head": ["fusion.b"]},
            {"backbone": 1, "neck": 2, "head": 24, "ours": 4},
        ),
    ],
)
def test_as_the_user_says(parts, expected):
    assert macs_by_part(with_fusion(), parts=parts) == expected
    assert macs_by_part(nn.DataParallel(with_fusion()).cpu(), parts=parts) == expected


@given(st.lists(st.sampled_from(["x", "y", None]), min_size=4, max_size=4))
def test_any_choice_adds_up(chosen):
    sizes = {"a": 1, "b": 2, "c": 4, "d": 8}
    parts, expected = {"x": ["first"]}, {"x": 16}
    for (name, macs), part in zip(sizes.items(), chosen, strict=True):
        expected[part or "other"] = expected.get(part or "other", 0) + macs
        if part:
            parts.setdefault(part, []).append(name)
    assert macs_by_part(Tree(first=16, **sizes), parts=parts) == expected


def test_a_shared_module_goes_by_either_name():
    layer = nn.Linear(1, 2, bias=False)
    model = Tree(backbone=1, one=layer, two=layer)
    parts = d2flops.analyze(model, torch.ones(1), parts={"head": "two"}).to_dict()["parts"]
    assert {name: row["macs"] for name, row in parts.items()} == {"backbone": 1, "head": 2}


def test_each_model_of_a_comparison_takes_the_modules_that_it_has(cli):
    models = [f"{__file__}:{name}" for name in ("detr", "with_fusion")]
    words = ("compare", *models, "--shape=4x4")
    first, second = cli(*words, "--part=neck=fusion.a,fusion.b", "--format=json").json["reports"]
    assert (first["parts"]["neck"]["macs"], second["parts"]["neck"]["macs"]) == (18, 14)
    assert second["method"]["parts"] == "fusion.a in neck, fusion.b in neck"
    assert "Other" in cli(*words).out
    assert cli(*words, "--part=neck=fusoin").is_refusal("--part", "'fusion'")
    assert cli(*words, "--part=neck=fusion", "--part=head=fusion").is_refusal("two parts")
    assert cli(*words, "--part=neck").is_refusal("NAME=MODULE")


@pytest.mark.detectron2
def test_a_part_taken_out_of_a_stock_head():
    parts = {"rpn": "proposal_generator"}
    report = d2flops.count(CONFIGS / "mask_rcnn_small.yaml", shape=(64, 64), parts=parts).to_dict()
    assert list(report["parts"]) == ["backbone", "neck", "head", "rpn"]
    assert report["parts"]["head"]["macs"] == report["modules"]["roi_heads"]["macs"]
