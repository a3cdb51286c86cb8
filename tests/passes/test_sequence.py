"""Models that remember: the warning without `sequence`, and the count with it."""

import numpy as np
import pytest
import torch
from counting_cases import Net
from helpers import TINY, tiny_macs
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import d2flops
from d2flops.passes.cost.sequence import sequence_cost

MODES = pytest.mark.parametrize("mode", ["measured", "capacity"])
EMBED, MATCH = 64 * 12, 64 * 72 * 16


def frames(count=4):
    return [torch.rand(1, 3, 8, 8) for _ in range(count)]


def notes(report):
    return " ".join(report.to_dict()["notes"])


def tracker():
    def track(m, frame):
        now, before = m.embed(frame), m.before
        m.before = now.detach()
        return now if before is None else m.match(torch.cat([now, before], 1))

    return Net(track, embed=nn.Conv2d(3, 4, 1), match=nn.Conv2d(8, 16, 3, padding=1), before=None)


def memory_bank(seen=None):
    """The n-th frame of 4 tokens costs 4 x 64 to embed, and 4 x 8 x 4n to compare."""

    def recall(m, tokens):
        m.bank.append(m.embed(tokens).detach())
        if seen is not None:
            seen.append(len(m.bank))
        return tokens @ torch.cat(m.bank).T

    return Net(recall, embed=nn.Linear(8, 8), bank=[])


@MODES
def test_a_tracker_has_a_first_frame_and_a_steady_cost(mode):
    model = tracker()
    report = d2flops.analyze_dataset(model, frames(), mode=mode, sequence=True)
    saved, steady = report.to_dict(), EMBED + MATCH
    assert saved["sequence"] == {"first": EMBED, "last": steady, "steady": steady, "growth": 0}
    assert report.macs.mean == EMBED + MATCH * 3 / 4 and report.used_parameters == report.parameters
    assert model.before is None and not saved["notes"] and not saved["unknown_branches"]
    assert str(d2flops.DatasetReport.from_dict(saved)) == str(report)


@MODES
def test_a_bank_grows(mode):
    model, clip = memory_bank(), [torch.rand(4, 8)] * 6
    report = d2flops.analyze_dataset(model, clip, mode=mode, sequence=True, memory=True)
    expected = {"first": 256 + 128, "last": 256 + 6 * 128, "steady": None, "growth": 128}
    assert report.to_dict()["sequence"] == expected and "growing by 128" in str(report)
    # Each frame leaves 128 bytes in the bank, as many in its `cat`, and 64 in the product.
    assert report.peak_memory.max - report.peak_memory.min == 5 * (128 + 128 + 64)
    assert model.bank == []


@MODES
def test_state_that_is_overwritten_or_kept_on_a_class_is_restored_at_the_end(mode):
    class Keyed(nn.Conv2d):
        last = None

        def forward(self, frame):
            self.step += 1
            first, Keyed.last = Keyed.last is None, frame
            return [super(Keyed, self).forward(frame) for _ in range(int(self.step) + 10 * first)]

    model = Keyed(3, 4, 1)
    model.register_buffer("step", torch.tensor(0))
    report = d2flops.analyze_dataset(model, frames(), mode=mode, sequence=True)
    assert report.macs.mean == EMBED * (11 + 2 + 3 + 4) / 4
    assert model.step == 0 and Keyed.last is None


@MODES
def test_a_branch_on_an_earlier_frame_depends_on_values(mode):
    def detect(m, frame):
        if m.score.max() < 0:
            return m.conv(frame)
        m.score.copy_(frame.mean() - 5)
        return frame

    model = Net(detect, conv=nn.Conv2d(3, 4, 1))
    model.register_buffer("score", torch.ones(1))
    report = d2flops.analyze_dataset(model, frames(2), mode=mode, sequence=True)
    assert report.value_dependent_macs.max == report.macs.max == EMBED
    assert bool(report.to_dict()["unknown_branches"]) == (mode == "capacity")


def test_without_data_the_frames_have_one_size(cli):
    for flags, size in ((["--shape=8x6"], (8, 6)), ([], (480, 640))):
        saved = cli("analyze", TINY, "--sequence", "-n5", "--workers=2", *flags, "--format=json")
        assert saved.json["num_samples"] == 5
        assert saved.json["sequence"]["steady"] == saved.json["macs"]["min"] == tiny_macs(*size)


