"""Reading checkpoints safely, and matching their keys to a model's."""

import argparse
import io
import os
import pickle
import re
import tarfile

import numpy as np
import pytest
import torch
from helpers import CONFIGS, TINY, detectron2_model, detr_config, small_torchvision_mask_rcnn
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from user_models import tiny

import d2flops
from d2flops.families.checkpoints.reading import read_checkpoint
from d2flops.families.registry import adopt
from d2flops.render.method import weights_text
from d2flops.render.notes import note_text


def load_weights(model, path):
    subject = adopt(model)
    subject.load(read_checkpoint(path, trusted=False))
    return subject.weights


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Saves something as a checkpoint, and loads that into a model."""
    path = tmp_path_factory.mktemp("weights") / "w.pth"

    def save_and_load(model, content):
        torch.save(content, path)
        return load_weights(model, path)

    return save_and_load


def stack(depth=2):
    """Every tensor is random, so that equal tensors were loaded."""
    blocks = (nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)) for _ in range(depth))
    model = nn.ModuleDict({"blocks": nn.Sequential(*blocks), "head": nn.Conv2d(3, 2, 1)})
    for tensor in filter(torch.is_floating_point, model.state_dict().values()):
        tensor.uniform_()
    return model


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def without(word, state):
    return {key: value for key, value in state.items() if word not in key}


def holds(model, state):
    pairs = zip(model.state_dict().values(), state.values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def as_pkl(protocol):
    def save(state, path):
        arrays = {name: np.asfortranarray(value.numpy()) for name, value in state.items()}
        path.write_bytes(pickle.dumps({"model": arrays, "__author__": "someone"}, protocol))

    return save


def with_extras(state, path, **settings):
    extras = {"iteration": np.int64(7), "best": np.float64(0.5), "args": argparse.Namespace(lr=0.1)}
    torch.save(
        {"model": {f"module.{name}": value for name, value in state.items()}, **extras},
        path,
        **settings,
    )


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("plain.pth", torch.save),
        ("extras.pth", with_extras),
        (
            "old.pth",
            lambda state, path: with_extras(state, path, _use_new_zipfile_serialization=False),
        ),
        ("two.pkl", as_pkl(2)),
        ("five.pkl", as_pkl(5)),
        ("tensors.pkl", lambda state, path: path.write_bytes(pickle.dumps(state))),
        ("model.safetensors", save_file),
    ],
)
def test_formats(tmp_path, name, save):
    state, model = tiny().state_dict(), tiny()
    save(state, tmp_path / name)
    weights = load_weights(model, tmp_path / name)
    assert weights.trained and "4 of 4 keys matched" in weights_text(weights)
    assert all(map(torch.equal, model.state_dict().values(), state.values()))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))]
)
def test_a_checkpoint_runs_code_only_when_trusted(cli, tmp_path, save):
    marker, checkpoint = tmp_path / "ran", tmp_path / "checkpoint"
    save({"model": tiny().state_dict(), "extra": MakesAFolder(marker)}, checkpoint)
    words = ("analyze", TINY, "--shape=4x4", "--weights", checkpoint)
    assert "4 of 4" in cli(*words).out and not marker.exists()
    assert "4 of 4" in cli(*words, "--trust-checkpoint").out and marker.exists()


class StorageOf:
    """As a plain pickle holds a tensor's storage: the bytes of a file of torch's."""

    def __init__(self, content):
        self.content = content

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.content,)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_formats_that_get_past_an_unpickler_are_refused(tmp_path):
    script = io.BytesIO()
    torch.jit.save(torch.jit.script(tiny()), script)
    (tmp_path / "script").write_bytes(script.getvalue())
    (tmp_path / "nested").write_bytes(pickle.dumps({"a": StorageOf(script.getvalue())}))
    with tarfile.open(tmp_path / "tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    for name, cause in {"script": "TorchScript", "nested": "TorchScript", "tar": "a tar"}.items():
        with pytest.raises(d2flops.Error, match=cause):
            read_checkpoint(tmp_path / name, trusted=False)


def test_what_only_torchs_loader_builds(load):
    """It knows tensors that carry attributes, which ours does not."""
    state, model = tiny().state_dict(), tiny()
    state["0.weight"].note = "pruned"
    assert load(model, state).trained and holds(model, state)


NAMES = st.lists(st.sampled_from(["net", "model", "module", "student", "0", "blocks"]), max_size=3)


@given(containers=NAMES, theirs=NAMES, ours=NAMES, compiled=st.booleans(), depth=st.integers(1, 3))
def test_any_container_and_prefix(load, containers, theirs, ours, compiled, depth):
    state, inner = stack(depth).state_dict(), stack(2)
    content = under("".join(f"{name}." for name in theirs), state)
    if compiled:
        content = {k.replace("blocks.", "blocks._orig_mod."): v for k, v in content.items()}
    for name in containers:
        content = {"epoch": torch.tensor(3), name: content}
    model = inner
    for name in ours:
        model = nn.ModuleDict({name: model})
    weights = load(model, content)
    assert (weights.trained, len(weights.notes)) == (depth == 2, depth == 3)
    assert torch.equal(inner.head.weight, state["head.weight"])
    assert depth < 2 or holds(inner, without("blocks.2", state))


def test_a_model_with_a_compiled_part(load):
    state, model = stack().state_dict(), stack()
    model["blocks"] = torch.compile(model["blocks"], backend="eager")
    assert load(model, state).trained and holds(model, state)


def test_the_choice_among_equals_is_told(load):
    first, second, deeper, model = *(stack(n).state_dict() for n in (2, 2, 3)), stack()
    weights = load(model, under("student.", first) | under("teacher.", second))
    assert holds(model, first) and "under student" in weights_text(weights)
    assert "teacher" in note_text(weights.notes[0])
    assert load(model, {"teacher": deeper, "student": second}).trained and holds(model, second)
    assert load(model, {"best": second, "model": first}).trained and holds(model, first)


@pytest.mark.parametrize(
    "average",
    [
        lambda state: {"ema_state": state},
        lambda state: {"state_dict_ema": state},
        lambda state: {"ema_state_dict": {"steps": torch.tensor(9), **under("module.", state)}},
        lambda state: {"model_ema": {"n_averaged": torch.tensor(9), **under("module.", state)}},
        lambda state: under("ema.module.", state),
    ],
)
def test_averaged_weights_are_taken_if_they_are_all_there_is(load, average):
    own, averaged, model = stack().state_dict(), stack().state_dict(), stack()
    alone = load(model, {"model": None, **average(averaged)})
    assert holds(model, averaged) and "EMA" in weights_text(alone)
    beside = load(model, {**average(averaged), "model": own})
    assert holds(model, own) and "EMA" not in weights_text(beside)
    assert alone.trained and beside.trained and alone.notes == beside.notes == ()


def test_a_whole_averaged_model(cli, tmp_path):
    torch.save({"model": None, "ema": tiny().half()}, tmp_path / "best.pt")
    words = ("analyze", TINY, "--shape=4x4", "--weights", tmp_path / "best.pt")
    assert "(EMA weights under ema): 4 of 4" in cli(*words, "--trust-checkpoint").out


def test_left_over_keys(load):
    state, one = stack().state_dict(), torch.ones(1)
    harmless = ["pixel_mean", "rpn.anchor_generator.cell_anchors.0", "head.total_ops"]
    harmless += [f"ema_{key.replace('.', '_')}" for key in state]
    assert load(stack(), state | dict.fromkeys(harmless, one)).notes == ()
    weights = load(stack(), state | {"mask_head.weight": one, "blocks.ema.gate": one})
    assert weights.trained and "2 of the checkpoint's keys" in note_text(weights.notes[0])
    weights = load(stack(2), stack(4).state_dict())
    assert not weights.trained and "12 of the checkpoint's keys" in note_text(
        weights.notes[0]
    )  # 2 x (2 + 4)


def test_missing_buffers(load):
    state, model = stack().state_dict(), stack()
    model.register_buffer("pixel_std", torch.ones(3))
    model.register_buffer("order", torch.arange(3))
    assert load(model, without("num_batches_tracked", state)).trained
    weights = load(model, without("running_", state))
    assert not weights.trained and "4 buffers are missing" in weights_text(weights)


def test_tied_weights_need_one_name(load):
    model = stack()
    model["twin"] = model["head"]
    assert load(model, stack().state_dict()).trained


class Halved(nn.Linear):
    """Its first format held twice the weight, under the same name."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] / 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_module_converts_only_what_is_old(load):
    old, model = nn.ModuleDict({"net": nn.Linear(2, 2)}), Halved(2, 2)
    assert load(model, old.state_dict()).trained and torch.equal(model.weight, old.net.weight / 2)
    assert load(model, dict(old.state_dict())).trained and torch.equal(model.weight, old.net.weight)


