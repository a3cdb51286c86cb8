"""Research projects as they are checked out: their setup, their imports and their configs."""

import importlib.util
import itertools
import sys

import pytest
import torch
import yaml
from helpers import CONFIGS, SUPPORT, TINY, python, tiny_macs

import d2flops
from d2flops import Model

RETINANET, MASK_RCNN = CONFIGS / "retinanet_small.yaml", CONFIGS / "mask_rcnn_small.yaml"
ZOO = "COCO-Detection/rpn_R_50_C4_1x"
AT_64 = ("--shape=64x64", "--format=json")
_numbers = itertools.count()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a package of a new name in the working folder. NAME in its files is that name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place])

    def write(source, **modules):
        name = f"research_{next(_numbers)}"
        (tmp_path / name).mkdir()
        for stem, text in {"__init__": source, **modules}.items():
            (tmp_path / name / f"{stem}.py").write_text(text.replace("NAME", name))
        importlib.invalidate_caches()
        return name

    return write


@pytest.fixture
def own_defaults():
    """Undoes what a test's project does to detectron2's global defaults."""
    from detectron2.config.defaults import _C

    before = _C.clone()
    yield _C
    _C.clear()
    _C.update(before)


def macs(model):
    return d2flops.count(model, shape=(64, 64)).macs.mean


# ---- one project never changes another model

RATIOS = "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"
EDIT = f"cfg.MODEL.OURS = 1; cfg.{RATIOS} = [[1.0]]"
GLOBAL = "from detectron2.config.defaults import _C as cfg"
SETUPS = {
    "given the config": f"def setup(cfg): {EDIT}",
    "on import": f"{GLOBAL}\n{EDIT}\ndef setup(): pass",
    "on a late import": "def setup():\n    from .defaults import cfg\n    return cfg.clone()",
    "returning a copy": f"def setup(): {GLOBAL}; cfg = cfg.clone(); {EDIT}; return cfg",
}


@pytest.mark.detectron2
@pytest.mark.parametrize("how", SETUPS)
def test_a_setup_changes_its_own_model_alone(cli, project, own_defaults, tmp_path, how):
    stock, zoo = macs(MASK_RCNN), macs(ZOO)
    changed = macs(Model(MASK_RCNN, overrides={RATIOS: [[1.0]]}))
    setup = project(SETUPS[how], defaults=f"{GLOBAL}\n{EDIT}") + ":setup"
    (ours := tmp_path / "ours.yaml").write_text(f"_BASE_: {MASK_RCNN}\nMODEL: {{OURS: 2}}")

    first, second = cli("compare", ZOO, ours, "--setup", setup, *AT_64).json["reports"]
    assert (first["macs"]["mean"], second["macs"]["mean"]) == (zoo, changed) != (zoo, stock)
    assert "changed" not in first["method"] and second["method"]["setup"] == setup
    assert second["method"]["changed"] == f"{RATIOS} (from [[0.5, 1.0, 2.0]] to [[1.0]])"

    models = [Model(ours, setup=setup), MASK_RCNN, Model(ours, setup=setup)]
    table = d2flops.compare(models, shape=(64, 64))
    assert [report.macs.mean for report in table.reports] == [changed, stock, changed]
    assert ("OURS" in own_defaults.MODEL) == ("import" in how)  # as it is without d2flops


@pytest.mark.detectron2
def test_a_zoo_model_takes_a_setup_that_is_meant_for_it(cli, project):
    setup = project(SETUPS["given the config"]) + ":setup"
    changed = macs(Model(ZOO, overrides={RATIOS: [[1.0]]}))
    assert cli("analyze", ZOO, "--setup", setup, *AT_64).json["macs"]["mean"] == changed
    first, second = d2flops.compare([ZOO, Model(ZOO, setup=setup)], shape=(64, 64)).reports
    assert first.macs.mean > second.macs.mean == changed


@pytest.mark.detectron2
def test_defaults_that_the_caller_edited_apply_to_files_but_not_to_the_zoo(own_defaults):
    zoo, changed = macs(ZOO), macs(Model(MASK_RCNN, overrides={RATIOS: [[1.0]]}))
    own_defaults.MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS = [[1.0]]
    report = d2flops.count(MASK_RCNN, shape=(64, 64))
    assert (macs(ZOO), report.macs.mean) == (zoo, changed)
    assert RATIOS in report.to_dict()["method"]["changed"]


@pytest.mark.detectron2
def test_a_zoo_model_whose_code_was_replaced_says_so(monkeypatch):
    from detectron2.modeling.backbone.resnet import BasicStem

    def patch():
        monkeypatch.setattr(BasicStem, "forward", lambda self, x: self.conv1(x)[..., ::2, ::2])

    assert "outside its library" in str(d2flops.count(Model(ZOO, setup=patch), shape=(64, 64)))


