"""Sharing a dataset among this machine's processes."""

import json
import os
import random
import sys

import pytest
import torch
from helpers import SUPPORT, python, tiny_macs, write_coco

import d2flops

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")

SIGNING = f"{SUPPORT / 'user_models.py'}:signing"
SIZES = [(height, 5) for height in range(1, 41)]


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "data", SIZES)


@pytest.fixture
def log(tmp_path):
    """The model writes a line here for each run, with the id of its process."""
    return tmp_path / "processes.txt"


def others_in(log, parent=None):
    runs = log.read_text().split() if log.exists() else []
    return set(map(int, runs)) - {parent or os.getpid()}


@pytest.mark.parametrize("mode", ["capacity", "measured"])
def test_workers_do_the_work_and_change_no_figure(coco, log, mode):
    model = d2flops.Model(SIGNING, overrides={"log": log, "seconds": 0.01})
    alone = d2flops.count(model, coco, mode=mode)
    assert others_in(log) == set()
    shared = d2flops.count(model, coco, workers=3, mode=mode)
    assert len(others_in(log)) == 3 and len(log.read_text().split()) == 2 * len(SIZES)
    assert shared.to_dict() == alone.to_dict()
    assert shared.macs.mean == tiny_macs(20.5, 5)


def test_training_uses_workers_where_it_can(cli, coco, log):
    """A process that has started autograd's threads counts alone. A new one has not."""
    words = ("analyze", SIGNING, f"--set=log={log}", "--set=seconds=0.01", f"--data={coco}")
    words += ("--training", "--workers=2", "--format=json")
    fresh = json.loads(python("-m", "d2flops", *words).stdout)
    assert len(others_in(log)) == 2
    torch.ones((), requires_grad=True).backward()
    assert cli(*words).json == fresh and fresh["forward_macs"]["mean"] == tiny_macs(20.5, 5)


def test_unused_uses_workers(coco, log):
    words = ("unused", SIGNING, f"--set=log={log}", "--set=seconds=0.05", f"--data={coco}")
    assert python("-m", "d2flops", *words, "--workers=2").returncode == 0
    assert len(others_in(log)) == 2


def test_the_command_uses_the_cores_that_it_has(cli, coco, log):
    words = ("analyze", SIGNING, f"--set=log={log}", "--set=seconds=0.01", "--data", coco)
    assert cli(*words, "--workers=1").status == 0 and others_in(log) == set()
    assert cli(*words).status == 0
    assert (len(others_in(log)) > 1) == (len(os.sched_getaffinity(0)) > 1)


def test_a_dead_worker_is_reported(cli, coco):
    words = ("analyze", f"{SUPPORT / 'user_models.py'}:dying", "--set=height=30", "--data", coco)
    assert cli(*words, "--workers=2").is_refusal("has died", "--workers 1")


class DrawsItsRows(torch.nn.Conv2d):
    def __init__(self, draw):
        super().__init__(3, 1, 1)
        self.draw = draw

    def forward(self, images):
        return super().forward(images[:, :, : self.draw(1, 40)])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_generator_behind_a_method_goes_on_from_image_to_image(tmp_path, workers):
    coco = write_coco(tmp_path, [(40, 5)] * 6)
    draw = random.Random(0).randint
    report = d2flops.count(DrawsItsRows(draw), coco, mode="measured", workers=workers)
    assert report.macs.mean == sum(draw(1, 40) * 5 * 3 for _ in range(6)) / 6
