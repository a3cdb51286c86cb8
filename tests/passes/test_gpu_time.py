"""The time that `gpu=` estimates: against published timings, and in every command and format."""

import csv
import io
import json

import pytest
import torch
from counting_cases import Net
from helpers import TINY
from torch import nn

import d2flops
from d2flops import Model

HALF_AT_224 = {"precision": "fp16", "shape": (224, 224)}


def time_of(model, gpu="rtx4090", **settings):
    return d2flops.count(model, gpu=gpu, **settings).to_dict()["gpu_time"]


@pytest.mark.parametrize(
    ("model", "gpu", "settings", "published_ms"),
    [
        # From timm's results, where it is not among the models that were fitted.
        (Model("timm:resnet50", inputs=["1024x3xHxW"]), "rtx4090", HALF_AT_224, 237.959),
        pytest.param(
            "COCO-Detection/faster_rcnn_R_50_FPN_1x",
            "v100",
            {"shape": (800, 1152)},
            38,  # from detectron2's zoo
            marks=pytest.mark.detectron2,
        ),
    ],
)
def test_the_range_holds_a_published_time(model, gpu, settings, published_ms):
    time = time_of(model, gpu, **settings)
    assert time["low_ms"] < published_ms < time["high_ms"] < 3 * time["low_ms"]
    assert time["basis"] == "timings"


def planted():
    """Each module has another bound."""
    small = nn.Sequential(*(nn.ReLU() for _ in range(3000)))

    def forward(m, x):
        y = m.memory(m.arithmetic(x))
        return m.launches(y[0, :1, :1] + y.sum().item())

    memory = nn.Sequential(nn.GELU(), nn.GELU())
    model = Net(forward, arithmetic=nn.Linear(4096, 4096), memory=memory, launches=small)
    return Model(model, inputs=["1x2048x4096"])


def test_each_module_has_its_bound_and_the_modules_add_up():
    time = time_of(planted())
    modules = time["modules"]
    assert all(modules[name]["bound"] == name for name in ("arithmetic", "memory", "launches"))
    assert modules["arithmetic"]["ms"] >= 2 * 2048 * 4096**2 / 82.6e9  # the data sheet's peak
    assert modules["memory"]["ms"] >= 4 * 4 * 2048 * 4096 / 1008e6
    top = [row["ms"] for name, row in modules.items() if name and "." not in name]
    assert len(top) == 4 and sum(top) == pytest.approx(time["ms"])
    assert {change["kind"] for change in time["changes"]} >= {"fusion", "no_launches"}


def test_half_precision_gains_most_for_a_large_product():
    model = Model(nn.Sequential(nn.Linear(2048, 2048)), inputs=["1x65536x2048"])
    time = time_of(model, "a100")
    assert [change["kind"] for change in time["changes"]] == ["half_precision", "half_the_work"]
    assert time["changes"][1]["saved_ms"] == pytest.approx(time["ms"] / 2, rel=0.01)
    assert time_of(model, "a100", precision="fp16")["ms"] < time["ms"] / 4


@pytest.mark.parametrize(
    ("gpu", "words"),
    [("V100", "left out of this card's fit"), ("RTX 4090", "another"), ("H-100", "data sheet")],
)
def test_an_estimate_says_what_it_rests_on(gpu, words):
    text = str(d2flops.count(TINY, shape=(8, 8), gpu=gpu))
    assert all(word in text for word in ("≈", "eager PyTorch", "fp32 at batch size 1", "TensorRT"))
    assert words in text


def test_bad_names_and_precisions(cli):
    assert cli("analyze", TINY, "--gpu=rtx9090").is_refusal("rtx9090", "--gpu", "v100, t4")
    assert cli("analyze", TINY, "--gpu=t4", "--precision=bf16").is_refusal("--precision fp16")
    assert cli("unused", TINY, "--gpu=t4").status == 2
    assert time_of(TINY, "NVIDIA GeForce RTX 3090", shape=(8, 8))["gpu"] == "rtx3090"


def test_uncounted_work_makes_it_a_lower_bound():
    report = d2flops.analyze(Net(lambda _, x: torch.fft.fft(x)), torch.rand(8), gpu="t4")
    assert "≥ ≈" in str(report) and "ms or more" in str(report)


def test_a_model_that_launches_nothing():
    time = time_of(nn.Identity(), shape=(8, 8))
    assert (time["ms"], time["kernels"], time["changes"]) == (0, 0, [])


def test_every_format_and_a_saved_report(cli, tmp_path):
    words = ("analyze", TINY, "--shape=8x8", "--gpu=a100")
    saved = cli(*words, "--format=json").json
    (file := tmp_path / "saved.json").write_text(json.dumps(saved))
    assert cli("analyze", file, "--format=json").json == saved
    assert cli("analyze", file).out == cli(*words).out
    assert "Estimated time beside MACs" in cli("analyze", file, "--format=html").out
    assert r"\approx" in cli("analyze", file, "--format=latex").out
    total = next(csv.DictReader(io.StringIO(cli("analyze", file, "--format=csv").out)))
    for key in ("ms", "low_ms", "high_ms", "kernels", "bytes_moved"):
        assert float(total[f"gpu_time_{key}"]) == saved["gpu_time"][key]
    assert cli("analyze", TINY, "--shape=8x8", "--format=json").json["gpu_time"] is None


def test_comparisons_sweeps_and_tables_mark_it(cli, tmp_path):
    compared = d2flops.compare([TINY, TINY], shape=(8, 8), gpu="t4")
    assert compared.to_dict()["differences"][0]["gpu_time_ms"]["absolute"] == 0
    assert "≈" in str(compared) and "Range" in str(compared)
    assert "Estimated time (ms)" in cli("analyze", TINY, "--gpu=t4", "--sweep=shape=8x8,9x9").out
    rows = [{"model": TINY, "label": "A"}, {"model": TINY, "label": "B", "gpu": "h100"}]
    table = {"shape": "8x8", "columns": ["gpu_time", "kernels"], "rows": rows}
    (file := tmp_path / "table.yaml").write_text(json.dumps(table))
    assert cli("table", file).is_refusal("row 1", "gpu")
    text = cli("table", file, "--gpu=t4").out
    assert "A: the time is an estimate for eager PyTorch on the T4 (-" in text and "H100" in text


def test_fit_takes_the_cards_memory_and_times_a_step(cli):
    model = Model(nn.Sequential(nn.Linear(50, 60, False)), inputs=["1x50"])
    named = d2flops.fit(model, gpu="rtx3090", batch_size=2, optimizer="sgd").to_dict()
    by_size = d2flops.fit(model, gpu_memory="24GiB", batch_size=2, optimizer="sgd").to_dict()
    step = named["gpu_time"]
    assert by_size["gpu_time"] is None and "eager PyTorch" in named["method"].pop("time")
    assert named | {"gpu_time": None} == by_size
    passes = time_of(model, "rtx3090", training=True, batch_size=2)
    assert step["bytes_moved"] == passes["bytes_moved"] + 11 * 4 * 3000  # and SGD's update
    assert d2flops.fit(model, gpu="a100", gpu_memory="80GiB").to_dict()["gpu_memory"] == 80 << 30
    assert "a training step" in cli("fit", TINY, "--gpu=t4", "--shape=8x8").out
