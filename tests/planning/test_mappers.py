"""A project's own mapper and loader."""

import statistics

import numpy as np
import pytest
import torch
from helpers import CONFIGS, SIZES, TINY, small_torchvision_mask_rcnn, tiny_macs, write_coco
from PIL import Image
from torch import nn

import d2flops
from d2flops import Model

HERE = __file__
RETINANET, MASK_RCNN = CONFIGS / "retinanet_small.yaml", CONFIGS / "mask_rcnn_small.yaml"
DOUBLED = statistics.mean(tiny_macs(2 * height, 2 * width) for height, width in SIZES)


def doubled(dataset_dict):
    """As a (C, H, W) tensor of bytes."""
    with Image.open(dataset_dict["file_name"]) as image:
        assert image.size == (dataset_dict["width"], dataset_dict["height"])
        return torch.from_numpy(np.array(image.resize([2 * s for s in image.size]))).permute(
            2, 0, 1
        )


class Doubler:
    def __init__(self, cfg, is_train):
        assert cfg is None and is_train is False

    def __call__(self, dataset_dict):
        return doubled(dataset_dict)


def doubler_for(cfg):
    return doubled


class Square:
    """Reads a project's key, as YOLOF's mapper does."""

    def __init__(self, cfg, is_train=True):
        from detectron2.data import DatasetMapper
        from detectron2.data.transforms import Resize

        self.mapper = DatasetMapper(cfg, is_train, augmentations=[Resize(cfg.INPUT.TEST.SIDE)])

    def __call__(self, dataset_dict):
        return self.mapper(dataset_dict)


def add_side(cfg):
    cfg.INPUT.TEST = type(cfg)({"SIDE": 64})


@pytest.fixture(params=[True, False], ids=["images", "sizes alone"])
def coco(request, tmp_path):
    return write_coco(tmp_path, with_files=request.param)


@pytest.mark.parametrize(
    "mapper",
    [
        doubled,
        Doubler,
        doubler_for,
        f"{HERE}:Doubler",
        lambda dataset_dict: doubled(dataset_dict)[None].cuda() / 255,
        lambda dataset_dict: dataset_dict | {"image": doubled(dataset_dict)},
        lambda dataset_dict: d2flops.Call(doubled(dataset_dict)[None] / 255),
    ],
)
def test_a_mapper_in_each_form(coco, mapper):
    report = d2flops.count(Model(TINY, mapper=mapper), coco)
    assert report.macs.mean == pytest.approx(DOUBLED)
    has_files = (coco.parent / "1.jpg").exists()
    assert any("blank" in note for note in report.to_dict()["notes"]) != has_files


def test_measured_with_workers_and_an_estimate(tmp_path):
    model, coco = Model(TINY, mapper=doubled), write_coco(tmp_path)
    report = d2flops.count(model, coco, mode="measured", num_inputs=3, workers=2).to_dict()
    assert report["estimate"]["mean"] == pytest.approx(DOUBLED)


def test_images_of_one_size_may_be_mapped_differently(tmp_path):
    coco = write_coco(tmp_path, [(8, 8)] * 3, with_files=False)
    model = Model(TINY, mapper=lambda dataset_dict: torch.zeros(3, 8, 8 * dataset_dict["image_id"]))
    assert d2flops.count(model, coco).macs.mean == tiny_macs(8, 16)


def test_with_a_shape_the_mapper_gets_that_size(coco):
    report = d2flops.count(Model(TINY, mapper=doubled), coco, shape=(200, 140)).to_dict()
    assert report["macs"]["mean"] == tiny_macs(400, 280)
    assert "The mapper was given 200x140, but made that 400x280 itself." in report["notes"]


def test_the_dataset_dict(tmp_path):
    seen = []
    model = Model(
        TINY, mapper=lambda dataset_dict: seen.append(dataset_dict) or doubled(dataset_dict)
    )
    d2flops.count(model, write_coco(tmp_path), num_inputs=1)
    outline = [1, 1, 16, 1, 16, 11, 1, 11]
    box = {"bbox": [1, 1, 15, 10], "bbox_mode": 1, "category_id": 0, "iscrowd": 0}
    image = {"file_name": str(tmp_path / "1.jpg"), "height": 20, "width": 30, "image_id": 1}
    assert seen == [image | {"annotations": [box | {"segmentation": [outline]}]}]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.colour, self.far = nn.Conv2d(3, 2, 1), nn.Conv2d(1, 2, 1)

    def forward(self, rgb, depth):
        return self.colour(rgb) + self.far(depth)


def test_a_dict_of_a_models_arguments():
    def mapper(dataset_dict):
        return {"rgb": torch.zeros(3, 8, 9), "depth": torch.zeros(1, 8, 9)}

    assert d2flops.count(Model(TwoInputs(), mapper=mapper), num_inputs=1).macs.mean == 72 * 8


