"""Training steps of Ultralytics' models, with its own losses."""

import numpy as np
import pytest
import torch
from helpers import photo, write_coco
from PIL import Image
from yolo_models import HEADS, built, write_model

import d2flops
from d2flops.data.dataset import Annotation
from d2flops.data.targets import Targets
from d2flops.families.registry import adopt

SHAPE = (64, 96)


def never_trained(diagnosis):
    """In some versions the box layers get no gradient from an image with no objects."""
    return [n for n in diagnosis["breaks_ddp"] if diagnosis["reasons"][n] != "sometimes_unused"]


@pytest.mark.parametrize("kind", HEADS)
def test_every_task_trains_on_its_own_loss(tmp_path, kind):
    path, data = write_model(tmp_path, kind), write_coco(tmp_path / "data", [(40, 60)])
    diagnosis = d2flops.diagnose_parameters(path, data, shape=SHAPE)
    assert not never_trained(diagnosis.to_dict()) and "stood in" not in str(diagnosis)
    assert all(finding["parameters"] for finding in diagnosis.to_dict()["findings"])
    measured, capacity = (
        d2flops.count(path, data, shape=SHAPE, training=True, mode=mode)
        for mode in ("measured", "capacity")
    )
    assert not capacity.uncounted and 0 < measured.total("backward_macs").mean
    if kind == "segment":  # its loss makes a mask for each anchor that is assigned an object
        assert measured.macs.mean < capacity.macs.mean
    else:
        assert measured.macs.mean == capacity.macs.mean


def test_a_step_is_three_passes_less_what_needs_no_gradient(tmp_path):
    path = write_model(tmp_path)

    def backbone(**overrides):
        report = d2flops.count(d2flops.Model(path, overrides=overrides), shape=SHAPE, training=True)
        row = report.to_dict()["parts"]["backbone"]
        return row["forward_macs"], row["backward_macs"]

    first, second = 32 * 48 * 8 * 27, 16 * 24 * 8 * 72
    forward, backward = backbone()
    assert backward == 2 * forward - first
    assert backbone(freeze=1) == (forward, 2 * (forward - first) - second)


def test_a_dead_layer_is_found_on_yolo_labels(tmp_path, cli):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    photo((40, 60)).save(tmp_path / "images" / "a.jpg")
    (tmp_path / "labels" / "a.txt").write_text("0 0.5 0.5 0.6 0.6\n")
    (tmp_path / "data.yaml").write_text("train: images\nval: images\nnames: [cat]\n")
    head = [[-1, 1, "Conv", [32, 1, 1]], [[3, 4, 5], 1, "Detect", ["nc"]]]  # nothing reads layer 6
    flags = ["--data", tmp_path / "data.yaml", "--set", "imgsz=64", "--format", "json"]
    done = cli("unused", write_model(tmp_path, head=head), *flags)
    assert done.status == 1
    assert {name.split(".")[1] for name in never_trained(done.json)} == {"6"}


def test_labels_lie_on_their_objects_in_the_letterbox(tmp_path):
    subject = adopt(built(write_model(tmp_path, "segment")))
    original, box = (100, 640), (160, 20, 480, 60)
    pixels = np.zeros((*original, 3), np.uint8)
    pixels[20:60, 160:480] = 255
    image = subject.prepare(Image.fromarray(pixels), resize=True)
    targets = Targets.scaled([Annotation(box, 1, [], [])], original, (128, 640))
    (batch,) = subject.call(image, original, targets).args
    rows, columns = (batch["img"][0, 0] == 1).nonzero().T
    left, right, top, bottom = columns.min(), columns.max() + 1, rows.min(), rows.max() + 1
    expected = torch.tensor([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
    assert torch.allclose(batch["bboxes"][0] * torch.tensor([640, 128, 640, 128]), expected)
    assert batch["masks"][0, (top + 4) // 4, 80] == 1 and batch["masks"][0, (top - 4) // 4, 80] == 0


def test_the_callers_own_batches(tmp_path):
    yolo = built(write_model(tmp_path))
    batch = {
        "img": torch.rand(2, 3, *SHAPE),
        "batch_idx": torch.tensor([1.0]),
        "cls": torch.zeros(1, 1),
        "bboxes": torch.full((1, 4), 0.5),
    }
    yolo.model.model[0].requires_grad_(False)
    # The trainer of a `YOLO` would unfreeze that layer.
    for model, is_frozen in [(yolo.model, True), (yolo, False)]:
        reasons = d2flops.diagnose_parameters(model, [batch]).to_dict()["reasons"]
        assert (reasons.get("model.0.conv.weight") == "frozen") == is_frozen
