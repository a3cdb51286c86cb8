"""`count`, `compare` and `Model`: the commands' work, from Python."""

import json
import random
import statistics
from functools import partial

import pytest
import torch
from helpers import (
    CONFIGS,
    SIZES,
    SUPPORT,
    TINY,
    small_torchvision_mask_rcnn,
    tiny_macs,
    write_coco,
)
from torch import nn
from user_models import filtering, tiny

import d2flops
from d2flops import Model

MODELS = SUPPORT / "user_models.py"
MEAN = statistics.mean(tiny_macs(*size) for size in SIZES)


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "data")


def test_settings_equal_their_flags(cli, coco, tmp_path):
    torch.save(tiny(width=8).state_dict(), weights := tmp_path / "w.pth")
    model = Model(TINY, weights=weights, overrides={"width": 8})
    report = d2flops.count(model, coco, num_inputs=2, shape=(6, 7), seed=3, training=True)
    flags = ("--set=width=8", "-n2", "--shape=6x7", "--seed=3", "--training", "--format=json")
    assert (
        report.to_dict() == cli("analyze", TINY, "--data", coco, "--weights", weights, *flags).json
    )
    assert report.total("forward_macs").mean == 2 * tiny_macs(6, 7)


def test_each_model_of_a_comparison_has_its_own_settings(coco):
    wide = Model(TINY, label="Wide", overrides={"width": 8})
    table = d2flops.compare([TINY, wide], coco)
    assert [report.macs.mean for report in table.reports] == pytest.approx([MEAN, 2 * MEAN])
    assert table.to_dict()["differences"][0]["model"] == "Wide"
    assert table.reports[1].to_dict()["method"]["source"] == TINY
    assert "B: Wide" in str(table) and "<td>B - A" in table._repr_html_()


def test_a_comparison_equals_the_commands(cli, coco):
    names = [TINY, f"{MODELS}:filtering"]
    table, words = d2flops.compare(names, coco), ("compare", *names, "--data", coco)
    assert table.to_dict() == cli(*words, "--format=json").json
    assert str(table) == cli(*words).out


def test_finished_reports_stand_for_models(coco, tmp_path):
    report = d2flops.count(TINY, coco)
    (saved := tmp_path / "saved.json").write_text(json.dumps(report.to_dict()))
    assert d2flops.count(saved).to_dict() == report.to_dict()
    table = d2flops.compare([report, Model(saved, label="Saved"), tiny()], coco)
    assert [d["macs"]["absolute"] for d in table.to_dict()["differences"]] == [0, 0]
    saved.write_text(json.dumps(table.to_dict()))
    assert d2flops.compare([saved]).to_dict() == table.to_dict()
    with pytest.raises(d2flops.Error, match="d2flops.compare"):
        d2flops.count(saved)


def test_a_module_and_the_process_are_left_as_found(coco, request):
    def state():
        attributes = [set(vars(module)) for module in model.modules()]
        generators = random.getstate(), torch.get_rng_state().tolist()
        return attributes, model.training, model.transform.fixed_size, generators

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # capacity mode uses one
    model = small_torchvision_mask_rcnn()
    before = state()
    report = d2flops.count(model, coco, shape=(32, 64))
    d2flops.diagnose_parameters(model, coco, shape=(64, 64), num_inputs=1)
    assert report.to_dict()["input_sizes"] == {"32x64": 5}
    assert state() == before and torch.get_num_threads() == 2


def test_a_module_is_copied_to_another_device(coco):
    report = d2flops.count(model := tiny(), coco, device="meta")
    assert report.macs.mean == pytest.approx(MEAN)
    assert "on meta" in report.to_dict()["method"]["run"] and model[0].weight.is_cpu


def test_a_wrapped_module_keeps_its_family(coco):
    model = small_torchvision_mask_rcnn()
    plain, wrapped = (d2flops.count(m, coco, num_inputs=1) for m in (model, nn.DataParallel(model)))
    assert wrapped.to_dict()["parts"] == plain.to_dict()["parts"] and plain.to_dict()["boxes"]
    assert list(wrapped.to_dict()["boxes"]) == [f"module.{n}" for n in plain.to_dict()["boxes"]]


def test_a_model_that_resizes_past_the_shape_is_reported():
    model = nn.Sequential(nn.Upsample((8, 8)), tiny())
    assert "given 20x30, but made that 8x8" in str(d2flops.count(model, shape=(20, 30)))


def test_a_setup_function_runs_once():
    runs = []
    model = Model(TINY, setup=[lambda: runs.append(1)])
    d2flops.compare([model, model], shape=(4, 4))
    d2flops.count(model, shape=(4, 4))
    assert runs == [1]


