"""When a batch does not fit, `fit` counts what would."""

import shlex

import pytest
import torch
from counting_cases import Net
from helpers import CONFIGS, SUPPORT
from torch import nn
from yolo_models import write_model

import d2flops

MIB = 2**20


def remedies_of(model, **settings):
    remedies = d2flops.fit(model, **settings).to_dict()["remedies"]
    return {one["change"].partition("  #")[0]: one for one in remedies}


def one_layer():
    return nn.Conv2d(3, 256, 1, bias=False)


def test_each_change_has_the_peak_that_arithmetic_gives():
    """An image of 512x512 takes 3 MiB, and the layer's output 256, as does its gradient."""
    found = remedies_of(one_layer(), gpu_memory="6GiB", batch_size=12, shape=(512, 512))
    an_image = 3 + 2 * 256 + (3 + 256)
    expected = {
        "--precision fp16": 12 * an_image / 2,
        "--batch-size 6": 6 * an_image,
        "--shape 384x384": 12 * an_image * 0.75**2,
    }
    assert {key: one["peak"] / MIB for key, one in found.items()} == pytest.approx(
        expected, rel=0.01
    )
    assert all(one["fits"] for one in found.values())
    assert found["--batch-size 6"]["change"].endswith("accumulate gradients over 2 steps")


def test_accumulation_keeps_the_whole_batch():
    found = remedies_of(one_layer(), gpu_memory="6GiB", batch_size=13, shape=(512, 512))
    assert found["--batch-size 1"]["change"].endswith("accumulate gradients over 13 steps")


def test_a_batch_that_fits_needs_none():
    assert remedies_of(one_layer(), gpu_memory="6GiB", batch_size=2, shape=(512, 512)) == {}


def test_a_change_that_is_not_enough_says_so():
    settings = {"batch_size": 100, "shape": (512, 512), "precision": "bf16"}
    found = remedies_of(one_layer(), gpu_memory="2GiB", **settings)
    assert not found["--shape 256x256"]["fits"] and "--precision fp16" not in found


def test_a_model_that_takes_one_size_is_offered_no_other():
    model = nn.Sequential(one_layer(), nn.Linear(512, 1))
    found = remedies_of(model, gpu_memory="4GiB", batch_size=8, shape=(512, 512))
    assert [change.split()[0] for change in found] == ["--precision", "--batch-size"]


def test_a_loss_that_cudas_autocast_refuses_rules_half_precision_out():
    def forward(m, x):
        scores = m.conv(x).sigmoid()
        return nn.functional.binary_cross_entropy(scores, torch.ones_like(scores))

    model, settings = Net(forward, conv=one_layer()), {"batch_size": 8, "shape": (64, 64)}
    found = remedies_of(model, gpu_memory="600MiB", **settings)
    assert [change.split()[0] for change in found] == ["--batch-size", "--shape"]
    with pytest.raises(d2flops.Error, match="binary_cross_entropy_with_logits"):
        d2flops.fit(model, gpu_memory="4GiB", precision="fp16", **settings)


@pytest.mark.parametrize("family", ["yolo", pytest.param("yacs", marks=pytest.mark.detectron2)])
@pytest.mark.slow
def test_a_change_that_is_typed_gives_its_figure(family, cli, tmp_path):
    model = {
        "yolo": (write_model(tmp_path, "segment"), "--set=amp=False", "--set=imgsz=192"),
        "yacs": (CONFIGS / "retinanet_small.yaml", "--shape=256x256"),
    }[family]
    ask = ("fit", *model, "--batch-size=4", "--format=json")
    whole = cli(*ask, "--gpu-memory=1MiB").json
    ask += (f"--gpu-memory={(512 * MIB + whole['peak']) // MIB}MiB",)
    remedies = cli(*ask).json["remedies"]
    flags = [shlex.split(remedy["change"], comments=True) for remedy in remedies]
    assert [one[0] for one in flags] == ["--precision", "--batch-size", "--shape", "--set"]
    for typed, remedy in zip(flags, remedies, strict=True):
        again = cli(*ask, *typed).json
        assert (again["peak"], again["fits"]) == (remedy["peak"], remedy["fits"])


def test_every_format_shows_them(cli):
    ask = ("fit", f"{SUPPORT / 'user_models.py'}:tiny", "--shape=2000x2000", "--gpu-memory=2GiB")
    for format in ("text", "markdown", "latex", "html"):
        assert "precision fp16" in cli(*ask, "--batch-size=16", "--format", format).out
