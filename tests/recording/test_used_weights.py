"""`used_parameters`: the parameters that at least one sample's pass read."""

import json

import pytest
import torch
from counting_cases import Net
from helpers import SUPPORT, TESTS, hidden_kernel
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import d2flops

X = torch.rand(2, 4)


@given(st.lists(st.sets(st.integers(0, 4)), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_they_are_those_of_the_layers_that_any_sample_ran(samples, at_capacity, is_flat):
    layers = nn.ModuleList(nn.Linear(4, n + 1) for n in range(5))
    if is_flat:  # as cuDNN's RNNs and some trainers keep them
        flat = nn.utils.parameters_to_vector(layers.parameters())
        nn.utils.vector_to_parameters(flat, layers.parameters())
    model = Net(lambda m, x, chosen: [m.layers[n](x) for n in chosen], layers=layers)
    mode = "capacity" if at_capacity else "measured"
    report = d2flops.analyze_dataset(model, [(X, sorted(one)) for one in samples], mode=mode)
    assert report.used_parameters == sum(5 * (n + 1) for n in set().union(*samples))
    assert report.parameters == 75


class Priced(nn.Linear):
    def forward(self, x):
        return x


d2flops.register_rule(Priced, lambda call: 1)


@pytest.mark.parametrize(
    ("function", "build", "used"),
    [
        (lambda m, x: x @ m.a.weight.T, lambda: nn.Linear(4, 3), 12),
        (lambda m, x: m.a.weight.new_zeros(m.a.weight.shape), lambda: nn.Linear(4, 3), 0),
        (lambda m, x: x * m.a.bias.tolist()[0], lambda: nn.Linear(4, 3), 3),
        (
            lambda m, x: hidden_kernel(lambda x, w: x @ w.T, x, m.a.weight.data),
            lambda: nn.Linear(4, 3),
            15,
        ),
        (lambda m, x: m.a(x), lambda: Priced(4, 3), 15),
        (lambda m, x: m.a(x), lambda: nn.LazyLinear(3), 15),
        (lambda m, x: m.a(x), lambda: torch.ao.nn.quantized.dynamic.Linear(4, 3), 15),
        (lambda m, x: x, lambda: torch.ao.nn.quantized.dynamic.Linear(4, 3), 0),
        (lambda m, x: m.a(x)[0], lambda: nn.LSTM(4, 1), 28),
        (lambda m, x: m.a(x), lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 3))), 15),
    ],
)
def test_each_way_of_reading_a_weight(function, build, used):
    assert d2flops.analyze(Net(function, a=build()), X).used_parameters == used


def test_the_report_names_the_largest_modules_that_never_ran():
    def forward(m, x):
        return m.head(x) + (m.aux(x).sum() if m.training else 0)

    teacher = nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 1))
    model = Net(forward, head=nn.Linear(4, 1), aux=nn.Linear(4, 2), teacher=teacher)
    report = d2flops.analyze(model, X)
    assert "70 total, 70 trainable, 5 used" in str(report)
    assert "teacher (55), aux (10)" in str(report)
    assert d2flops.analyze(model, X, training=True).to_dict()["used_parameters"] == 15
    assert str(d2flops.DatasetReport.from_dict(report.to_dict())) == str(report)
    assert "used" not in str(d2flops.analyze(teacher, X)).lower()
    assert "Used parameters" in str(d2flops.compare([report, d2flops.analyze(teacher, X)]))


def test_a_table_has_the_column_and_an_older_report_no_figure(cli, tmp_path):
    rows = [f"{SUPPORT}/user_models.py:dead_branch", str(TESTS / "reports" / "schema_1.json")]
    table = {"shape": "4x4", "columns": ["used_parameters"], "rows": [{"model": r} for r in rows]}
    (tmp_path / "table.yaml").write_text(json.dumps(table))
    lines = cli("table", tmp_path / "table.yaml", "--format=csv").out.splitlines()
    assert [line.split(",")[1] for line in lines] == ["used_parameters", "8", ""]
