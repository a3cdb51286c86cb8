"""`tools/analyze_model.py`."""

import ast
import re

import pytest
import torch
from helpers import CONFIGS, detectron2_model, edit_json, python, torch_macs, write_coco

pytestmark = pytest.mark.detectron2

YACS, LAZY = CONFIGS / "mask_rcnn_small.yaml", CONFIGS / "mask_rcnn_small.py"
ALL_TASKS = ("--tasks", "flop", "activation", "parameter", "structure")


def listed(text, heading):
    return dict(ast.literal_eval(text.partition(heading + "\n")[2].splitlines()[0]))


def test_the_script_on_a_zoo_config_over_a_dataset_on_disk(tmp_path):
    from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

    from d2flops.families.detectron2.zoo import zoo_folder

    (tmp_path / "coco" / "annotations").mkdir(parents=True)
    write_coco(tmp_path / "coco" / "val2017", [(32, 48)]).rename(
        tmp_path / "coco/annotations/instances_val2017.json"
    )
    objects = [category for category in COCO_CATEGORIES if category["isthing"]]
    edit_json(
        tmp_path / "coco/annotations/instances_val2017.json",
        lambda content: content.update(categories=objects),
    )
    done = python(
        CONFIGS.parent / "tools" / "analyze_model.py",
        "--config-file",
        zoo_folder() / "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
        *ALL_TASKS,
        "-n",
        "1",
        "--num-gpus",
        "1",
        "MODEL.WEIGHTS",
        "",
        "INPUT.MIN_SIZE_TEST",
        "320",
        env={"DETECTRON2_DATASETS": str(tmp_path)},
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    for line in (
        "Total GFlops: 35.2±0.0",
        "Total (Million) Activations: 43.01412±0.0",
        "Parameter Count:",
        "Model Structure:",
    ):
        assert line in done.stdout


@pytest.mark.parametrize(
    ("config", "override"),
    [
        (YACS, ["MODEL.RPN.POST_NMS_TOPK_TEST", "7"]),
        (LAZY, ["model.proposal_generator.post_nms_topk=[7,7]"]),
    ],
)
def test_means_and_notes(tool, config, override):
    done = tool("--config-file", config, "-n", 2, *ALL_TASKS, *override)
    activations = listed(done.out, "(Million) Activations for Each Type of Operators:")
    assert activations["linear"] == pytest.approx(7 * (128 + 128 + 4 + 12) / 1e6)
    assert sum(activations.values()) == pytest.approx(
        float(re.search(r"Activations: (.*)±", done.out)[1])
    )
    assert "random weights" in done.out and "GFlops at capacity" in done.out
    assert done.out == tool("--config-file", config, "-n", 2, *ALL_TASKS, *override).out


def test_ctrl_c_before_the_count_at_capacity_keeps_the_measured_one(tool, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("d2flops.passes.pipeline.run_optional_pass", interrupted)
    done = tool("--config-file", YACS, "--tasks", "flop", "-n", 1, "--no-estimate")
    assert done.status == 130 and "Total GFlops" in done.out and "at capacity," not in done.out


def test_heads_without_boxes_are_mentioned(tool, tmp_path):
    torch.save({"model": detectron2_model(YACS.name).state_dict()}, path := tmp_path / "w.pth")
    done = tool(
        "--config-file",
        YACS,
        "--tasks",
        "flop",
        "-n",
        1,
        "MODEL.WEIGHTS",
        path,
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
        1,
    )
    assert "mask_head received no boxes" in done.out and "random" not in done.out


def test_a_lazy_configs_own_loader(tool, tmp_path):
    (config := tmp_path / "own.py").write_text(
        f"""
import torch
from detectron2.config import LazyCall, LazyConfig

model = LazyConfig.load({str(CONFIGS / "retinanet_small.py")!r}, "model")
dataloader = dict(test=LazyCall(lambda: [[dict(image=torch.zeros(3, 64, 64))]] * 3)())
""",
        "utf-8-sig",
    )
    expected = torch_macs(
        detectron2_model("retinanet_small.py"), [{"image": torch.zeros(3, 64, 64)}]
    )
    done = tool("--config-file", config, "--tasks", "flop")
    assert listed(done.out, "Average GFlops for each type of operators:")["conv"] == expected / 1e9


def test_parameters_need_neither_data_nor_weights(tool):
    done = tool(
        "--config-file",
        YACS,
        "--tasks",
        "parameter",
        "DATASETS.TEST",
        "('missing',)",
        "MODEL.WEIGHTS",
        "missing.pth",
    )
    assert done.status == 0 and "Parameter Count:" in done.out


def test_flags_may_be_abbreviated_as_in_detectron2s_tool(tool):
    whole = tool("--config-file", YACS, "--tasks", "flop", "--num-inputs", "2")
    assert whole.status == 0 and tool("--c", YACS, "--t", "flop", "--num-i=2") == whole
    assert tool("--config", YACS, "--tasks", "flop", "--num", "2").status == 2  # it fits three


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["missing.yaml"], "missing.yaml"),
        ([YACS, "MODEL.WEIGHT", "a"], "MODEL.WEIGHTS"),
        ([YACS, "MODEL.RESNETS.DEPTH", "deep"], "DEPTH"),
        ([YACS, "MODEL.WEIGHTS"], "no value"),
        ([YACS, "MODEL.WEIGHTS", "missing.pth"], "missing.pth"),
        ([YACS, "DATASETS.TEST", "('coco_2017_vall',)"], "coco_2017_val"),
        ([YACS, "DATASETS.TEST", "('coco_2017_val',)"], "DETECTRON2_DATASETS"),
        ([YACS, "DATASETS.TEST", "()"], "no test dataset"),
        ([LAZY, "model.roi_heads.num_clases=3"], "model.roi_heads.num_classes"),
        ([LAZY, "modle.roi_heads.num_classes=3"], "'model'"),
        ([LAZY, "train.init_checkpoint=some folder/missing.pth"], "some folder/missing.pth"),
        ([YACS, "-n", "0"], "at least 1"),
    ],
)
def test_bad_input(tool, words, named):
    assert tool("--tasks", "flop", "--config-file", *words).is_refusal(named)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", ""),
        ("a.yaml", "MODEL: [1"),
        ("a.yaml", "_BASE_: gone.yaml"),
        ("a.py", "model = ("),
        ("a.py", "x = 1"),
    ],
)
def test_a_broken_config(tool, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert tool("--tasks", "parameter", "--config-file", tmp_path / name).is_refusal(
        ".yaml" if "yaml" in name else name
    )
