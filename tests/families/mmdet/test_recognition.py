"""Whose a config file is, and what is said without mmdet. These need no mmdet."""

import sys

import pytest
from helpers import CONFIGS

import d2flops
from d2flops.families import BuildOptions
from d2flops.families.registry import build, family_named

THEIRS = {
    "base.py": "_base_ = ['../_base_/models/retinanet_r50_fpn.py']\n",
    "with_bom.py": "\ufeff_base_='x.py'\r\n",
    "dumped.py": "backend_args = None\ndefault_scope = 'mmdet'\n",
    "whole.py": "model = dict(\n    backbone=dict(depth=50),\n    type='RetinaNet')\n",
    "braces.py": "model = {'type': 'RetinaNet'}\n",
    "python.py": "from mmengine import read_base\nwith read_base():\n    from .base import *\n",
    "broken.py": "_base_ = 'x.py'\nmodel = dict(\n",
    "dumped.yaml": "model:\n  backbone:\n    depth: 50\n  type: RetinaNet\n",
}
NOT_THEIRS = {
    "lazy.py": "from detectron2.config import LazyCall as L\nmodel = L(Net)(depth=50)\n",
    "child.py": "from .base import model\nmodel.backbone.update(dict(type='x'))\n",
    "wrapper.py": "from detectron2.modeling.mmdet_wrapper import MMDetDetector\n"
    "model = dict(detector=dict(type='MaskRCNN'))\n",
    "lazy.yaml": "model:\n  _target_: a.Net\n  type: small\n",
    "yacs.yaml": "_BASE_: base.yaml\nMODEL:\n  MASK_ON: true\n",
}


@pytest.mark.parametrize("name", [*THEIRS, *NOT_THEIRS])
def test_a_file_is_recognised_by_its_text(tmp_path, name):
    (path := tmp_path / name).write_bytes((THEIRS | NOT_THEIRS)[name].encode())
    assert (family_named(str(path))[0].prefix == "mmdet") == (name in THEIRS)


@pytest.mark.detectron2
def test_our_own_configs_stay_detectron2s():
    assert {family_named(str(path))[0].libraries[0] for path in CONFIGS.glob("*.*")} == {
        "detectron2"
    }


@pytest.mark.parametrize("prefix", ["", "mmdet:"])
def test_without_mmdet_the_file_is_not_run(cli, tmp_path, monkeypatch, prefix):
    monkeypatch.setitem(sys.modules, "mmdet", None)
    ran = tmp_path / "ran"
    (path := tmp_path / "x.py").write_text(f"_base_ = []\nopen({str(ran)!r}, 'w')\n")
    assert cli("analyze", f"{prefix}{path}").is_refusal("needs mmdet", "conda-forge")
    assert not ran.exists()


def test_without_mmdet_a_json_config_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mmdet", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cfg.json").write_text('{"model": {"type": "RetinaNet"}}')
    with pytest.raises(d2flops.Error, match="cfg.json needs mmdet.*conda-forge"):
        build("mmdet:cfg.json", BuildOptions())
