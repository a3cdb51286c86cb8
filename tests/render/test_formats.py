"""The output formats, and reading saved reports."""

import csv
import io
import json

import pytest
from helpers import SUPPORT, TESTS, TINY, tiny_macs

import d2flops

HOSTILE = f"{SUPPORT / 'user_models.py'}:hostile_names"


def test_csv_holds_exact_numbers_that_sum(cli):
    rows = list(
        csv.DictReader(io.StringIO(cli("analyze", TINY, "--shape=5x7", "--format=csv").out))
    )
    assert [(row["section"], row["name"]) for row in rows] == [
        ("total", ""),
        ("module", "0"),
        ("module", "2"),
    ]
    assert int(rows[0]["macs"]) == tiny_macs(5, 7) == sum(int(row["macs"]) for row in rows[1:])


def test_users_text_stays_text(cli):
    def output(format):
        return cli("analyze", HOSTILE, "--shape=2x2", "--format", format).out

    assert ",'=1+1," in output("csv")
    assert r"a\_b\textbar{}c\&d\%\textbackslash{}input\{x\}{[}red]" in output("latex")
    assert r"a_b\|c\&d%\\input{x}\[red\]" in output("markdown") and "<img" not in output("markdown")
    assert "<img src=x" not in output("html")
    assert "[red]" in output("text")


@pytest.mark.parametrize(
    ("suffix", "sign"),
    [
        ("txt", "B - A"),
        ("md", "| B - A |"),
        ("tex", "B - A &"),
        ("csv", "macs_difference"),
        ("html", "<td>B - A"),
        ("json", '"differences"'),
    ],
)
def test_a_comparison_in_every_format(cli, tmp_path, suffix, sign):
    path = tmp_path / f"out.{suffix}"
    done = cli(
        "compare",
        "torchvision:squeezenet1_0",
        "torchvision:squeezenet1_1",
        "--shape=64x64",
        "-o",
        path,
    )
    assert done.status == 0 and sign in path.read_text() and "backbone" in path.read_text().lower()


def test_schema_1_opens_whole(cli):
    path = TESTS / "reports" / "schema_1.json"
    saved = json.loads(path.read_text())
    reopened = d2flops.DatasetReport.from_dict(saved).to_dict()
    assert {key: reopened[key] for key in saved} == saved
    assert "roi_heads" in cli("analyze", path).out


@pytest.mark.parametrize(
    "damage",
    [
        {"num_samples": "many"},
        {"notes": [["deep"]]},
        {"modules": {"a": {"macs": "1"}}},
        {"parts": []},
        {"uncounted": {"op": float("nan")}},
        {"latency": {"median_ms": 1}},
        {"distribution": [{"macs": 1}]},
        {"method": {"data": 3}},
    ],
    ids=str,
)
def test_a_damaged_key_is_refused(damage):
    saved = json.loads((TESTS / "reports" / "schema_1.json").read_text())
    with pytest.raises(d2flops.Error, match="damaged"):
        d2flops.DatasetReport.from_dict(saved | damage)


def test_a_whole_estimate_stays_an_integer():
    saved = json.loads((TESTS / "reports" / "schema_1.json").read_text())
    estimate = {"num_images": 9, **dict.fromkeys(["mean", "fixed_mean", "low", "high"], 2**53 + 1)}
    reopened = d2flops.DatasetReport.from_dict(saved | {"estimate": estimate})
    assert reopened.to_dict()["estimate"] == estimate


def test_later_and_damaged_reports():
    with pytest.raises(d2flops.Error, match="Upgrade"):
        d2flops.DatasetReport.from_dict({"schema": 99, "macs": {}})
    with pytest.raises(d2flops.Error, match="damaged"):
        d2flops.DatasetReport.from_dict({"schema": 1, "macs": {"mean": "many"}})