def test_a_torchvision_detector_takes_an_image_or_an_image_with_its_target(tmp_path):
    def with_target(dataset_dict):
        boxes = torch.tensor([a["bbox"] for a in dataset_dict["annotations"]]).view(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        masks = torch.ones(len(boxes), 40, 60, dtype=torch.uint8)
        target = {"boxes": boxes, "labels": torch.ones(len(boxes)).long(), "masks": masks}
        return doubled(dataset_dict) / 255, target

    model, coco = small_torchvision_mask_rcnn(), write_coco(tmp_path, SIZES[:1])
    model.spare = nn.Linear(1, 1, bias=False)
    for mapper in (doubled, with_target):
        diagnosis = d2flops.diagnose_parameters(Model(model, mapper=mapper), coco).to_dict()
        assert (diagnosis["num_batches"], diagnosis["breaks_ddp"]) == (2, ["spare.weight"])


@pytest.mark.detectron2
def test_a_projects_key_is_read_by_its_mapper_or_else_named(cli, tool, coco):
    project = (f"--setup={HERE}:add_side", "--data", coco)
    mapper = f"--mapper={HERE}:Square"
    assert "INPUT.TEST.SIDE" in cli("analyze", RETINANET, *project, "-n1").err
    report = cli("analyze", RETINANET, *project, mapper, "--format=json").json
    plain = d2flops.count(RETINANET, shape=(64, 64))
    assert (report["macs"]["mean"], report["input_sizes"]) == (plain.macs.mean, {"64x64": 5})
    assert report["method"]["mapper"] == f"{HERE}:Square"
    assert not any("INPUT" in note for note in report["notes"])
    done = tool("--config-file", RETINANET, "--tasks=flop", "--mode=capacity", *project, mapper)
    assert "64x64 (5)" in done.out


@pytest.mark.detectron2
def test_detectron2s_own_mapper_agrees_with_our_inputs(cli, coco):
    words = ("analyze", MASK_RCNN, "--data", coco, "-n2", "--format=json")
    ours, theirs = cli(*words).json, cli(*words, "--mapper=detectron2.data:DatasetMapper").json
    assert ours["modules"] == theirs["modules"] and ours["input_sizes"] == theirs["input_sizes"]


@pytest.mark.detectron2
def test_training_through_a_mapper(cli, coco):
    words = (f"--setup={HERE}:add_side", f"--mapper={HERE}:Square", "--data", coco, "-n1")
    verdict = cli("unused", MASK_RCNN, *words, "--format=json").json
    assert (verdict["num_batches"], verdict["breaks_ddp"]) == (2, [])
    report = cli("analyze", MASK_RCNN, *words, "--training", "--format=json").json
    assert report["input_sizes"] == {"64x64": 1} and report["backward_macs"]["mean"] > 0


@pytest.mark.detectron2
def test_a_zoo_baseline_keeps_its_own_resizing(cli):
    zoo = "COCO-Detection/rpn_R_50_C4_1x"
    words = (f"--setup={HERE}:add_side", f"--mapper={HERE}:Square", "-n1", "--format=json")
    baseline, ours = cli("compare", zoo, RETINANET, *words).json["reports"]
    assert baseline["macs"] == cli("analyze", zoo, "-n1", "--format=json").json["macs"]
    assert ours["input_sizes"] == {"64x64": 1}


@pytest.mark.detectron2
def test_a_registered_dataset_dict_keeps_its_own_keys(tmp_path):
    from detectron2.data import DatasetCatalog

    dataset_dict = {"file_name": "gone.jpg", "height": 8, "width": 9, "zoom": 3}
    DatasetCatalog.register("with_own_keys", lambda: [dataset_dict])
    model = Model(TINY, mapper=lambda r: doubled(r).repeat(1, r.pop("zoom"), 1))
    assert d2flops.count(model, "with_own_keys").macs.mean == tiny_macs(3 * 16, 18)
    assert dataset_dict["zoom"] == 3


@pytest.mark.detectron2
def test_a_lazy_configs_own_mapper_goes_by_its_key(cli, tmp_path):
    (config := tmp_path / "own_mapper.py").write_text(
        "import torch\nfrom detectron2.config import LazyCall, LazyConfig\n"
        f"model = LazyConfig.load({str(CONFIGS / 'retinanet_small.py')!r}, 'model')\n"
        "def Fixed(side): return lambda dataset_dict: {'image': torch.zeros(3, side, side)}\n"
        "dataloader = dict(test=dict(mapper=LazyCall(Fixed)(side=96)))\n"
    )
    words = ("analyze", config, "--data=d2flops_synthetic", "-n1", "--format=json")
    assert "own mapper, Fixed, was not run" in cli(*words).err
    assert cli(*words, "--mapper=dataloader.test.mapper").json["input_sizes"] == {"96x96": 1}
    assert cli(*words, "--mapper=dataloader.tset").is_refusal("dataloader.tset")


def batches():
    return (torch.zeros(1, 3, *size).cuda() for size in SIZES)


def test_a_loader(cli):
    loader = f"--loader={HERE}:batches"
    expected = statistics.mean(tiny_macs(*size) for size in SIZES[:3])
    for report in cli("compare", TINY, TINY, loader, "-n3", "--format=json").json["reports"]:
        assert (report["macs"]["mean"], report["notes"]) == (pytest.approx(expected), [])
    assert cli("unused", TINY, loader, "--format=json").json["num_batches"] == len(SIZES)


def test_a_batch_does_not_pass_for_one_image():
    report = d2flops.count(Model(TINY, loader=lambda: [torch.zeros(4, 3, 8, 8)]))
    assert report.macs.mean == 4 * tiny_macs(8, 8) and "not for one image" in str(report)


@pytest.mark.detectron2
def test_a_trainers_loaders(cli, tool, tmp_path):
    coco = write_coco(tmp_path)
    (script := tmp_path / "train_net.py").write_text(
        "from detectron2.data.datasets import register_coco_instances\n"
        "from detectron2.engine import DefaultTrainer\n"
        f"register_coco_instances('for_a_trainer', {{}}, {str(coco)!r}, {str(tmp_path)!r})\n"
        "class Trainer(DefaultTrainer): pass\n"
    )
    names = [f"--set=DATASETS.{split}=['for_a_trainer']" for split in ("TRAIN", "TEST")]
    test_loader = f"--loader={script}:Trainer.build_test_loader"
    report = cli("analyze", RETINANET, *names, test_loader, "--format=json").json
    assert report["macs"] == cli("analyze", RETINANET, "--data", coco, "--format=json").json["macs"]
    assert tool("--config-file", RETINANET, "--tasks=flop", *names, test_loader, "-n1").status == 0
    small = ("--set=SOLVER.IMS_PER_BATCH=1", "--set=INPUT.MIN_SIZE_TRAIN=[64]", "-n2")
    train_loader = f"--loader={script}:Trainer.build_train_loader"
    verdict = cli("unused", RETINANET, *names, *small, train_loader, "--format=json").json
    assert (verdict["num_batches"], verdict["breaks_ddp"]) == (2, [])


def needs_depth(dataset_dict):
    return dataset_dict["depth_file"]


def a_tensor():
    return torch.zeros(1, 3, 8, 8)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([f"--mapper={HERE}:needs_depth"], ["mapper failed", "depth_file", "file_name, height"]),
        ([f"--mapper={HERE}:Square"], ["Cannot build the mapper", "no config"]),
        ([f"--mapper={HERE}:Doubler.gone"], ["Doubler.gone"]),
        (["--mapper=Doubler"], ["MODULE:NAME"]),
        ([f"--loader={HERE}:a_tensor"], ["returned a Tensor"]),
        ([f"--loader={HERE}:batches", "--shape=8x8"], ["--loader", "--shape"]),
        ([f"--loader={HERE}:batches", f"--mapper={HERE}:doubled"], ["--mapper and --loader"]),
    ],
)
def test_mistakes(cli, words, named):
    assert cli("analyze", TINY, *words).is_refusal(*named)


