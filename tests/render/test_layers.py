"""The tables by operator and by layer."""

import csv
import io

import pytest
from helpers import CONFIGS, SUPPORT, TESTS, TINY, write_coco


def section(cli, name, *words):
    rows = csv.DictReader(io.StringIO(cli("analyze", *words, f"--by-{name}", "--format=csv").out))
    total, *others = rows
    return total, [row for row in others if row["section"] == name]


def test_operators(cli):
    words = (f"{SUPPORT / 'user_models.py'}:two_stage", "--shape=2x5")
    _, operators = section(cli, "operator", *words)
    assert {row["name"]: row["macs"] for row in operators} == {"linear": "360", "conv": "120"}
    assert "\nlinear     360  75.0%" in cli("analyze", *words, "--by-operator").out


@pytest.mark.parametrize("mode", ["capacity", "measured"])
@pytest.mark.parametrize("workers", [1, 2])
def test_output_shapes_are_the_first_images(cli, tmp_path, mode, workers):
    words = (TINY, "--data", write_coco(tmp_path), f"--mode={mode}", f"--workers={workers}")
    _, layers = section(cli, "layer", *words)
    assert [row["output_shapes"] for row in layers] == ["1x4x20x30", "1x4x20x30", "1x2x20x30"]
    assert "Output for 20x30" in cli("analyze", *words, "--by-layer").out


@pytest.mark.parametrize(
    "model",
    [
        "torchvision:vit_b_32",
        "torchvision:ssdlite320_mobilenet_v3_large",
        pytest.param(CONFIGS / "mask_rcnn_small.yaml", marks=pytest.mark.detectron2),
    ],
)
def test_the_layers_sum_to_the_model(cli, model):
    total, layers = section(cli, "layer", model, "--shape=224x224")
    for key in ("macs", "fvcore", "parameters"):
        assert sum(float(row[key]) for row in layers) == float(total[key])


@pytest.mark.detectron2
def test_a_head_has_a_shape_for_each_level(cli):
    _, layers = section(cli, "layer", CONFIGS / "mask_rcnn_small.yaml", "--shape=64x128")
    (logits,) = (row for row in layers if row["name"].endswith("objectness_logits"))
    assert logits["output_shapes"] == "1x3x16x32 1x3x8x16 1x3x4x8 1x3x2x4 1x3x1x2"


def test_an_older_report_has_layers_but_no_shapes(cli):
    text = cli("analyze", TESTS / "reports" / "schema_1.json", "--by-layer", "--by-operator").out
    assert "\nroi_heads.box_head.fc1 " in text and "\nconv " in text and "Output" not in text
