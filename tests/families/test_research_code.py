"""What has stopped or misled the count of a real research repository."""

import itertools
import sys

import numpy as np
import pytest
import torch
from helpers import CONFIGS, TESTS, TINY, python
from PIL import Image
from torch import nn

import d2flops
from d2flops import Model

SMALL = CONFIGS / "mask_rcnn_small.yaml"
DETECTRON2 = pytest.mark.detectron2
_numbers = itertools.count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module of a new name in the working folder."""
    monkeypatch.chdir(tmp_path)

    def write(source):
        (file := tmp_path / f"repository_{next(_numbers)}.py").write_text(source)
        return file.name

    return write


OWN_REGISTRY = """
from detectron2.modeling import GeneralizedRCNN as Stock
from detectron2.utils.registry import Registry
from torch import nn

META_ARCH_REGISTRY = Registry("META_ARCH")

@META_ARCH_REGISTRY.register()
class GeneralizedRCNN(Stock):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.extra = nn.Linear(9, 10)
"""


@DETECTRON2
@pytest.mark.parametrize("imports", ["import {}\ndef add(): pass", "def add(cfg): import {}"])
def test_a_projects_own_registry_builds_its_model_and_no_other(module, imports):
    setup = module(imports.format(module(OWN_REGISTRY).removesuffix(".py")))
    ours = Model(SMALL, setup=f"{setup}:add")
    first, stock, again = d2flops.compare([ours, SMALL, ours], shape=(64, 64)).reports
    assert first.parameters == again.parameters == stock.parameters + 100
    assert (
        "GeneralizedRCNN is from the project's own registry" in first.to_dict()["method"]["changed"]
    )


@DETECTRON2
def test_a_project_that_needs_a_newer_detectron2(module, cli):
    setup = module("from detectron2.layers import a_later_helper")
    words = ("analyze", TINY, "--shape=4x4", f"--setup={setup}")
    stub = "detectron2.layers.a_later_helper"
    assert cli(*words).is_refusal("newer detectron2", "git main", f"--stub {stub}")
    assert cli(*words, f"--stub={stub}").status == 0
    del sys.modules["detectron2.layers"].a_later_helper


@DETECTRON2
def test_a_model_that_reads_a_newer_detectron2s_key(module, cli):
    setup = module(OWN_REGISTRY.replace("(9, 10)", "(9, cfg.MODEL.RPN.A_LATER_KEY)"))
    done = cli("analyze", SMALL, "--shape=64x64", f"--setup={setup}")
    assert done.is_refusal("reads the key A_LATER_KEY", "--setup", "newer detectron2")


def test_a_missing_name_in_a_file_that_is_not_yet_imported(module):
    older = module("").removesuffix(".py")
    model = Model(TINY, setup=module(f"from {older} import helper"), stubs=f"{older}.helper")
    assert d2flops.count(model, shape=(4, 4)).macs.mean > 0


def test_a_plug_in_can_be_tried_as_a_setup():
    plug_in = TESTS / "plugin" / "toy_family.py"
    done = python("-m", "d2flops", "analyze", "toy:4", f"--setup={plug_in}", "--format=csv", "-n1")
    assert f"toy:4,total,,{6 * 8 * 12 + 5 * 8}," in done.stdout, done.stderr


# ---- stubs and kernels

STUBBED = """
import torch, compiler
EXTENSION = compiler.load("ops", verbose=False)

@compiler.jit
def fast(x): pass

@compiler.autotune(configs=[compiler.Config(1)])
@compiler.jit
def tuned(x: compiler.Pointer[int]): pass

@compiler.MODELS.register()
class Net(torch.nn.Conv2d):
    def __init__(self, calls=""):
        super().__init__(3, 4, 1)
        self.calls = calls

    def forward(self, x):
        eval(self.calls or "0")
        return super().forward(x)