@pytest.mark.parametrize("command", ["analyze", "unused"])
def test_inputs_that_we_made_are_said_to_be_ours(cli, command):
    done = cli(command, f"{HERE}:TwoInputs", "-n1")
    assert done.is_refusal("d2flops made these inputs", "--shape", "--mapper", "--loader")
    assert "d2flops made" not in cli(command, f"{HERE}:TwoInputs", f"--loader={HERE}:batches").err


def with_augmentation():
    from detectron2.config import get_cfg
    from detectron2.modeling import GeneralizedRCNNWithTTA, build_model

    cfg = get_cfg()
    cfg.merge_from_file(str(MASK_RCNN))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "TEST.AUG.MIN_SIZES", (64, 96)])
    return GeneralizedRCNNWithTTA(cfg, build_model(cfg))


@pytest.mark.detectron2
@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_test_time_augmentation(cli, mode):
    backbone = d2flops.count(MASK_RCNN, shape=(96, 96)).total("macs", "backbone").mean
    words = ("--shape=80x80", f"--mode={mode}", "--format=json")
    report = cli("analyze", f"{HERE}:with_augmentation", *words).json
    # Two sizes, padded alike in their batch, each also flipped, once for boxes and once for masks.
    assert report["parts"]["backbone"]["macs"] + report["parts"]["neck"]["macs"] == 8 * backbone
    done = cli("analyze", MASK_RCNN, *words, "--set=TEST.AUG.ENABLED=true")
    assert "TEST.AUG.ENABLED" in done.err
