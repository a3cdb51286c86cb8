"""`d2flops analyze` and `d2flops compare`: options, modes and exit statuses."""

import csv
import json
import random
import statistics

import numpy as np
import pytest
import torch
from helpers import SIZES, SUPPORT, TINY, python, tiny_macs, torchrun, write_coco
from PIL import Image
from user_models import filtering, tiny

MODELS = SUPPORT / "user_models.py"


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "data")


def test_help_imports_no_torch():
    for words in (["--help"], ["analyze", "--help"]):
        done = python("-X", "importtime", "-m", "d2flops", *words)
        assert done.returncode == 0 and "torchvision:NAME" in done.stdout
        assert " torch" not in done.stderr


def test_the_mode_follows_weights_and_pixels(cli, coco, tmp_path):
    torch.save(tiny().state_dict(), weights := tmp_path / "w.pth")
    sizes_only = write_coco(tmp_path / "sizes", with_files=False)
    for words, mode, reason in [
        (["--data", coco, "--weights", weights], "measured", "trained weights and real images"),
        (["--data", coco], "capacity", "no trained weights"),
        (["--data", sizes_only, "--weights", weights], "capacity", "no real images"),
        (["--data", coco, "--mode=measured"], "measured", "as asked"),
    ]:
        result = cli("analyze", TINY, "--format=json", *words).json
        assert result["mode"] == mode and reason in result["method"]["mode"]
        assert result["macs"]["mean"] == pytest.approx(
            statistics.mean(tiny_macs(*s) for s in SIZES)
        )


def test_shape_count_and_overrides(cli, coco):
    result = cli(
        "analyze",
        TINY,
        "--data",
        coco,
        "-n2",
        "--shape=6x7",
        "--set=width=8",
        "--mode=measured",
        "--format=json",
    ).json
    assert (result["num_samples"], result["input_sizes"]) == (2, {"6x7": 2})
    assert result["macs"]["max"] == 2 * tiny_macs(6, 7)


@pytest.mark.parametrize("mode", ["measured", "capacity"])
@pytest.mark.parametrize("seed", [0, 7])
def test_each_image_is_seeded_by_the_seed_and_its_position(cli, tmp_path, mode, seed):
    words = ("--data", write_coco(tmp_path, [(1000, 1)] * 3), f"--mode={mode}", f"--seed={seed}")
    result = cli("analyze", f"{MODELS}:random_rows", *words, "--format=json").json
    rows = [random.Random(seed + position).randint(1, 1000) for position in range(3)]
    assert [point["macs"] for point in result["distribution"]] == sorted(3 * k for k in rows)
    assert result["method"]["run"].endswith(f"seed {seed}")


@pytest.mark.parametrize(
    ("depth", "modules"),
    [
        (0, []),
        (1, ["backbone", "head"]),
        (2, ["backbone", "head", "head.0", "head.1"]),
        (9, ["backbone", "head", "head.0", "head.1", "head.1.1"]),
    ],
)
def test_depth(cli, depth, modules):
    done = cli("analyze", f"{MODELS}:two_stage", "--shape=4x4", f"--depth={depth}", "--format=csv")
    rows = csv.DictReader(done.out.splitlines())
    assert [row["name"] for row in rows if row["section"] == "module"] == modules


def test_the_default_data_is_named(cli):
    assert "built-in synthetic scenes" in cli("analyze", TINY, "-n1").out


def test_training(cli):
    result = cli("analyze", TINY, "--shape=4x4", "--training", "--format=json").json
    assert (result["forward_macs"]["mean"], result["backward_macs"]["mean"]) == (
        16 * 116,
        16 * (108 + 2 * 8),
    )


def test_the_whole_dataset_estimate(cli, tmp_path):
    bright = [3, 9, 4, 0, 0, 0]
    for number, count in enumerate(bright):
        pixels = np.zeros((4 + number, 10, 3), np.uint8)
        pixels[0, :count] = 255
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    torch.save(filtering().state_dict(), weights := tmp_path / "w.pth")
    words = (
        "analyze",
        f"{MODELS}:filtering",
        "--data",
        tmp_path,
        "--weights",
        weights,
        "--format=json",
    )
    estimate = cli(*words, "-n3").json["estimate"]
    sampled = [24 * count for count in bright[:3]]
    mean = 12 * 10 * 6.5 + statistics.mean(sampled)
    margin = 4.302653 * statistics.stdev(sampled) / 3**0.5 * (1 - 3 / 6) ** 0.5  # t with 2 degrees
    assert (estimate["num_images"], estimate["fixed_mean"]) == (6, 780)
    assert (estimate["mean"], estimate["high"]) == pytest.approx((mean, mean + margin))
    assert cli(*words, "-n3", "--no-estimate").json["estimate"] is None
    assert cli(*words, "-n1").json["estimate"]["high"] is None
    assert cli(*words, "-n", "all").json["estimate"] is None


def test_samples_without_detections_do_not_make_the_estimate_exact(cli, tmp_path):
    for number, shade in enumerate([0, 0, 255]):
        Image.new("RGB", (4, 4), (shade,) * 3).save(tmp_path / f"{number}.png")
    done = cli("analyze", f"{MODELS}:filtering", "--data", tmp_path, "-n2", "--mode=measured")
    assert "192 MACs over all 3 images (no interval" in done.out


def test_a_dearer_path_on_other_images_does_not_leave_the_estimate_exact(cli, tmp_path):
    for number, side in enumerate([4, 4, 9]):
        Image.new("RGB", (side, side)).save(tmp_path / f"{number}.png")
    done = cli("analyze", f"{MODELS}:refining", "--data", tmp_path, "-n2", "--mode=measured")
    assert "over all 3 images (no interval" in done.out


