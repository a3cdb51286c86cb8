"""Checkpoints."""

import argparse
import os
import pickle

import numpy as np
import pytest
import torch
from helpers import TINY, detectron2_model
from safetensors.torch import save_file
from user_models import tiny

from d2flops.families.checkpoints import read_checkpoint
from d2flops.families.registry import adopt


def load_weights(model, path):
    subject = adopt(model)
    subject.load(read_checkpoint(path, trusted=False))
    return subject.weights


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
    assert weights.trained and "4 of 4 keys matched" in weights.description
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


def test_checkpoints_that_do_not_fit(cli, tmp_path):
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
    torch.save({"model": model.state_dict(), "cfg": get_cfg()}, tmp_path / "a.pth")
    before = [value.clone() for value in model.state_dict().values()]
    assert load_weights(model, tmp_path / "a.pth").trained
    assert all(map(torch.equal, before, model.state_dict().values()))
    (tmp_path / "b.pkl").write_bytes(pickle.dumps({"conv1_w": np.ones((16, 3, 7, 7), np.float32)}))
    assert not load_weights(model, tmp_path / "b.pkl").trained
    assert model.backbone.bottom_up.stem.conv1.weight.eq(1).all()