@given(st.integers(1, 10**12), st.integers(0, 10**6), st.integers(4, 50))
def test_growth_is_the_slope(first, slope, count):
    cost = sequence_cost([first + slope * n for n in range(count)])
    assert cost.growth == pytest.approx(slope, abs=1e-3)
    assert cost.steady == (None if slope else first)


@given(st.integers(2, 30), st.integers(0, 40))
def test_the_steady_cost_of_key_frames_is_the_mean_of_a_period(period, more):
    cost = sequence_cost([100 if n % period == 0 else 1 for n in range(2 * period + 1 + more)])
    assert (cost.steady, cost.growth) == (pytest.approx((99 + period) / period), 0)


@given(st.integers(1, 60), st.integers(2, 60))
def test_a_bank_that_has_filled_is_steady(size, more):
    cost = sequence_cost([min(n + 1, size) for n in range(size + more)])
    assert (cost.steady, cost.growth) == (size, 0)


def test_growth_in_steps_or_beside_key_frames():
    assert sequence_cost([n // 5 for n in range(99)]).growth == pytest.approx(0.2, rel=0.05)
    assert sequence_cost([500, *range(20)]).growth == 1
    assert sequence_cost([n + 100 * (n % 5 == 0) for n in range(200)]).growth > 0.7
    assert sequence_cost([9] + [1] * 9 + [9]).growth == 0


def test_key_frames_and_a_full_bank_are_steady():
    assert sequence_cost([9, 1, 1, 1] * 10).steady == 3
    assert sequence_cost([1, 2, 3] + [4] * 9).steady == 4
    assert (sequence_cost([5]).steady, sequence_cost([5, 7]).growth) == (None, None)


# ---- without a sequence


class Tracks:
    def __init__(self):
        self.boxes, self.means = [], np.zeros(2)


def stateful(step):
    inner = Net(lambda m, x: (step(m, x), m.conv(x)), conv=nn.Conv2d(3, 4, 1), tracks=Tracks())
    inner.count, inner.last, inner.cache = 0, None, {}
    inner.register_buffer("mean", torch.zeros(()))
    return nn.Sequential(inner)


@MODES
@pytest.mark.parametrize(
    ("step", "attribute"),
    [
        (lambda m, x: setattr(m, "last", x), "last"),
        (lambda m, x: setattr(m, "new", [{"frame": x * 2}]), "new"),
        (lambda m, x: setattr(m, "count", m.count + 1), "count"),
        (lambda m, x: setattr(m, "mean", m.mean + 1), "mean"),
        (lambda m, x: m.mean.add_(x.mean()), "mean"),
        (lambda m, x: m.cache.update(frame=x), "cache"),
        (lambda m, x: m.tracks.boxes.append((1, 2)), "tracks"),
        (lambda m, x: m.tracks.means.fill(1), "tracks"),
    ],
)
def test_changed_state_is_named(step, attribute, mode):
    text = notes(d2flops.analyze(stateful(step), frames(1)[0], mode=mode))
    assert f"state, in 0.{attribute}." in text and "--sequence" in text


@MODES
@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: setattr(m, "last", x.shape),
        lambda m, x: m.cache.update({x.shape: torch.arange(x.shape[2])}),
        lambda m, x: m.tracks.boxes.append(torch.ones_like(x)),
        lambda m, x: m.conv.weight.data.clamp_(-1, 1),
    ],
)
def test_a_cache_is_no_state(step, mode):
    assert not notes(d2flops.analyze(stateful(step), frames(1)[0], mode=mode))


def test_latency_times_the_passes_that_were_counted(monkeypatch):
    monkeypatch.setattr("d2flops.passes.latency.latency_pass._LEAST_SECONDS", 0)
    seen = []
    d2flops.analyze(memory_bank(seen), torch.rand(4, 8), latency=True)
    assert set(seen) == {1}
    seen.clear()
    d2flops.analyze_dataset(memory_bank(seen), [torch.rand(4, 8)] * 5, latency=True, sequence=True)
    timed, by_module = seen[5:-5], seen[-5:]
    assert timed == sorted(timed) and sorted(set(timed)) == by_module == [1, 2, 3, 4, 5]
