"""A new row in the table of metrics reaches every format, with no other edit."""

import csv

import pytest
import torch
from helpers import TINY
from user_models import tiny

import d2flops
from d2flops.results.columns import METRICS, Metric, Shown


@pytest.fixture(autouse=True)
def largest_output(monkeypatch):
    metric = Metric(
        "largest_output",
        "Largest output",
        Shown.HEADLINE | Shown.INFERENCE_ROWS,
        unit=(("Ki", 1024),),
        of_op=lambda op: op.cost.activations,
        combine=max,
    )
    monkeypatch.setitem(METRICS, metric.key, metric)


def test_it_combines_as_declared_and_survives_json():
    report = d2flops.analyze(tiny(), torch.ones(1, 3, 32, 32))
    assert report.by_module("largest_output") == {"": 4096, "0": 4096, "1": 0, "2": 2048}
    reopened = d2flops.DatasetReport.from_dict(report.to_dict())
    assert reopened.total("largest_output", "2").max == 2048


@pytest.mark.parametrize("format", ["text", "markdown", "latex", "html"])
@pytest.mark.parametrize("command", [["analyze", TINY], ["compare", TINY, TINY]])
def test_it_is_printed_in_its_unit(cli, command, format):
    printed = cli(*command, "--shape=32x32", "--format", format).out
    figures = printed.partition("<h2>Terms")[0]
    assert "Largest output" in figures and "4.00 Ki" in figures and "(own)" not in figures


def test_it_is_a_column_of_csv(cli):
    rows = csv.DictReader(cli("analyze", TINY, "--shape=32x32", "--format=csv").out.splitlines())
    assert [row["largest_output"] for row in rows] == ["4096", "4096", "2048"]
