"""Each kind of MODEL, with its own resizing and its backbone, neck and head."""

import pytest
import torch
import transformers
from helpers import (
    CONFIGS,
    TINY,
    detectron2_model,
    detr_config,
    image_inputs,
    small_torchvision_mask_rcnn,
    torch_macs,
    write_coco,
)

import d2flops


@pytest.fixture
def count(cli, tmp_path):
    coco = write_coco(tmp_path / "data", [(120, 160)])
    return lambda *words: cli("analyze", *words, "--data", coco, "--format=json").json


def check_both_modes(count, *words):
    capacity, measured = count(*words), count(*words, "--mode=measured")
    assert capacity["input_sizes"] == measured["input_sizes"]
    fixed = [r["macs"]["mean"] - r["value_dependent_macs"]["mean"] for r in (capacity, measured)]
    assert fixed[0] == fixed[1] and capacity["macs"]["mean"] >= measured["macs"]["mean"]
    assert (
        not capacity["uncounted"] and not measured["uncounted"] and not capacity["unknown_branches"]
    )
    assert sum(part["macs"] for part in capacity["parts"].values()) == capacity["macs"]["mean"]
    assert (
        sum(part["parameters"] for part in capacity["parts"].values())
        == capacity["parameters"]["total"]
    )
    return capacity


@pytest.mark.parametrize(
    ("model", "size"),
    [
        ("torchvision:squeezenet1_1", "224x224"),
        ("torchvision:lraspp_mobilenet_v3_large", "520x693"),
        ("torchvision:ssdlite320_mobilenet_v3_large", "320x320"),
        ("torchvision:fasterrcnn_mobilenet_v3_large_320_fpn", "320x448"),
        ("timm:resnet18", "224x224"),
    ],
)
def test_libraries(count, model, size):
    assert check_both_modes(count, model)["input_sizes"] == {size: 1}
    assert count(model, "--shape=96x128", "--mode=measured")["input_sizes"] == {"96x128": 1}


def small_backbone(*stages):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 32, 32], depths=[1] * 4, out_indices=list(stages)
    )


LAYERS = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 12}
TRANSFORMERS = {
    "detr": lambda: detr_config(small_backbone(4), d_model=32, **LAYERS),
    "rt_detr": lambda: transformers.RTDetrConfig(
        backbone_config=small_backbone(2, 3, 4), encoder_in_channels=[16, 32, 32], **LAYERS
    ),
    "mask2former": lambda: transformers.Mask2FormerConfig(
        backbone_config=transformers.SwinConfig(
            embed_dim=12, depths=[1] * 4, out_indices=[1, 2, 3, 4]
        ),
        train_num_points=64,
        **LAYERS,
    ),
}


def never_trained(name):
    """By plain backward passes: what gets no gradient with one object, or with none."""
    config, missed = TRANSFORMERS[name](), set()
    if name == "mask2former":
        model = transformers.Mask2FormerForUniversalSegmentation(config).train()
    else:
        model = transformers.AutoModelForObjectDetection.from_config(config).train()
    for objects in (1, 0):
        classes = torch.zeros(objects, dtype=torch.int64)
        if name == "mask2former":
            labels = {"class_labels": [classes], "mask_labels": [torch.ones(objects, 64, 96)]}
        else:
            labels = {"labels": [{"class_labels": classes, "boxes": torch.full((objects, 4), 0.5)}]}
        model.zero_grad()
        model(torch.rand(1, 3, 64, 96), **labels).loss.backward()
        missed |= {n for n, w in model.named_parameters() if w.requires_grad and w.grad is None}
    return [name for name, _ in model.named_parameters() if name in missed]


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(cli, count, tmp_path, name):
    pytest.importorskip(f"transformers.models.{name}")
    TRANSFORMERS[name]().save_pretrained(tmp_path / name)
    model = f"hf:{tmp_path / name}"
    assert set(check_both_modes(count, model, "--shape=64x96")["parts"]) == {
        "backbone",
        "neck",
        "head",
    }
    training = count(model, "--shape=64x96", "--training", "--mode=measured")
    assert (
        training["backward_macs"]["mean"] > training["forward_macs"]["mean"]
        and not training["uncounted"]
    )
    done = cli("unused", model, "--shape=64x96", "--format=json")
    assert (done.status, done.json["breaks_ddp"]) == (
        bool(never_trained(name)),
        never_trained(name),
    )


@pytest.mark.parametrize("mode", [None, "measured"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(str(CONFIGS / "mask_rcnn_small.yaml"), marks=pytest.mark.detectron2),
        pytest.param(str(CONFIGS / "retinanet_small.py"), marks=pytest.mark.detectron2),
        "torchvision:ssdlite320_mobilenet_v3_large",
        "timm:resnet18",
        "hf:detr",
        TINY,
    ],
)
def test_the_command_equals_count(cli, tmp_path, monkeypatch, name, mode):
    monkeypatch.chdir(tmp_path)
    TRANSFORMERS["detr"]().save_pretrained("detr")
    coco = write_coco(tmp_path / "data", [(120, 160), (90, 60)])
    flags = ["--data", coco, "-n1", "--format=json", *([f"--mode={mode}"] if mode else [])]
    report = d2flops.count(name, coco, num_inputs=1, mode=mode)
    assert report.to_dict() == cli("analyze", name, *flags).json


BUILT_BY_HAND = {
    "detectron2": lambda: (detectron2_model("mask_rcnn_small.yaml"), image_inputs(64, 96)),
    "torchvision": lambda: (small_torchvision_mask_rcnn(), [torch.rand(3, 64, 96)]),
    "transformers": lambda: (
        transformers.Mask2FormerForUniversalSegmentation(TRANSFORMERS["mask2former"]()),
        torch.rand(1, 3, 64, 96),
    ),
}


