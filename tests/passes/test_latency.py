"""Timing. A clock that the models advance replaces the real one, so nothing here is timed."""

import json

import pytest
import torch
from helpers import TINY, write_coco
from torch import nn

import d2flops
from d2flops.passes.latency import stopwatch


class Clock:
    def __init__(self):
        self.now, self.calls = 0.0, []


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: CLOCK.now)
    CLOCK.__init__()
    return CLOCK


CLOCK = Clock()


def is_recorded():
    return torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack() > 0


class Slow(nn.Module):
    """Takes `seconds(run, images)`, where `run` counts its timed calls at that size from 0."""

    def __init__(self, seconds, name="model"):
        super().__init__()
        self.seconds, self.name = seconds, name

    def forward(self, images):
        if not is_recorded():
            call = (self.name, tuple(images.shape))
            CLOCK.now += self.seconds(CLOCK.calls.count(call), images)
            CLOCK.calls.append(call)
        return images


def model_taking(seconds, name="model"):
    return nn.Sequential(nn.Conv2d(3, 3, 1), Slow(seconds, name))


def latency_of(model, data=None, **settings):
    return d2flops.count(model, data, latency=True, **settings).to_dict()["latency"]


def test_the_figures_leave_out_each_sizes_warm_up(clock, tmp_path):
    model = model_taking(lambda run, images: 9.0 if run == 0 else images.shape[-1] / 100)
    latency = latency_of(model, write_coco(tmp_path, [(8, 20), (8, 20), (8, 20), (8, 60)]))
    assert (latency["median_ms"], latency["p90_ms"]) == pytest.approx((200, 600))
    assert (latency["fps"], latency["spread"]) == pytest.approx((5, 0), abs=1e-6)
    assert latency["macs_per_second"] == pytest.approx(8 * 30 * 9 / 0.3)
    assert latency["runs"] >= 10 and latency["threads"] == torch.get_num_threads()
    assert latency["device"] and latency["allocator_peak"] is latency["backward_ms"] is None


def test_fps_counts_images(clock):
    model = model_taking(lambda *_: 0.5)
    assert latency_of(model, shape=(8, 8), batch_size=4)["fps"] == pytest.approx(8)
    report = d2flops.analyze(model, torch.rand(3, 3, 8, 8), latency=True)
    assert (report.latency_ms, report.to_dict()["latency"]["fps"]) == pytest.approx((500, 6))


def test_work_without_macs_shows_by_module(clock):
    model = nn.Sequential(model_taking(lambda *_: 0.1), Slow(lambda *_: 0.3, "nms"))
    report = d2flops.count(model, shape=(8, 8), latency=True)
    times = report.to_dict()["latency"]["modules"]
    assert (times[""], times["0"], times["0.0"], times["1"]) == pytest.approx((400, 100, 0, 300))
    assert "300.0 ms" in str(report)


def test_a_comparison_alternates(clock):
    models = [model_taking(lambda *_, s=s: s, name) for name, s in [("a", 0.2), ("b", 0.3)]]
    table = d2flops.compare(models, shape=(8, 8), latency=True)
    assert "ab" * 10 in "".join(name for name, _ in clock.calls)
    (difference,) = table.to_dict()["differences"]
    assert difference["latency_median_ms"] == pytest.approx({"absolute": 100, "relative": 0.5})
    assert "+50.0%" in str(table) and table.to_dict()["warnings"] == []


def test_a_wide_spread_is_not_to_be_quoted(clock):
    report = d2flops.count(model_taking(lambda run, _: 1 + run % 3), shape=(8, 8), latency=True)
    assert "too unsteady" in str(report)


class Filtering(nn.Module):
    """Its filter keeps nothing of a real image."""

    def __init__(self):
        super().__init__()
        self.scorer, self.head, self.slow = nn.Conv2d(3, 1, 1), nn.Linear(1, 9), Slow(lambda *_: 1)

    def forward(self, images):
        scores = self.scorer(self.slow(images))
        return self.head(scores[scores > 1e9][:, None])


def test_only_the_work_that_was_timed_is_credited(clock, tmp_path):
    sizes_only = write_coco(tmp_path, [(8, 8)], with_files=False)
    report = d2flops.count(Filtering(), sizes_only, latency=True)
    assert report.macs.mean == 64 * (3 + 9)
    assert report.to_dict()["latency"]["macs_per_second"] == pytest.approx(64 * 3)
    assert "images are made up and the weights may be random" in str(report)
    assert "really timed" not in str(
        d2flops.count(model_taking(lambda *_: 1), sizes_only, latency=True)
    )


def test_training_times_the_backward_pass_and_leaves_the_model_as_it_was(clock):
    class Drifting(nn.Conv2d):
        def forward(self, images):
            self.weight.data.add_(1)
            output = super().forward(images)
            output.register_hook(lambda _: setattr(CLOCK, "now", CLOCK.now + 2))
            return output

    model = nn.Sequential(Drifting(3, 3, 1), nn.BatchNorm2d(3), Slow(lambda *_: 1)).eval()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    latency = latency_of(model, shape=(8, 8), training=True)
    assert (latency["median_ms"], latency["backward_ms"]) == pytest.approx((3000, 2000))
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert not model.training and model[0].weight.grad is None and "forward" not in vars(model[0])


def test_a_model_that_calls_cuda_is_timed_on_the_cpu(clock):
    class OnAGpu(nn.Conv2d):
        def forward(self, images):
            CLOCK.now += 0.25
            return super().forward(images.cuda())

    assert latency_of(OnAGpu(3, 3, 1), shape=(8, 8), device="cpu")["median_ms"] == 250


def test_on_the_real_clock_and_in_every_format(cli, tmp_path):
    here, there = tmp_path / "here.json", tmp_path / "there.json"
    assert cli("analyze", TINY, "--shape=8x8", "--latency", "--device=cpu", "-o", here).status == 0
    saved = json.loads(here.read_text())
    latency = saved["latency"]
    assert 0 < latency["median_ms"] <= latency["p90_ms"]
    assert cli("analyze", here, "--format=json").json == saved
    for format in ("text", "markdown", "latex", "html", "csv"):
        assert latency["device"] in cli("analyze", here, "--format", format).out
    there.write_text(json.dumps(saved | {"latency": latency | {"device": "Another GPU"}}))
    assert "different devices" in cli("compare", here, there).out
    assert "different devices" not in cli("compare", here, here).out


def test_the_meta_device_is_refused(cli):
    assert cli("analyze", TINY, "--shape=8x8", "--latency", "--device=meta").is_refusal("meta")


def test_a_loader_is_read_once(clock):
    batches = iter([torch.rand(2, 3, 8, 8)] * 3)
    model = d2flops.Model(model_taking(lambda *_: 1), loader=lambda: batches)
    report = d2flops.count(model, latency=True, memory=True)
    assert (report.num_samples, report.to_dict()["latency"]["fps"]) == (3, 2)
    assert report.peak_memory.max == 12 * 4 + 2 * 2 * 3 * 64 * 4


def test_the_report_says_why_a_shared_module_takes_longer_than_its_parent():
    shared = torch.nn.Linear(500, 500)
    model = torch.nn.Sequential(*(torch.nn.Sequential(shared) for _ in range(6)))
    assert "the rows under 0 add up to more" in str(
        d2flops.analyze(model, torch.ones(99, 500), latency=True)
    )
