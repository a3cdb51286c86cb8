"""`analyze --sweep`."""

import pytest
from helpers import CONFIGS, TESTS, TINY, tiny_macs


def means(done):
    return [report["macs"]["mean"] for report in done.json["reports"]]


def test_over_an_argument(cli):
    done = cli("analyze", TINY, "--shape=2x3", "--sweep", "width=4,8,12", "--format=json")
    assert means(done) == [times * tiny_macs(2, 3) for times in (1, 2, 3)]
    assert done.json["differences"][1]["macs"] == {"absolute": 2 * tiny_macs(2, 3), "relative": 2}
    assert done.json["warnings"] == []


def test_over_the_shape(cli):
    done = cli("analyze", TINY, "--sweep=shape=2x3,40x50", "--set=width=8", "--format=json")
    assert means(done) == [2 * tiny_macs(2, 3), 2 * tiny_macs(40, 50)]
    assert done.json["warnings"] == []


def test_the_text_has_a_row_for_each_value(cli):
    lines = cli("analyze", TINY, "--shape=10x10", "--sweep=width=4,8").out.splitlines()
    heading = next(n for n, line in enumerate(lines) if line.startswith("width  MACs (k)"))
    rows = lines[heading + 2 : heading + 4]
    assert [row.split()[:2] for row in rows] == [["4", "11.60"], ["8", "23.20"]]


@pytest.mark.detectron2
def test_a_value_may_be_a_list(cli):
    """Each anchor of a position costs 5 MACs for each channel of the RPN's head."""
    sweep = "--sweep=MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS=[[1.0]],[[0.5,1.0,2.0]]"
    done = cli("analyze", CONFIGS / "mask_rcnn_small.yaml", "--shape=64x64", sweep, "--format=json")
    one, three = (
        report["modules"]["proposal_generator.rpn_head.anchor_deltas"]["macs"]
        for report in done.json["reports"]
    )
    assert three == 3 * one > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--sweep=width"], ["KEY="]),
        (["--sweep=widht=1,2"], ["widht"]),
        (["--sweep=shape=2x2,big"], ["shape=big"]),
        (["--sweep=width=1,2", "--set=width=3"], ["--sweep", "--set"]),
        (["--sweep=shape=2x2,3x3", "--shape=4x4"], ["--sweep", "--shape"]),
        (["--sweep=width=1,2", "--sweep=shape=2x2"], ["d2flops table"]),
        (["--sweep=width=1,2", "--by-layer"], ["one model"]),
        (["--sweep=width=" + ",".join(map(str, range(101)))], ["limit is 100"]),
    ],
)
def test_mistakes(cli, flags, words):
    assert cli("analyze", TINY, *flags).is_refusal(*words)


def test_a_saved_report_cannot_be_swept(cli):
    saved = TESTS / "reports" / "schema_1.json"
    assert cli("analyze", saved, "--sweep=shape=2x2,3x3").is_refusal("saved report")
