"""A comparison says how its models differ, and which of its figures are only bounds."""

import csv
import io
import json

import pytest
from helpers import SUPPORT, TESTS, TINY

import d2flops

WITH_UNCOUNTED = f"{SUPPORT / 'user_models.py'}:with_uncounted"
LACKING = d2flops.Model(WITH_UNCOUNTED)
WHOLE = d2flops.Model(WITH_UNCOUNTED, overrides={"transforms": False})


def rows_named(name, text):
    return [line.removeprefix(name).split() for line in text.splitlines() if line.startswith(name)]


def test_a_variant_goes_by_its_overrides():
    variant = d2flops.Model(TINY, overrides={"width": 8})
    text = str(d2flops.compare([TINY, variant], shape=(2, 2)))
    assert f"B: {TINY} [width=8]" in text and "overrides: width=8" in text


def test_training_is_stated_at_the_top(cli):
    lines = cli("compare", TINY, TINY, "--shape=2x2", "--training").out.splitlines()
    assert "training (forward and backward)" in lines[1]


@pytest.mark.parametrize(
    ("models", "bound", "sign"),
    [
        ([WHOLE, LACKING], "lower", "≥"),
        ([LACKING, WHOLE], "upper", "≤"),
        ([LACKING, LACKING], "unknown", "counted"),
    ],
)
def test_a_difference_with_uncounted_work_is_marked(models, bound, sign):
    comparison = d2flops.compare(models, shape=(2, 2))
    (difference,) = comparison.to_dict()["differences"]
    assert difference["macs"] == {"absolute": 0, "relative": 0, "bound": bound}
    assert difference["parts"]["head"]["macs"]["bound"] == bound
    for exact in (difference["parameters"], difference["parts"]["backbone"]["macs"]):
        assert exact == {"absolute": 0, "relative": 0}
    totals, macs_of_parts, _ = rows_named("B - A in %", str(comparison))
    assert totals == [sign, "+0.0%"] * 4 + ["+0.0%"]
    assert macs_of_parts == ["+0.0%", sign, "+0.0%"]


def test_a_module_with_uncounted_work_has_a_row_that_says_so(cli):
    words = ("analyze", WITH_UNCOUNTED, "--shape=2x2", "--depth=2")
    assert rows_named("  1 ", cli(*words).out)[0][:2] == ["≥", "0"]
    rows = csv.DictReader(io.StringIO(cli(*words, "--format=csv").out))
    bounds = {row["name"]: row["lower_bound"] for row in rows if row["section"] == "module"}
    assert bounds == {"backbone": "False", "head": "True", "head.0": "False", "head.1": "True"}


def test_any_part_of_an_older_report_may_lack_its_uncounted_work(cli, tmp_path):
    old = TESTS / "reports" / "schema_1.json"
    lacking = json.loads(old.read_text()) | {"uncounted": {"ours::kernel": 3}}
    (tmp_path / "lacking.json").write_text(json.dumps(lacking))
    result = cli("compare", old, tmp_path / "lacking.json", "--format=json").json
    assert {part["macs"]["bound"] for part in result["differences"][0]["parts"].values()} == {
        "lower"
    }
    saved = json.loads(old.read_text())
    assert {key: result["reports"][0][key] for key in saved} == saved
