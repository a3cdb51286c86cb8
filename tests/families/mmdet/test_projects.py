"""mmdetection as its users have it: their configs, modules, checkpoints, data and prompts."""

import importlib
import json

import pytest
import torch
from helpers import edit_json, photo, write_coco
from mmdet_models import (
    FASTER_RCNN,
    MASK_RCNN,
    RETINANET,
    built,
    offline,  # noqa: F401
    small,
)

import d2flops
from d2flops.families import BuildOptions, registry

pytestmark = pytest.mark.mmdet

AS_JSON = ("--shape", "64x96", "--format", "json")
NECK = """
from mmdet.models import FPN
from mmdet.registry import MODELS
from torch import nn

@MODELS.register_module(force=True)
class OurNeck(FPN):
    def __init__(self, extra=1, **arguments):
        super().__init__(**arguments)
        self.mixers = nn.Sequential(*(nn.Conv2d(32, 32, 1) for _ in range(extra)))
        self.forgotten = nn.Conv2d(32, 32, 1)

    def forward(self, features):
        first, *others = super().forward(features)
        return self.mixers(first), *others
"""
MIXER = 8 * 12 * 32 * 32  # at stride 8


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A config that inherits from a small RetinaNet, and has a neck of its own."""
    (tmp_path / "our_neck.py").write_text(NECK)
    (tmp_path / "ours.py").write_text(
        f"_base_ = {small(RETINANET, tmp_path)!r}\n"
        "custom_imports = dict(imports=['our_neck'])\n"
        "model = dict(neck=dict(type='OurNeck'))\n"
        "load_from = 'https://example.invalid/ours.pth'\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return "ours.py"


def test_custom_imports_and_overrides(cli, tmp_path, project):
    stock = cli("analyze", small(RETINANET, tmp_path), *AS_JSON).json
    for mixers, flags in [(1, []), (3, ["--set", "model.neck.extra=3"])]:
        ours = cli("analyze", project, *AS_JSON, *flags).json
        assert ours["parts"]["neck"]["macs"] - stock["parts"]["neck"]["macs"] == mixers * MIXER
        assert "load_from is not read" in ours["method"]["weights"]


def test_a_json_config_is_built(tmp_path, monkeypatch):
    from mmengine import Config

    Config.fromfile(path := small(RETINANET, tmp_path)).dump(str(tmp_path / "cfg.json"))
    monkeypatch.chdir(tmp_path)
    subject = registry.build("mmdet:cfg.json", BuildOptions())
    assert subject.model.state_dict().keys() == built(path).state_dict().keys()


def test_a_dead_layer_is_found(cli, project):
    done = cli("unused", project, *AS_JSON)
    assert done.status == 1
    assert done.json["breaks_ddp"] == ["neck.forgotten.weight", "neck.forgotten.bias"]


@pytest.mark.parametrize("name", [RETINANET, MASK_RCNN])
def test_a_stock_model_suits_ddp(cli, tmp_path, name):
    done = cli("unused", small(name, tmp_path), *AS_JSON)
    assert (done.status, done.json["breaks_ddp"]) == (0, [])


def test_bad_input_is_refused(cli, tmp_path, project):
    def config(text):
        (path := tmp_path / "bad.py").write_text(f"_base_ = 'ours.py'\n{text}\n")
        return path

    assert cli("analyze", "mmdet:retinanet_r50_fpn_1x_cocoo").is_refusal("r50_fpn_1x_coco'")
    assert cli("analyze", project, "--set", "model.neck.extras=3").is_refusal("extras", "'extra'")
    assert cli("analyze", project, "--set", "load_from=a.pth").is_refusal("--weights")
    assert cli("analyze", project, "--pretrained").is_refusal("no published weights")
    assert cli("analyze", config("model = dict(neck=dict(type='Gone'))")).is_refusal(
        "Gone", "custom_imports"
    )
    with pytest.raises(d2flops.Error, match=r"there is no module gone.*name its \.py file\.$"):
        d2flops.count(config("custom_imports = dict(imports=['gone'])"))
    assert cli("analyze", project, "--set", "model.neck.in_channels=3").is_refusal("in_channels")
    assert cli("analyze", config("model = dict(")).is_refusal("Cannot load the config")


def test_a_runners_checkpoint_is_measured(cli, tmp_path):
    """Its box head calls everything background, so no box reaches the mask head."""
    from mmengine.logging import MessageHub

    model = built(path := small(MASK_RCNN, tmp_path))
    model.roi_head.bbox_head.fc_cls.bias.data[-1] = 1e6
    (hub := MessageHub("trainer")).update_scalar("loss", 1.0)
    saved = {"state_dict": model.state_dict(), "message_hub": hub.state_dict(), "meta": {}}
    torch.save(saved, tmp_path / "epoch_12.pth")
    photo((60, 90)).save(tmp_path / "a.png")
    flags = ("--weights", tmp_path / "epoch_12.pth", "--data", tmp_path / "a.png")
    report = cli("analyze", path, *flags, "--format", "json").json
    assert (report["mode"], report["input_sizes"]) == ("measured", {"96x160": 1})
    assert report["modules"]["roi_head.mask_head"]["macs"] == 0
    assert report["boxes"]["roi_head.bbox_head"]["max"] > 0


def test_the_configs_own_dataset_and_loader(tmp_path):
    annotations = write_coco(tmp_path, [(60, 90), (90, 30)])
    edit_json(annotations, lambda content: content.update(annotations=[]))
    dataset = {"data_root": "", "ann_file": str(annotations), "data_prefix": {"img": str(tmp_path)}}
    changes = {f"test_dataloader__dataset__{key}": value for key, value in dataset.items()}
    path = small(FASTER_RCNN, tmp_path, **changes)
    ours = d2flops.count(path).to_dict()
    theirs = d2flops.count(d2flops.Model(path, loader="test_dataloader")).to_dict()
    assert ours["input_sizes"] == theirs["input_sizes"] == {"96x160": 1, "160x64": 1}
    assert ours["macs"] == theirs["macs"]


def test_a_pipelines_readers_are_not_built(tmp_path):
    """The reader of panoptic labels needs panopticapi, which is not installed."""
    report = d2flops.count(
        "mmdet:maskformer_r50_ms-16xb1-75e_coco", write_coco(tmp_path, [(20, 200)])
    )
    assert report.to_dict()["input_sizes"] == {"133x1333": 1}


def test_a_backbone_that_reads_its_own_checkpoint_gets_none():
    name = "mmdet:retinanet_pvt-t_fpn_1x_coco"
    report = d2flops.count(name, shape=(64, 96), mode="measured")
    assert report.total(module="backbone.layers.0.0").mean == 16 * 24 * 64 * 3 * 4 * 4


def test_mmengines_scope_is_left_as_it_was(tmp_path):
    from mmengine import DefaultScope

    path = small(RETINANET, tmp_path)
    with DefaultScope.overwrite_default_scope("theirs"):
        d2flops.count(path, shape=(64, 96))
        assert DefaultScope.get_current_instance().scope_name == "theirs"


def test_a_scope_that_a_setup_chose_holds_for_its_own_model_alone(tmp_path):
    from mmengine import DefaultScope

    def choose():
        DefaultScope.get_instance("chosen by a setup", scope_name="theirs")

    (path := tmp_path / "builder.py").write_text(
        "import mmengine, torch\ndef net():\n"
        "    scope = mmengine.DefaultScope.get_current_instance().scope_name\n"
        "    return torch.nn.Conv2d(3, {'mmdet': 1, 'theirs': 2}[scope], 1)\n"
    )
    importlib.import_module("mmdet")
    for setup, channels in [(choose, 2), ((), 1), (choose, 2)]:
        report = d2flops.count(d2flops.Model(f"{path}:net", setup=setup), shape=(8, 8))
        assert report.macs.mean == 8 * 8 * 3 * channels


def grounding_dino(folder, text_encoder):
    (path := folder / "grounding.py").write_text(
        "_base_ = 'mmdet::grounding_dino/grounding_dino_r50_scratch_8xb2_1x_coco.py'\n"
        f"model = dict(language_model=dict(name={str(text_encoder)!r}), num_queries=10,\n"
        "    encoder=dict(num_layers=1, num_cp=0), decoder=dict(num_layers=1),\n"
        "    test_cfg=dict(max_per_img=5))"
    )
    return path


def test_a_prompt_goes_through_the_text_encoder(tmp_path):
    """Its folder has no weights. The model looks for BERT's special tokens at fixed ids."""
    words = [f"[unused{number}]" for number in range(1100)]
    words[0], words[100:103], words[1012] = "[PAD]", ["[UNK]", "[CLS]", "[SEP]"], "."
    (bert := tmp_path / "bert").mkdir()
    (bert / "vocab.txt").write_text("\n".join([*words, "cat", "dog"]))
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 1200}
    (bert / "config.json").write_text(json.dumps({"model_type": "bert", **sizes}))
    report = d2flops.count(grounding_dino(tmp_path, bert), shape=(64, 96), prompt=["cat", "dog"])
    tokens, width = 6, 768  # [CLS] cat . dog . [SEP]
    for_a_token = 4 * width * width + 2 * tokens * width + 2 * width * 8 + width * 256
    assert report.to_dict()["parts"]["text_encoder"]["macs"] == tokens * for_a_token