"""


def test_a_stub_may_be_called_at_import_but_what_it_returns_may_not(module):
    name = f"{module(STUBBED)}:Net"
    assert d2flops.count(Model(name, stubs="compiler"), shape=(5, 6)).macs.mean == 360
    for call in ("fast(x)", "tuned[(1,)](x)", "EXTENSION.forward(x)"):
        model = Model(name, stubs="compiler", overrides={"calls": call})
        with pytest.raises(d2flops.Error, match=r"compiler\.\S+ was called"):
            d2flops.count(model, shape=(5, 6))


RUNS_AS_IT_IS_BUILT = """
import torch, unbuilt

class DeformConv2dFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, offsets, weight, stride=1, padding=0):
        return unbuilt.forward(x, offsets, weight)

deform = DeformConv2dFunction.apply

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(4, 3, 3, 3))
        self.head = torch.nn.Linear(self.features(torch.zeros(1, 3, 8, 8)).numel(), 2)

    def features(self, x):
        return deform(x, x.new_zeros(1, 18, 6, 6), self.weight, 1, 0).flatten(1)

    def forward(self, x):
        return self.head(self.features(x))
"""


def test_a_known_kernel_in_a_constructor(module):
    model = Model(f"{module(RUNS_AS_IT_IS_BUILT)}:Net", stubs="unbuilt")
    assert d2flops.count(model, shape=(8, 8)).macs.mean == 144 * 27 + 144 * 2


# ---- ground truth


class Segmenter(nn.Module):
    """Has the names and the targets of the MaskFormer family."""

    def __init__(self):
        super().__init__()
        self.sem_seg_head = nn.ModuleDict({"mask_features": nn.Conv2d(3, 1, 1)})
        self.sem_seg_head.num_classes, self.dead = 2, nn.Linear(1, 1, bias=False)

    def forward(self, batched_inputs):
        losses = []
        for one in batched_inputs:
            masks = one["instances"].gt_masks
            padded = torch.zeros(len(masks), 99, 99)
            padded[:, : masks.shape[1], : masks.shape[2]] = masks
            losses.append(
                self.sem_seg_head["mask_features"](one["image"] / 1).mean() * padded.sum()
            )
        return {"loss": sum(losses)}


@DETECTRON2
def test_masks_as_a_plain_tensor():
    model, shape = Segmenter(), (32, 32)
    assert d2flops.diagnose_parameters(model, shape=shape, workers=2).breaks_ddp == ["dead.weight"]
    assert d2flops.fit(model, shape=shape, gpu_memory="1GiB", batch_size=2).fits
    assert d2flops.count(model, shape=shape, training=True).macs.mean == 2 * 3 * 32 * 32


@DETECTRON2
def test_a_semantic_or_panoptic_mapper_gets_its_own_kind_of_record():
    from detectron2.structures import Instances

    seen = []

    def mapper(record):
        from panopticapi.utils import rgb2id

        if "annotations" in record:
            raise ValueError("A segmentation dataset has no annotations.")
        labels = np.array(Image.open(record["sem_seg_file_name"]))
        ids, segments = (
            rgb2id(np.array(Image.open(record["pan_seg_file_name"]))),
            record["segments_info"],
        )
        for segment in segments:
            assert (labels[ids == segment["id"]] == segment["category_id"]).all()
        seen.append((set(ids.flat) - {0}, {segment["id"] for segment in segments}, labels.max()))
        masks = torch.tensor(np.array([ids == one["id"] for one in segments])).view(-1, 64, 64)
        return {"image": torch.rand(3, 64, 64), "instances": Instances((64, 64), gt_masks=masks)}

    model = Model(Segmenter(), mapper=mapper, stubs="panopticapi")
    assert d2flops.diagnose_parameters(model, shape=(64, 64)).breaks_ddp == ["dead.weight"]
    painted, listed, largest_label = seen[0]
    assert len(painted) > 1 and painted <= listed and largest_label == 1