def built_by_hand(family):
    return BUILT_BY_HAND[family]()[0]


@pytest.mark.parametrize(
    "family",
    [pytest.param("detectron2", marks=pytest.mark.detectron2), "torchvision", "transformers"],
)
def test_analyze_finds_the_family_that_the_command_does(cli, family):
    name = f"{__file__}:built_by_hand"
    command = cli("analyze", name, f"--set=family={family}", "--shape=64x96", "--format=json").json
    own = d2flops.analyze(*BUILT_BY_HAND[family](), mode="capacity").to_dict()
    assert own | {"method": None} == command | {"method": None}
    assert {"backbone", "head"} <= own["parts"].keys()
    assert len(own["boxes"]) == (0 if family == "transformers" else 2)


def test_a_transformers_folder_brings_its_weights_and_processor(count, tmp_path):
    model = transformers.DetrForObjectDetection(TRANSFORMERS["detr"]()).eval()
    model.save_pretrained(tmp_path / "detr")
    transformers.DetrImageProcessor(
        size={"shortest_edge": 96, "longest_edge": 200}
    ).save_pretrained(tmp_path / "detr")
    result = count(f"hf:{tmp_path / 'detr'}")
    assert (result["mode"], result["input_sizes"]) == ("measured", {"96x128": 1})
    if hasattr(model, "set_attn_implementation"):  # older versions have no other
        model.set_attn_implementation("eager")
    assert result["macs"]["mean"] == torch_macs(
        model.requires_grad_(False), torch.rand(1, 3, 96, 128)
    )
    assert result["value_dependent_macs"]["max"] == 0


def test_a_layer_that_transformers_reinitialises_is_not_trained(count, tmp_path):
    model = transformers.DetrForObjectDetection(TRANSFORMERS["detr"]())
    model.save_pretrained(tmp_path / "detr")
    result, keys = count(f"hf:{tmp_path / 'detr'}", "--set=num_queries=7"), len(model.state_dict())
    assert f"{keys - 1} of {keys} keys matched" in result["method"]["weights"]
    assert result["mode"] == "capacity"


@pytest.mark.detectron2
@pytest.mark.parametrize("name", ["mask_rcnn_small", "retinanet_small"])
def test_yacs_and_lazy_configs_agree(count, name):
    yacs, lazy = (
        check_both_modes(count, CONFIGS / f"{name}{suffix}") for suffix in (".yaml", ".py")
    )
    assert yacs["input_sizes"] == {"256x352": 1}
    assert all(yacs[key] == lazy[key] for key in ("macs", "fvcore", "parameters", "parts"))
    modules = yacs["modules"]
    assert (
        yacs["parts"]["neck"]["macs"]
        == modules["backbone"]["macs"] - modules["backbone.bottom_up"]["macs"]
    )


@pytest.mark.detectron2
@pytest.mark.parametrize(
    "name",
    [
        "COCO-Detection/faster_rcnn_R_50_C4_1x",
        "COCO-Detection/fast_rcnn_R_50_FPN_1x",
        "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.py",
        "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x",
        "Misc/cascade_mask_rcnn_R_50_FPN_1x",
    ],
)
def test_the_zoo(count, name):
    result = count(name)
    assert result["input_sizes"] in ({"800x1067": 1}, {"800x1088": 1})
    assert 1000 in {boxes["mean"] for boxes in result["boxes"].values()}
    assert not result["uncounted"] and not result["unknown_branches"]


@pytest.mark.detectron2
def test_yacs_and_lazy_configs_name_their_dataset_alike():
    configs = [CONFIGS / f"retinanet_small{suffix}" for suffix in (".yaml", ".py")]
    yacs, lazy = (d2flops.count(config, num_inputs=1).to_dict()["method"] for config in configs)
    assert yacs["data"] == lazy["data"] == "the built-in synthetic scenes (d2flops_synthetic)"


@pytest.mark.detectron2
def test_point_rend(cli, count, tmp_path):
    config = tmp_path / "point_rend.yml"
    config.write_text(
        f"_BASE_: {CONFIGS / 'mask_rcnn_small.yaml'}\n"
        "MODEL:\n  ROI_MASK_HEAD:\n"
        "    {NAME: PointRendMaskHead, POINT_HEAD_ON: true, POOLER_TYPE: '', FC_DIM: 32}\n"
        "  POINT_HEAD: {NUM_CLASSES: 3, FC_DIM: 16}\n",
        "utf-8-sig",
        newline="\r\n",
    )
    assert cli("analyze", config).is_refusal("--setup")
    result = check_both_modes(
        count, config, "--setup=detectron2.projects.point_rend:add_pointrend_config"
    )
    assert result["boxes"]["roi_heads.mask_head"]["mean"] == 20
    assert result["modules"]["roi_heads.mask_head.point_head"]["macs"] > 0


@pytest.mark.detectron2
def test_setup_registers_a_dataset(cli, tmp_path):
    coco = write_coco(tmp_path)
    (tmp_path / "project.py").write_text(
        "from detectron2.data.datasets import register_coco_instances\n"
        f"def register(): register_coco_instances('ours', {{}}, {str(coco)!r}, {str(tmp_path)!r})\n"
    )
    words = ("analyze", CONFIGS / "retinanet_small.yaml", "--data=ours", "--format=json")
    assert cli(*words).is_refusal("ours", "--setup")
    assert (
        cli(*words, "--setup", f"{tmp_path}/project.py:register", "--training").json["num_samples"]
        == 5
    )
