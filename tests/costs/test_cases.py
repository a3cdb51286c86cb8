"""The small models with known costs, through every way of counting."""

import pytest
import torch
from counting_cases import CASES

import d2flops

VALUE_DEPENDENT = {"data_boolean_mask"}
UNTRACEABLE = {"scripted_submodule", "quantized_dynamic_linear"}
# A trace drops work that reaches no output.
DROPPED_BY_A_TRACE = {"data_numpy_round_trip", "data_output_discarded"}


@pytest.mark.parametrize("name", CASES)
def test_measured(name):
    model, args, macs = CASES[name]()
    report = d2flops.analyze(model, args)
    assert (report.macs, report.uncounted) == (macs, {})
    assert type(report.macs) is int
    assert sum(report.by_operator().values()) == macs
    assert report.total("flops") == 2 * macs


@pytest.mark.parametrize("name", sorted(CASES.keys() - VALUE_DEPENDENT))
def test_capacity(name):
    model, args, macs = CASES[name]()
    report = d2flops.analyze(model, args, mode="capacity")
    assert (report.macs, report.uncounted) == (macs, {})
    measured = d2flops.analyze(model, args)
    for metric in ("fvcore", "activations", "value_dependent_macs"):
        assert report.by_module(metric) == measured.by_module(metric)


@pytest.mark.parametrize("name", sorted(CASES.keys() - UNTRACEABLE - DROPPED_BY_A_TRACE))
def test_trace(name):
    model, args, macs = CASES[name]()
    flops = d2flops.FlopCountAnalysis(model, args)
    assert flops.total() - flops.by_operator()["layer_norm"] == macs
    assert not flops.unsupported_ops()
    report = d2flops.analyze(model, args)
    assert flops.by_operator() == report.by_operator("fvcore")
    assert d2flops.ActivationCountAnalysis(model, args).total() == report.activations


@pytest.mark.parametrize("name", sorted(UNTRACEABLE))
def test_an_untraceable_model_is_sent_to_analyze(name):
    model, args, _ = CASES[name]()
    with pytest.raises(d2flops.Error, match=r"d2flops\.analyze"):
        d2flops.FlopCountAnalysis(model, args).total()


@pytest.mark.parametrize(
    "name", [n for n in CASES if not n.startswith(("quantized", "above", "data_numpy"))]
)
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context_changes_nothing(name, context):
    model, args, macs = CASES[name]()
    plain = d2flops.analyze(model, args)
    with context(), torch.backends.mkldnn.flags(enabled=False):  # oneDNN's LSTM needs bf16 hardware
        report = d2flops.analyze(model, args)
    assert report.macs == macs
    assert (report.total("fvcore"), report.activations) == (
        plain.total("fvcore"),
        plain.activations,
    )