# ---- extensions that are not built

USES_AN_EXTENSION = """
import torch
try:
    import fast_op
except ModuleNotFoundError:
    raise ModuleNotFoundError("\\n\\nPlease compile it:\\n\\tcd ops\\n\\tsh make.sh\\n")
from NAME import _C
from fast_op.layers import Base

class Unused(Base): pass

class Net(torch.nn.Conv2d):
    def forward(self, x):
        return fast_op.kernels.run(x) if self.is_fast else super().forward(x)

def net(is_fast=False):
    model = Net(3, 4, 1)
    model.is_fast = is_fast
    return model
"""


def test_stubs(cli, project):
    name = project(USES_AN_EXTENSION)
    words = ("analyze", f"{name}:net", "--shape=5x6", "--format=json")
    assert cli(*words).is_refusal("Please compile it: cd ops sh make.sh", "--stub fast_op")
    assert cli(*words, "--stub=fast_op").is_refusal(f"--stub {name}._C")
    stubs = ("--stub=fast_op", f"--stub={name}._C")
    report = cli(*words, *stubs).json
    assert (report["macs"]["mean"], report["method"]["stubs"]) == (360, f"fast_op, {name}._C")
    assert cli(*words, *stubs, "--set=is_fast=true").is_refusal("fast_op.kernels.run", "--stub")
    assert cli(*words, "--stub=ops/fast_op.so").is_refusal("--stub", "ops/fast_op.so")
    assert importlib.util.find_spec("fast_op") is None


def test_a_stub_for_what_torchvision_has_removed(project):
    """DETR and its copies take torchvision 0.10 and later for 0.1, and import these."""
    name = project(
        "from torchvision.ops import _new_empty_tensor\n"
        "from torchvision.ops.misc import _output_size\n"
    )
    script = f"""
import d2flops
stubs = ["torchvision.ops._new_empty_tensor", "torchvision.ops.misc._output_size"]
for more in (["torchvision.ops.misc"], []):
    model = d2flops.Model({TINY!r}, setup="{name}", stubs=stubs + more)
    print(d2flops.count(model, shape=(4, 4)).macs.mean)
import torchvision
torchvision.ops.FrozenBatchNorm2d(2)
"""
    done = python("-c", script)
    assert (done.returncode, done.stdout.split()) == (0, [str(tiny_macs(4, 4))] * 2)


def test_a_scripts_own_setup_is_refused(cli, project):
    name = project("def setup(args): return args.config_file")
    assert cli("analyze", TINY, f"--setup={name}:setup").is_refusal("script's arguments", "--setup")


def test_a_stub_lasts_while_the_model_runs():
    class Late(torch.nn.Conv2d):
        def forward(self, x):
            import only_for_logging  # noqa: F401

            return super().forward(x)

    model = Model(Late(3, 4, 1), stubs="only_for_logging")
    assert d2flops.count(model, shape=(5, 6)).macs.mean == 360
    assert (
        d2flops.diagnose_parameters(model, [torch.ones(1, 3, 2, 2)], loss=torch.sum).reasons == {}
    )


def test_a_file_that_failed_to_import_can_be_tried_again(cli, tmp_path):
    (file := tmp_path / "second_try.py").write_text("import absent\nfrom user_models import tiny")
    words = ("analyze", f"{file}:tiny", "--shape=4x4", "--format=json")
    assert cli(*words).is_refusal("second_try.py:1", "--stub absent")
    assert cli(*words, "--stub=absent").json["macs"]["mean"] == tiny_macs(4, 4)
    assert cli("analyze", TINY, "--setup=absent.config:add").is_refusal("no module absent")


@pytest.mark.detectron2
def test_a_lazy_config_imports_from_the_working_folder(project, tmp_path):
    name = project("import fast_op\nfrom user_detectron2 import StoresDevice")
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/ours.py").write_text(
        f"from detectron2.config import LazyCall\nfrom {name} import StoresDevice\n"
        "model = LazyCall(StoresDevice)(device='cuda')"
    )
    script = "import sys; del sys.path[0]; from d2flops.cli.main import run; run()"
    words = ("analyze", "configs/ours.py", "--shape=8x8", "--format=csv", "--stub=fast_op")
    done = python("-c", script, *words, env={"PYTHONPATH": str(SUPPORT)})
    assert f",total,,{tiny_macs(8, 8)}," in done.stdout, done.stderr


# ---- configs as training runs leave them