@pytest.mark.detectron2
@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("mask_rcnn_small.yaml", {"MODEL.RPN.POST_NMS_TOPK_TEST": 7, "MODEL.MASK_ON": False}),
        ("mask_rcnn_small.py", {"model.proposal_generator.post_nms_topk": (7, 7)}),
    ],
)
def test_overrides_are_python_values(config, overrides):
    report = d2flops.count(Model(CONFIGS / config, overrides=overrides), shape=(64, 64))
    assert report.to_dict()["boxes"]["roi_heads.box_head"]["max"] == 7


def test_ctrl_c_is_raised_with_what_was_finished(coco):
    model = Model(f"{MODELS}:interrupted", overrides={"height": 16})
    with pytest.raises(KeyboardInterrupt) as stop:
        d2flops.count(model, coco, mode="measured")
    assert stop.value.report.num_samples == 2 and "PARTIAL" in str(stop.value.report)


def test_a_models_exception_is_the_cause(coco):
    with pytest.raises(d2flops.Error, match=r"3\.jpg.*ZeroDivisionError") as failure:
        d2flops.count(Model(f"{MODELS}:failing", overrides={"height": 16}), coco)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: d2flops.count(TINY, "missing.json"), "`data=`"),
        (lambda: d2flops.count(TINY, [torch.ones(1)]), "analyze_dataset"),
        (lambda: d2flops.count(TINY, shape="8x8"), "(height, width)"),
        (lambda: d2flops.count(TINY, shape=(8, 0)), "(height, width)"),
        (lambda: d2flops.count(TINY, shape=(90_000, 90_000)), "limit"),
        (lambda: d2flops.count(TINY, num_inputs=0), "1 or more"),
        (lambda: d2flops.count(TINY, mode="fast"), "'measured' or 'capacity'"),
        (lambda: d2flops.count(TINY, seed=-1), "`seed=`"),
        (lambda: d2flops.count(TINY, workers=0), "`workers=`"),
        (lambda: d2flops.count(TINY, device="abacus"), '`device="cpu"`'),
        (lambda: d2flops.count(tiny), "not function"),
        (lambda: d2flops.count(Model(TINY, pretrained=True)), "`weights=`"),
        (lambda: d2flops.count(Model(TINY, overrides={"widht": 3})), "widht"),
        (lambda: d2flops.count(Model(tiny(), weights="w.pth")), "that you built"),
        (lambda: Model(TINY, overrides=["width=3"]), "dict"),
        (lambda: d2flops.compare([TINY]), "two or more"),
        (lambda: d2flops.compare(TINY, TINY), "in a list"),
        (lambda: d2flops.count(TINY, training="false"), "True or False"),
        (lambda: d2flops.compare(tiny()), "two or more"),
        (lambda: d2flops.diagnose_parameters(tiny(), [()], shape=(8, 8)), "Leave them out"),
    ],
)
def test_messages_speak_python(call, named):
    with pytest.raises(d2flops.Error) as failure:
        call()
    assert named in str(failure.value) and "--" not in str(failure.value)


def test_the_command_names_the_same_settings_as_flags(cli):
    assert cli("analyze", TINY, "--device=abacus").is_refusal("Try --device cpu.")
    assert cli("analyze", TINY, "--pretrained").is_refusal("for --pretrained. Use --weights.")


def test_a_diagnosis_by_name_equals_the_commands(cli, coco):
    name = f"{MODELS}:dead_branch"
    expected = cli("unused", name, "--data", coco, "-n2", "--format=json").json
    assert d2flops.diagnose_parameters(name, coco, num_inputs=2).to_dict() == expected
    diagnosis = d2flops.diagnose_parameters(Model(name), data=coco)
    assert diagnosis.breaks_ddp == ["dead.weight", "dead.bias"]
    assert diagnosis._repr_html_().startswith("<pre>DDP will fail")


def test_a_diagnosis_by_name_takes_batches_too():
    diagnosis = d2flops.diagnose_parameters(f"{MODELS}:dead_branch", [torch.rand(1, 3, 4, 4)])
    assert diagnosis.breaks_ddp == ["dead.weight", "dead.bias"]


def test_unknown_weights_get_the_same_warning_everywhere(cli):
    words = ("analyze", f"{MODELS}:filtering", "--shape=8x8", "--mode=measured", "--format=json")
    notes = d2flops.analyze(filtering(), torch.ones(1, 3, 8, 8)).to_dict()["notes"]
    assert notes == cli(*words).json["notes"] and "depends on the weights" in notes[0]
