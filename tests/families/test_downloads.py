"""Nothing is fetched without `pretrained`. The libraries' download functions are replaced."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import CONFIGS, write_coco

import d2flops
from d2flops import Model

SMALL, URL = CONFIGS / "retinanet_small.yaml", "https://files.invalid/file"


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    """Lists the URLs that detectron2 downloads. Each turns out to hold a config."""
    urls = []

    def download(url, *_, **__):
        urls.append(url)
        (tmp_path / "fetched.yaml").write_text(f"_BASE_: {SMALL}")
        return str(tmp_path / "fetched.yaml")

    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    monkeypatch.setattr("iopath.common.file_io.download", download)
    return urls


@pytest.mark.detectron2
def test_a_base_that_is_a_url(fetched, tmp_path):
    (config := tmp_path / "ours.yaml").write_text(f"_BASE_: {URL}.yaml")
    with pytest.raises(d2flops.Error, match=f"needs {URL}.yaml.*pretrained"):
        d2flops.count(config, shape=(64, 64))
    assert fetched == []
    with pytest.raises(d2flops.Error, match="no published weights"):
        d2flops.count(Model(config, pretrained=True), shape=(64, 64))
    assert fetched == [f"{URL}.yaml"]


@pytest.mark.detectron2
def test_a_constructor_that_opens_a_url(fetched, monkeypatch, tmp_path):
    from detectron2.config import CfgNode
    from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet
    from detectron2.utils.file_io import PathManager

    def build(cfg):
        for file in filter(None, [cfg.MODEL.WEIGHTS, *cfg.MODEL.EMBEDDER.values()]):  # as DensePose
            PathManager.open(file, "rb").close()
        return RetinaNet(cfg)

    def count(**files):
        def add_keys(cfg):
            cfg.MODEL.EMBEDDER = CfgNode(files)

        model = Model(config, setup=add_keys, overrides={"MODEL.META_ARCHITECTURE": "Embeds"})
        return d2flops.count(model, shape=(64, 64))

    (config := tmp_path / "ours.yaml").write_text(f"_BASE_: {SMALL}\nMODEL:\n  WEIGHTS: {URL}.pkl")
    monkeypatch.setitem(META_ARCH_REGISTRY._obj_map, "Embeds", build)
    assert count(INIT_FILE=URL).macs == d2flops.count(SMALL, shape=(64, 64)).macs
    with pytest.raises(d2flops.Error, match=f"needs {URL}"):
        count(MESH=URL)
    assert fetched == []


def test_a_repositorys_weights(monkeypatch, tmp_path):
    """The cache has its config alone, and the replaced loader stands for the download."""
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    config.architectures = ["ResNetModel"]
    snapshot = tmp_path / "cache"
    config.save_pretrained(snapshot)
    asked, family = [], "d2flops.families.transformers"

    def from_pretrained(cls, source, local_files_only, **_):
        asked.append("cache" if local_files_only else "download")
        return cls(config), {"missing_keys": [], "mismatched_keys": [], "unexpected_keys": []}

    monkeypatch.setattr(
        transformers.PreTrainedModel, "from_pretrained", classmethod(from_pretrained)
    )
    monkeypatch.setattr(f"{family}.family.read_config", lambda *_: config)
    monkeypatch.setattr(f"{family}.hub.Repository.image_processor", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, n: str(snapshot / n))
    coco = write_coco(tmp_path / "data")

    def count(pretrained=False, **settings):
        return d2flops.count(Model("hf:us/ours", pretrained=pretrained), coco, **settings).to_dict()

    assert count()["mode"] == "capacity"
    assert "not downloaded" in count(mode="measured")["method"]["weights"] and asked == []
    assert count(pretrained=True)["mode"] == "measured" and asked == ["download"]
    torch.save({}, snapshot / "pytorch_model.bin")
    assert count()["mode"] == "measured" and asked == ["download", "cache"]


@pytest.mark.parametrize("variable", ["YOLO_CONFIG_DIR", "XDG_CONFIG_HOME"])
def test_data_is_found_in_ultralytics_datasets_dir(monkeypatch, tmp_path, variable):
    write_coco(tmp_path / "elsewhere/pets/images")
    (tmp_path / "settings/Ultralytics").mkdir(parents=True)
    settings = json.dumps({"datasets_dir": str(tmp_path / "elsewhere")})
    (tmp_path / "settings/Ultralytics/settings.json").write_text(settings)
    (data := tmp_path / "pets.yaml").write_text("{path: pets, val: images, names: [cat]}")
    monkeypatch.delenv("YOLO_CONFIG_DIR", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "settings"))
    assert d2flops.count(torch.nn.Conv2d(3, 1, 1), data).num_samples == 5
    shutil.rmtree(tmp_path / "settings")
    with pytest.raises(d2flops.Error, match="No split"):
        d2flops.count(torch.nn.Conv2d(3, 1, 1), data)
