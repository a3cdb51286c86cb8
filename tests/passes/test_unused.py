"""`diagnose_parameters` and `d2flops unused`."""

import json
from types import SimpleNamespace

import pytest
import torch
import unused_cases
from counting_cases import Net
from helpers import (
    CONFIGS,
    SUPPORT,
    TINY,
    edit_json,
    small_torchvision_mask_rcnn,
    torchrun,
    write_coco,
)
from torch import nn
from unused_cases import BATCHES, CASES, build

import d2flops
from d2flops import diagnose_parameters

FROZEN = {"frozen.weight": "frozen", "frozen.bias": "frozen"}
B = ["b.weight", "b.bias"]


@pytest.fixture(scope="module")
def real_ddp(tmp_path_factory):
    result = tmp_path_factory.mktemp("ddp") / "result.json"
    done = torchrun(SUPPORT / "unused_cases.py", result)
    assert result.exists(), done.stderr
    return json.loads(result.read_text())


@pytest.mark.parametrize("forward", CASES, ids=lambda forward: forward.__name__)
def test_reasons_and_verdicts_agree_with_real_ddp(forward, real_ddp):
    reason, fails = CASES[forward]
    diagnosis = diagnose_parameters(build(forward), BATCHES)
    assert diagnosis.reasons == FROZEN | (dict.fromkeys(B, reason) if reason else {})
    assert diagnosis.breaks_ddp == B * fails
    indices = real_ddp[forward.__name__]
    assert (indices is not None) == fails
    named = list(diagnosis.names_at(indices or []).values())
    if forward is unused_cases.checkpointed_twice:  # DDP stops at the first
        assert named[0] in diagnosis.breaks_ddp
    else:
        assert named == diagnosis.breaks_ddp


def test_ignored_parameters_are_numbered_as_ddp_does(real_ddp):
    diagnosis = diagnose_parameters(unused_cases.with_ignored_parameters(), BATCHES)
    named = list(diagnosis.names_at(real_ddp["ignoring"]).values())
    assert named == diagnosis.breaks_ddp == ["last.weight", "last.bias"]


def test_training_goes_on_bit_for_bit(real_ddp):
    assert real_ddp["identical"]


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (unused_cases.detached, ["by `detach`", "unused_cases.py:", "m.b(x).detach()"]),
        (unused_cases.under_no_grad, ["with torch.no_grad():", "teacher = m.b(x)"]),
        (unused_cases.compared, ["comparison", "m.b(x) > 0"]),
        (unused_cases.dropped, ["output was dropped"]),
        (unused_cases.checkpoint_without_gradient, ["reentrant checkpoint"]),
        (unused_cases.sometimes, ["on batch 1,"]),
    ],
)
def test_the_cause_is_named_under_the_module(forward, words):
    text = str(diagnose_parameters(build(forward), BATCHES))
    assert all(word in text for word in [*words, "(2 parameters, breaks DDP): b\n", "Fix:"]), text


@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (lambda term: SimpleNamespace(loss=term), None),
        (lambda term: (term, torch.ones(3)), None),
        (lambda term: {"loss_x": term, "accuracy": torch.tensor(0.5), "name": "a"}, None),
        (lambda term: term.expand(3), lambda output: output.mean()),
    ],
)
def test_forms_of_loss(wrap, loss):
    model = build(lambda m, x: wrap(m.a(x).sum()))
    assert diagnose_parameters(model, BATCHES, loss=loss).breaks_ddp == B


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.a(x), "no loss"),
        (lambda m, x: None, "no loss"),
        (lambda m, x: {"loss_box": m.a(x).sum() / 0}, "not finite.*loss_box"),
        (lambda m, x: m.a(x).sum().detach(), "no graph"),
    ],
)
def test_a_bad_loss(forward, message):
    with pytest.raises(d2flops.Error, match=message):
        diagnose_parameters(build(forward), BATCHES)


def test_sparse_gradients_and_parameters_held_elsewhere():
    model = Net(
        lambda m, x: m.table(x).sum() + m.held[0].sum(),
        table=nn.Embedding(4, 2, sparse=True),
        w=nn.Parameter(torch.ones(2)),
    )
    model.held = [model.w]
    assert diagnose_parameters(model, [torch.tensor([1])]).reasons == {}
    assert model.w.grad is None


def test_find_unused_parameters_lists_frozen_ones_too():
    model = build(unused_cases.not_called)
    assert d2flops.find_unused_parameters(model, BATCHES[0]) == [*FROZEN, *B]
    with pytest.raises(d2flops.Error, match="training mode"):
        d2flops.find_unused_parameters(model.eval(), BATCHES[0])