@pytest.fixture
def dump(tmp_path):
    """Writes RetinaNet's whole config, with changes that no one checked."""
    from detectron2.config import get_cfg

    def write(changes):
        cfg = get_cfg()
        cfg.merge_from_file(str(RETINANET))
        content = yaml.safe_load(cfg.dump())
        for key, value in changes.items():
            *sections, name = key.split(".")
            node = content
            for section in sections:
                node = node.setdefault(section, {})
            node[name] = value
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(content))
        return path

    return write


@pytest.mark.detectron2
def test_a_dump_with_keys_that_do_not_change_the_model(cli, dump):
    from detectron2.config import get_cfg

    later = {"SOLVER.FROM_THE_FUTURE": 1, "DATALOADER.SHUFFLE": [1], "DATASETS.VAL": "ours"}
    on_git_main = {"MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False, "FLOAT32_PRECISION": "high"}
    by_a_script = {"INPUT.MIN_SIZE_TRAIN": 800, "SOLVER.MAX_ITER": 1e3, "DATASETS.TRAIN": "ours"}
    weights = {"MODEL.WEIGHTS": None}
    config = dump(later | on_git_main | by_a_script | {"SOLVER.EMA.DECAY": 0.9} | weights)
    report = cli("analyze", config, *AT_64).json
    assert report["macs"]["mean"] == macs(RETINANET)
    (note,) = report["notes"]
    lacked = [*later, "SOLVER.EMA", *([] if "FLOAT32_PRECISION" in get_cfg() else on_git_main)]
    assert all(key in note for key in lacked)


@pytest.mark.detectron2
@pytest.mark.parametrize(
    ("key", "value"),
    [("MODEL.FPN.USE_P1", False), ("MODLE.MASK_ON", True), ("INPUT.TEST_SIZE", 9), ("SEED", "x")],
)
def test_a_dump_with_a_key_that_may_change_it(cli, dump, key, value):
    assert cli("analyze", dump({key: value})).is_refusal(key.removesuffix(".MASK_ON"))


@pytest.mark.detectron2
def test_a_switch_of_a_later_detectron2(cli, dump):
    from detectron2.config import get_cfg

    if "USE_SIGMOID_CE" in get_cfg().MODEL.ROI_BOX_HEAD:
        pytest.skip("this is the later detectron2")
    config = dump({"MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": True})
    assert cli("analyze", config).is_refusal("USE_SIGMOID_CE", "git main")


@pytest.mark.detectron2
def test_a_dumped_lazy_config(cli, tmp_path):
    from detectron2.config import LazyConfig

    source = CONFIGS / "retinanet_small.py"
    cfg, path = LazyConfig.load(str(source)), tmp_path / "config.yaml"
    LazyConfig.save(cfg, str(path))
    assert macs(path) == macs(source)
    cfg.model.backbone.norm = lambda channels: None
    LazyConfig.save(cfg, str(path))
    assert cli("analyze", path).is_refusal("dumped LazyConfig", ".py")


@pytest.mark.detectron2
@pytest.mark.parametrize("suffix", [".yaml", ".py"])
def test_a_configs_encoding(cli, tmp_path, suffix):
    base = RETINANET.with_suffix(suffix)
    text = f"# Größe\n_BASE_: {base}\n"
    if suffix == ".py":
        load = f"model = LazyConfig.load({str(base)!r}, 'model')"
        text = f"# Größe\nfrom detectron2.config import LazyConfig\n{load}; name = 'é'\n"
    config = tmp_path / f"saved{suffix}"
    for encoding in ["utf-8-sig", "utf-16"] if suffix == ".yaml" else ["utf-8-sig"]:
        config.write_text(text, encoding, newline="\r\n")
        assert macs(config) == macs(base)
    config.write_text(text, "cp1252")
    assert cli("analyze", config).is_refusal("encoding", "UTF-8")


def test_only_a_models_name_may_be_a_mistyped_prefix():
    with pytest.raises(d2flops.Error, match="no module torchvison.*a family's prefix"):
        d2flops.count("torchvison:resnet18", shape=(8, 8))
    with pytest.raises(d2flops.Error, match=r"no module torchvison.*\.py file\.$"):
        d2flops.count(Model(TINY, setup=["torchvison:register"]), shape=(8, 8))


@pytest.mark.detectron2
def test_a_name_that_is_not_registered():
    model = Model(RETINANET, overrides={"MODEL.BACKBONE.NAME": "ours"})
    with pytest.raises(d2flops.Error, match=r"Cannot build.*'ours'.*`setup=` can register it\.$"):
        d2flops.count(model, shape=(64, 64))