def test_torchvisions_older_names(load):
    import torchvision

    def older(key):
        key = re.sub(r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}", key)
        return "module." + key.replace("head.conv.0.0.", "head.conv.")

    state, model = small_torchvision_mask_rcnn().state_dict(), small_torchvision_mask_rcnn()
    weights = load(model, {older(key): value for key, value in state.items()})
    assert weights.trained and not weights.notes and holds(model, state)
    mnasnet = torchvision.models.mnasnet0_5(weights=None)  # it raises if given no version
    assert load(mnasnet, dict(mnasnet.state_dict())).trained


def test_densenets_published_names(cli, tmp_path):
    import torchvision

    state = torchvision.models.densenet121(weights=None).state_dict()
    dotted = {re.sub(r"(layer\d+\.[a-z]+)(\d)", r"\1.\2", k): v for k, v in state.items()}
    torch.save(dotted, tmp_path / "w.pth")
    done = cli(
        "analyze", "torchvision:densenet121", "--shape=32x32", "--weights", tmp_path / "w.pth"
    )
    assert f"{len(state)} of {len(state)} keys" in done.out


def test_timm_converts_the_authors_names(load):
    import timm

    def convnext():
        return timm.create_model("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 8, 8))

    def original(key):
        key = key.replace("stem.", "downsample_layers.0.").replace(".blocks.", ".")
        key = re.sub(r"stages\.(\d)\.downsample", r"downsample_layers.\1", key)
        key = key.replace("conv_dw", "dwconv").replace("mlp.fc", "pwconv")
        return key.replace("head.norm", "norm").replace("head.fc", "head")

    state, model = convnext().state_dict(), convnext()
    weights = load(model, {"model": {original(key): value for key, value in state.items()}})
    assert weights.trained and not weights.notes and holds(model, state)


@pytest.mark.parametrize("prefix", ["", "model.", "net."])
def test_transformers_converts_its_own_files(load, tmp_path, prefix):
    import transformers

    def detr(**settings):
        backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        sizes = {"d_model": 16, "encoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
        config = detr_config(backbone, **sizes, **{"decoder_layers": 2, **settings})
        return transformers.DetrForObjectDetection(config)

    saved, model = detr(), detr()
    saved.save_pretrained(tmp_path)
    content = under(prefix, load_file(tmp_path / "model.safetensors"))
    weights = load(model, content)
    assert weights.trained and not weights.notes and holds(model, saved.state_dict())
    assert "deeper" in note_text(load(detr(decoder_layers=1), content).notes[0])
    assert "1 parameters stay random" in weights_text(load(detr(num_queries=7), content))


def test_checkpoints_that_do_not_match(cli, tmp_path):
    path = tmp_path / "w.pth"
    words = ("analyze", TINY, "--shape=4x4", "--weights", path)
    torch.save({"other.weight": torch.ones(1)}, path)
    assert cli(*words).is_refusal("matches no key", "other.weight")
    torch.save(tiny(), path)
    assert cli(*words).is_refusal("--trust-checkpoint")
    path.write_bytes(path.read_bytes()[:99])
    assert cli(*words).is_refusal("Cannot read the checkpoint")
    torch.save(tiny(width=5).state_dict(), path)
    assert "1 of 4 keys matched; 3 parameters stay random" in cli(*words).out


@pytest.mark.detectron2
def test_detectron2s_checkpoints(tmp_path):
    from detectron2.config import get_cfg

    model = detectron2_model("retinanet_small.yaml")
    state = {key: value + 1 for key, value in model.state_dict().items()}
    torch.save({"model": state, "cfg": get_cfg()}, tmp_path / "a.pth")
    assert load_weights(model, tmp_path / "a.pth").trained and holds(model, state)
    (tmp_path / "b.pkl").write_bytes(pickle.dumps({"conv1_w": np.ones((16, 3, 7, 7), np.float32)}))
    assert not load_weights(model, tmp_path / "b.pkl").trained
    assert model.backbone.bottom_up.stem.conv1.weight.eq(1).all()


@pytest.mark.detectron2
def test_only_caffe2_may_lack_a_frozen_norms_statistics(load, tmp_path):
    from detectron2.layers import Conv2d, FrozenBatchNorm2d

    from d2flops.families.detectron2.subject import Detectron2Subject

    conv = Conv2d(3, 2, 1, bias=False, norm=FrozenBatchNorm2d(2))
    model = nn.ModuleDict({"stem": nn.ModuleDict({"conv1": conv})})
    assert not load(model, without("running_", model.state_dict())).trained
    blobs = {"conv1_w": (2, 3, 1, 1), "conv1_w_momentum": (2, 3, 1, 1)}
    blobs |= {"res_conv1_bn_s": (2,), "res_conv1_bn_b": (2,)}
    content = {"blobs": {key: np.full(shape, 3, np.float32) for key, shape in blobs.items()}}
    (tmp_path / "w.pkl").write_bytes(pickle.dumps(content))
    subject = Detectron2Subject(model, None)
    subject.load(read_checkpoint(tmp_path / "w.pkl", trusted=False))
    assert subject.weights.trained and not subject.weights.notes and conv.norm.bias.eq(3).all()


@pytest.mark.detectron2
def test_matching_heuristics(cli, tmp_path):
    state = detectron2_model("retinanet_small.yaml").state_dict()
    path = tmp_path / "w.pth"
    torch.save({re.sub(r"^backbone\.(bottom_up\.)?", "", k): v for k, v in state.items()}, path)
    asked, everything = f"{path}?matching_heuristics=True", f"{len(state)} of {len(state)} keys"
    yacs, lazy = (
        ("analyze", CONFIGS / f"retinanet_small.{kind}", "--shape=64x64") for kind in ("yaml", "py")
    )
    assert "stay random" in cli(*yacs, "--weights", path).out
    assert everything in cli(*yacs, "--weights", asked).out
    assert everything in cli(*yacs, f"--set=MODEL.WEIGHTS={asked}").out
    assert everything in cli(*lazy, f"--set=train.init_checkpoint={asked}").out
    assert cli(*yacs, "--weights", f"{path}?match=1").is_refusal("unknown option")


@pytest.mark.detectron2
@pytest.mark.parametrize("elsewhere", [r"D:\runs\model_final.pth", "~nobody-here/model_final.pth"])
def test_another_machines_checkpoint(cli, tmp_path, elsewhere):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"_BASE_: {CONFIGS / 'retinanet_small.yaml'}\nMODEL:\n  WEIGHTS: '{elsewhere}'\n"
    )
    (tmp_path / "model_final.pth").write_text("not to be guessed at")
    words = (config, "--shape=64x64", "--format=json")
    for command in (["analyze"], ["analyze", "--mode=capacity"], ["unused"]):
        weights = cli(*command, *words).json["method"]["weights"]
        assert weights.startswith("random") and elsewhere in weights
    for asked in ("--mode=measured", f"--set=MODEL.WEIGHTS={elsewhere}", "--pretrained"):
        assert cli("analyze", *words, asked).is_refusal("no checkpoint file", "MODEL.WEIGHTS")
    assert cli("analyze", *words, "--weights", elsewhere[1:]).is_refusal("no checkpoint file")