def test_a_torchvision_detector():
    target = {
        "boxes": torch.tensor([[4.0, 4, 40, 50]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64).byte(),
    }
    assert (
        diagnose_parameters(
            small_torchvision_mask_rcnn(), [([torch.rand(3, 64, 64)], [target])]
        ).reasons
        == {}
    )


def test_batch_norm_on_one_position(cli):
    assert cli("unused", "torchvision:ssdlite320_mobilenet_v3_large", "--shape=64x64").status == 0


def test_exit_statuses(cli):
    dead = f"{SUPPORT / 'user_models.py'}:dead_branch"
    failing = cli("unused", dead, "--shape=8x8", "--format=json", "--indices", "2,", "3")
    assert (failing.status, failing.json["breaks_ddp"]) == (1, ["dead.weight", "dead.bias"])
    assert failing.json["indices"] == {"2": "dead.weight", "3": "dead.bias"}
    assert cli("unused", TINY, "--shape=8x8").status == 0
    assert cli("unused", dead, "--indices", "4").is_refusal("0 to 3")


@pytest.mark.detectron2
@pytest.mark.parametrize("config", ["mask_rcnn_small.yaml", "retinanet_small.py"])
def test_a_stock_model_is_clean(cli, config, tmp_path):
    done = cli("unused", CONFIGS / config, "--data", write_coco(tmp_path, [(60, 80), (70, 50)]))
    assert done.status == 0, done
    assert "no ground truth: batch 2" in done.out
    assert "frozen (11 parameters): backbone.bottom_up.stem, backbone.bottom_up.res2\n" in done.out


@pytest.mark.detectron2
def test_the_planted_dead_branch(cli):
    done = cli("unused", CONFIGS / "mask_rcnn_dead_branch.py", "-n2")
    assert done.status == 1
    assert "not_called (2 parameters, breaks DDP): roi_heads.box_predictor.iou_pred" in done.out


@pytest.mark.detectron2
def test_the_batch_without_ground_truth_finds_the_rare_case(cli, tmp_path):
    config = tmp_path / "skips_masks.py"
    config.write_text(f"""
from detectron2.config import LazyConfig
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead

class Head(MaskRCNNConvUpsampleHead):
    def forward(self, x, instances):
        return super().forward(x, instances) if len(x) else {{}}

_base = LazyConfig.load({str(CONFIGS / "mask_rcnn_small.py")!r})
model, dataloader = _base.model, _base.dataloader
model.roi_heads.mask_head._target_ = Head
""")
    finding = cli("unused", config, "-n2", "--format=json").json["findings"][0]
    assert (finding["reason"], finding["modules"], finding["batches"]) == (
        "sometimes_unused",
        ["roi_heads.mask_head"],
        [2],
    )


class NeedsAnObject(nn.Module):
    def __init__(self, divides=False):
        super().__init__()
        self.conv, self.dead, self.divides = nn.Conv2d(3, 4, 1), nn.Linear(1, 1), divides

    def forward(self, batched_inputs):
        (sample,) = batched_inputs
        loss, boxes = self.conv(sample["image"][None].float()).mean(), sample["instances"].gt_boxes
        return {"loss": loss / len(boxes) if self.divides else loss * boxes.tensor[0].sum()}


@pytest.mark.detectron2
@pytest.mark.parametrize(("divides", "cause"), [(False, "IndexError"), (True, "not finite")])
def test_a_failure_on_the_empty_batch_is_a_finding_beside_the_verdict(tmp_path, divides, cause):
    coco = write_coco(tmp_path)
    edit_json(coco, lambda content: content["annotations"].pop(0))  # so the first has no objects
    diagnosis = d2flops.diagnose_parameters(NeedsAnObject(divides), coco, shape=(32, 32))
    assert diagnosis.breaks_ddp == ["dead.weight", "dead.bias"]
    result = diagnosis.to_dict()
    failure = result["findings"][-1]
    assert (result["num_batches"], len(result["findings"])) == (4, 2)
    assert (failure["parameters"], failure["breaks_ddp"]) == ([], False)
    assert cause in failure["cause"] and "no ground truth" in str(diagnosis)
    with pytest.raises(d2flops.Error, match="No batch ran"):
        d2flops.diagnose_parameters(NeedsAnObject(divides), coco, num_inputs=1)