def test_a_text_encoder_is_not_downloaded(cli, tmp_path):
    done = cli("analyze", grounding_dino(tmp_path, "nobody/no-such-bert"))
    assert done.is_refusal("hf download nobody/no-such-bert")


def test_nor_is_a_pipelines_tokenizer(tmp_path):
    sampler = {"type": "RandomSamplingNegPos", "tokenizer_name": "nobody/no-such-bert"}
    path = small(MASK_RCNN, tmp_path)
    with open(path.removeprefix("mmdet:"), "a") as config:
        config.write(f"\nwith_text = [{sampler}]")
    with pytest.raises(d2flops.Error, match="Cannot build the mapper"):
        d2flops.count(d2flops.Model(path, mapper="with_text"), shape=(64, 96))


def test_a_batch_its_memory_and_whether_it_fits(tmp_path):
    path, asked = small(MASK_RCNN, tmp_path), {"shape": (64, 96), "training": True, "memory": True}
    one, two = (d2flops.count(path, batch_size=images, **asked) for images in (1, 2))
    assert two.macs.mean == 2 * one.macs.mean and two.peak_memory.max > one.peak_memory.max
    answer = d2flops.fit(path, shape=(64, 96), gpu_memory="1MiB", batch_size=2).to_dict()
    assert answer["split"]["gradients"] == 4 * two.trainable_parameters