def test_libraries_are_quiet_unless_verbose(cli):
    words = ("analyze", f"{MODELS}:noisy", "--shape=4x4", "--format=json")
    assert cli(*words).err == ""
    loud = cli(*words, "--verbose")
    assert loud.json and "printed by a library" in loud.err and "written by C++" in loud.err


def test_ctrl_c_reports_what_was_finished(cli, coco):
    done = cli(
        "analyze",
        f"{MODELS}:interrupted",
        "--set=height=16",
        "--data",
        coco,
        "--mode=measured",
        "--format=json",
    )
    result = json.loads(done.out)
    assert (done.status, result["partial"], result["num_samples"]) == (130, True, 2)
    assert result["macs"]["mean"] == (tiny_macs(*SIZES[0]) + tiny_macs(*SIZES[1])) / 2
    assert "Partial" in done.err


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["missing.yaml"], "missing.yaml"),
        (["torchvision:resnet19"], "resnet18"),
        (["timm:resnet19x"], "Did you mean"),
        (["hf:./no/such/folder"], "no folder"),
        (["missing.py:build"], "missing.py"),
        (["no_such_package.models:build"], "no_such_package"),
        ([f"{MODELS}:tinny"], "'tiny'"),
        ([TINY, "--set", "widht=3"], "widht"),
        (["torchvision:ssdlite320_mobilenet_v3_large", "--set", "num_clases=3"], "num_classes"),
        ([TINY, "--set", "width"], "KEY=VALUE"),
        ([TINY, "-n", "0"], "at least 1"),
        ([TINY, "--shape", "800"], "HEIGHTxWIDTH"),
        ([TINY, "--shape", "90000x90000"], "limit"),
        ([TINY, "--data", "missing.json"], "missing.json"),
        ([TINY, "--weights", "missing.pth"], "missing.pth"),
        ([TINY, "--device", "abacus"], "abacus"),
        ([TINY, "--output", "no/such/folder/a.json"], "no folder"),
        ([TINY, "--output", "a.xyz"], "--format"),
        ([TINY, "--num-machines", "2"], "--dist-url"),
        ([f"{MODELS}:failing", "--set=height=4", "--shape=4x4"], "ZeroDivisionError at"),
    ],
)
def test_bad_input(cli, words, named):
    assert cli("analyze", *words).is_refusal(named)


def test_a_failure_leaves_the_output_file_alone(cli, tmp_path):
    (output := tmp_path / "report.json").write_text("earlier")
    assert (
        cli("analyze", f"{MODELS}:failing", "--set=height=4", "--shape=4x4", "-o", output).status
        == 2
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_input_is_never_overwritten(cli, coco):
    assert cli("analyze", TINY, "--data", coco, "-o", coco).is_refusal("also an input")


def test_compare_models_and_saved_reports(cli, coco, tmp_path):
    saved = tmp_path / "wide.json"
    assert cli("analyze", TINY, "--set=width=8", "--data", coco, "--output", saved).out == ""
    alike = cli("compare", TINY, saved, "--data", coco, "--format=json").json
    assert alike["differences"][0]["macs"]["relative"] == 1 and alike["warnings"] == []
    unlike = cli("compare", TINY, saved, "--data", coco, "-n2", "--mode=measured")
    assert "not the same mode" in unlike.err and "not the same number of samples" in unlike.out
    assert cli("analyze", saved, "--training").is_refusal("saved report")
    assert cli("compare", TINY).is_refusal("two or more")
    assert cli("compare", saved, coco).is_refusal("not a d2flops cost report")


def test_a_failure_names_its_image_before_and_after_workers_start(cli, tmp_path):
    sizes = [(height, 5) for height in range(1, 61)]
    words = ("--data", write_coco(tmp_path, sizes, with_files=False), "--format=json")
    words += ("--workers=2",)
    result = cli("analyze", TINY, *words).json
    assert (result["num_samples"], result["macs"]["mean"]) == (60, tiny_macs(30.5, 5))
    for height in (1, 59):
        failing = cli("analyze", f"{MODELS}:failing", f"--set=height={height}", *words)
        assert failing.is_refusal(f"{height}.jpg", "ZeroDivisionError")


@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_two_processes_give_the_figures_of_one(cli, coco, mode):
    words = (
        "analyze",
        f"{MODELS}:filtering",
        "--data",
        coco,
        "-n3",
        "--mode",
        mode,
        "--format=json",
    )
    if mode == "measured":
        done = torchrun("-m", "d2flops", *words)
    else:
        done = python("-m", "d2flops", *words, "--num-gpus=2")
    alone, together = cli(*words).json, json.loads(done.stdout)
    assert together | {"versions": None} == alone | {"versions": None}


@pytest.mark.parametrize(
    ("model", "message"), [("failing", "ZeroDivisionError"), ("dying", "has died")]
)
def test_a_failed_rank_leaves_no_one_hanging(coco, model, message):
    words = ("analyze", f"{MODELS}:{model}", "--set=height=32", "--data", coco, "--mode=measured")
    done = python("-m", "d2flops", *words, "--num-gpus=2")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_linked_file_is_imported_under_the_links_name(cli, tmp_path):
    """Its project would import it by that name too, and register its classes a second time."""
    (tmp_path / "second_draft.py").write_text(
        "import torch\nassert __name__ == 'linked_net'\n"
        "def net(): return torch.nn.Conv2d(3, 1, 1)\n"
    )
    (tmp_path / "linked_net.py").symlink_to(tmp_path / "second_draft.py")
    done = cli("analyze", f"{tmp_path / 'linked_net.py'}:net", "--shape=2x2", "--format=json")
    assert done.json["macs"]["mean"] == 3 * 2 * 2
