"""`analyze`, `analyze_dataset` and their reports."""

import copy
import io
import json
import statistics
import weakref
from collections import namedtuple

import pytest
import torch
from counting_cases import Net, conv, lin, one
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from user_models import filtering

import d2flops


def two_layers():
    return Net(lambda m, x: m.b(m.a(x)), a=lin(4, 5), b=nn.Sequential(lin(5, 6), nn.ReLU()))


def test_rows_include_their_descendants():
    report = d2flops.analyze(two_layers(), torch.randn(2, 4))
    assert report.by_module() == {"": 100, "a": 40, "b": 60, "b.0": 60, "b.1": 0}
    assert report.by_operator("activations") == {"linear": 2 * 5 + 2 * 6}
    assert (report.parameters, report.trainable_parameters) == (50, 50)


def test_unknown_names_get_suggestions():
    report = d2flops.analyze(filtering(), torch.rand(1, 3, 2, 2))
    with pytest.raises(KeyError, match="Did you mean 'backbone'"):
        report.total(module="backbon")
    with pytest.raises(d2flops.Error, match="activations"):
        report.total("acts")


def test_the_forms_of_inputs():
    model, x = (
        Net(lambda m, a, b=None: m.fc(a[0] if b is None else b), fc=lin(4, 5)),
        torch.ones(3, 4),
    )
    assert d2flops.analyze(model, (x, x[:2])).macs == 2 * 20
    assert d2flops.analyze(model, d2flops.Call(x, y=x[:1])).macs == 20
    assert d2flops.analyze(model, [x]).macs == 3 * 20
    assert d2flops.analyze(model, namedtuple("Pair", "a b")(x, x[:1])).macs == 3 * 20


def test_shared_modules_and_tied_weights_count_once():
    shared, tied = lin(4, 4), lin(4, 4)
    tied.weight = shared.weight
    model = Net(lambda m, x: m.c(m.b(m.a(x))), a=shared, b=nn.Sequential(shared), c=tied)
    report = d2flops.analyze(model, torch.ones(1, 4))
    assert report.by_module() == {"": 48, "a": 32, "b": 0, "c": 16}
    assert (report.parameters, report.total(module="b.0")) == (16, 32)


@pytest.mark.parametrize(
    "wrap",
    [
        torch.jit.script,
        lambda m: torch.jit.trace(m, torch.ones(2, 4)),
        torch.compile,
        nn.DataParallel,
    ],
)
def test_wrapped_models_keep_their_rows(wrap):
    report = d2flops.analyze(wrap(nn.Sequential(lin(4, 5), lin(5, 6))), torch.ones(2, 4))
    assert (report.macs, report.total(module="0"), report.total(module="1")) == (100, 40, 60)


def test_an_exported_model():
    exported = torch.export.export(nn.Sequential(lin(4, 5)), (torch.ones(2, 4),)).module()
    assert d2flops.analyze(exported, torch.ones(2, 4)).macs == 40


def test_a_direct_forward_call_is_attributed_to_its_module():
    model = Net(lambda m, x: m.fc.forward(x), fc=lin(4, 5))
    assert d2flops.analyze(model, torch.ones(1, 4)).total(module="fc") == 20


@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_vmap_and_a_model_that_copies_itself(mode):
    mapped = Net(lambda m, x: torch.vmap(lambda row: m.fc(row * 2))(x), fc=lin(4, 5))
    copied = Net(lambda m, x: copy.deepcopy(m.fc)(copy.deepcopy(x)), fc=lin(4, 5))
    for model in (mapped, copied):
        assert d2flops.analyze(model, torch.ones(3, 2, 4), mode=mode).macs == 6 * 20


def test_memory_format_changes_nothing():
    model, x = one(conv(3, 4, 3)), torch.randn(1, 3, 8, 8).to(memory_format=torch.channels_last)
    assert d2flops.analyze(model.to(memory_format=torch.channels_last), x).macs == 4 * 36 * 27


def test_a_lazy_module_is_counted_and_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(5))
    report = d2flops.analyze(model, torch.ones(2, 4))
    assert (report.macs, report.parameters) == (40, 25)
    assert model(torch.ones(1, 7)).shape == (1, 5)


def test_value_dependent_work_follows_the_first_decision():
    images = torch.zeros(1, 3, 2, 5)
    images[0, 0, 0, :3] = 1
    report = d2flops.analyze(filtering(), images)
    assert (report.macs, report.value_dependent_macs) == (10 * 12 + 3 * 24, 3 * 24)


def test_sizes_and_health_checks_decide_nothing():
    def forward(m, x, lengths):
        assert torch.isfinite(x).all()
        return m.fc(x[: int(lengths[0])])

    report = d2flops.analyze(Net(forward, fc=lin(4, 5)), (torch.randn(3, 4), torch.tensor([2])))
    assert (report.macs, report.value_dependent_macs) == (40, 0)


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=8), st.sampled_from(["measured", "capacity"])
)
def test_dataset_statistics(rows, mode):
    report = d2flops.analyze_dataset(two_layers(), (torch.ones(n, 4) for n in rows), mode=mode)
    assert report.num_samples == len(rows)
    for summary, each in [
        (report.macs, 50),
        (report.by_module()["a"], 20),
        (report.total("flops"), 100),
    ]:
        values = [each * n for n in rows]
        assert summary.mean == pytest.approx(statistics.mean(values))
        assert summary.std == pytest.approx(statistics.pstdev(values))
        assert (summary.min, summary.max) == (min(values), max(values))


def test_a_module_that_sometimes_runs_is_averaged_over_every_sample():
    model = Net(lambda m, x: m.fc(x) if len(x) > 1 else x, fc=lin(4, 5))
    summary = d2flops.analyze_dataset(model, [torch.ones(1, 4), torch.ones(2, 4)]).total(
        module="fc"
    )
    assert summary == d2flops.Summary(mean=20, std=20, min=0, max=40)


def test_samples_are_streamed():
    alive = []

    def endless():
        while True:
            assert sum(reference() is not None for reference in alive) <= 1
            alive.append(weakref.ref(sample := torch.ones(1, 4)))
            yield sample

    assert (
        d2flops.analyze_dataset(two_layers(), endless(), num_inputs=7).num_samples
        == len(alive)
        == 7
    )


def test_progress_shows_only_on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for is_terminal in (True, False):
        stream = io.StringIO()
        stream.isatty = lambda answer=is_terminal: answer
        monkeypatch.setattr("sys.stderr", stream)
        d2flops.analyze_dataset(two_layers(), [torch.ones(1, 4)] * 2)
        assert ("2/2" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize(
    ("samples", "settings", "message"),
    [
        ([], {}, "empty"),
        ([torch.ones(1, 4)], {"num_inputs": 0}, "1 or more"),
        ([torch.ones(1, 4)], {"mode": "fast"}, "'measured' or 'capacity'"),
        ({"image": torch.ones(1, 4)}, {}, "in a list"),
    ],
)
def test_bad_arguments(samples, settings, message):
    with pytest.raises(d2flops.Error, match=message):
        d2flops.analyze_dataset(two_layers(), samples, **settings)


def test_a_report_prints_and_survives_json():
    report = d2flops.analyze_dataset(filtering(), [torch.rand(1, 3, n, 4) for n in (2, 3, 5)])
    saved = json.loads(json.dumps(report.to_dict()))
    assert d2flops.DatasetReport.from_dict(saved).to_dict() == saved
    assert "backbone" in str(report) and "measured mode" in str(report)
    assert "<table>" in report._repr_html_()
